"""Small ONNX models, with samples for them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def save_model(path, nodes, inputs, constants):
    random = np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(random.normal(0, 0.2, shape).astype(np.float32), name)
        for name, shape in constants.items()
    ]
    ports = [helper.make_tensor_value_info(*port) for port in inputs]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "model", ports, [output], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def save_classifier(path):
    """Takes 8x8 images. Its units with weights are stem, body and head."""
    nodes = [
        helper.make_node("Conv", ["x", "w1"], ["a"], "stem"),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "w2"], ["c"], "body"),
        helper.make_node("Flatten", ["c"], ["d"], "flatten"),
        helper.make_node("MatMul", ["d", "w3"], ["y"], "head"),
    ]
    constants = {"w1": (16, 3, 3, 3), "w2": (16, 16, 3, 3), "w3": (256, 10)}
    return save_model(path, nodes, [("x", TensorProto.FLOAT, ["batch", 3, 8, 8])], constants)


def save_language_model(path):
    """Takes up to 64 kinds of token. Its units are embed, mix and lm_head."""
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["a"], "embed"),
        helper.make_node("MatMul", ["a", "w1"], ["b"], "mix"),
        helper.make_node("MatMul", ["b", "w2"], ["y"], "lm_head"),
    ]
    constants = {"table": (64, 64), "w1": (64, 64), "w2": (64, 64)}
    return save_model(path, nodes, [("input_ids", TensorProto.INT64, ["batch", "tokens"])], constants)


def save_regressor(path):
    """Takes rows of three numbers."""
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["a"], "hidden"),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("MatMul", ["b", "w2"], ["y"], "head"),
    ]
    return save_model(path, nodes, [("x", TensorProto.FLOAT, ["batch", 3])], {"w1": (3, 256), "w2": (256, 16)})


def images(count=24):
    return np.random.default_rng(1).random((count, 3, 8, 8), np.float32)

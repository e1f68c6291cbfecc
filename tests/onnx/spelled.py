"""Tiny models written in ONNX's text form, and the runtime's verdict on them."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from quantkit.backends.onnx.load.source import load_model
from quantkit.backends.onnx.prepare.passes import prepare
from quantkit.backends.onnx.runtimes.artifact import OnnxArtifact
from quantkit.model.backend import ModelSource
from quantkit.model.signature import Sample
from quantkit.model.target import ModelFormat


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def spell(text, opset=17, ir_version=8, **constants):
    """`text` is a graph without its name. Python numbers and lists among the constants become float32 or int64."""
    domains = "".join(f', "{domain}": 1' for domain in ("com.microsoft", "local") if f"{domain}." in text)
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}{domains}]> main {text}')
    for name, values in constants.items():
        array = np.asarray(values)
        if array.dtype == np.float64 and not isinstance(values, np.ndarray):
            array = array.astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def load(model, **options):
    return load_model(ModelSource(model=model, format=ModelFormat.ONNX, **options))


def sample(**feeds):
    return Sample(signature="", feeds=feeds, seed=0)


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def random_feeds(model, unknown=3):
    constants = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for seed, port in enumerate(model.graph.input):
        if port.name not in constants:
            shape = [size.dim_value or unknown for size in port.type.tensor_type.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
            feeds[port.name] = normal(*shape, seed=seed + 100).astype(dtype)
    return feeds


def prepared(model, *feeds, contrib_ops=False, tolerance=1e-4) -> ir.Model:
    """Prepares the model, and checks that the result is valid and computes the same."""
    result = prepare(load(model).model, contrib_ops=contrib_ops)
    proto = OnnxArtifact(result).native()
    onnx.checker.check_model(proto)
    assert [port.name for port in proto.graph.output] == [port.name for port in model.graph.output]
    for given in feeds or (random_feeds(model), random_feeds(model, unknown=1)):
        for expected, actual in zip(run(model, given), run(proto, given), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            scale = np.abs(np.nan_to_num(expected.astype(float), posinf=0, neginf=0)).max(initial=1)
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), atol=tolerance * scale, rtol=0)
    return result


def operators(model):
    return [node.op_type for node in model.graph.all_nodes()]


def counts(model):
    return Counter(operators(model))

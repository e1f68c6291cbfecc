"""Made-up ONNX models of a chosen size. Each maps x to y."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.workspace import Sample

_OPSET = 21


def conv_chain(path: Path, layers: int, shape: Sequence[int], kernel: int = 3) -> Path:
    """Conv and Relu, `layers` times over. Every tensor has `shape`."""
    random, channels, names = np.random.default_rng(0), shape[1], _tensor_names(layers)
    nodes, weights = [], []
    for layer in range(layers):
        filters = random.normal(0, (2 / channels) ** 0.5 / kernel, (channels, channels, kernel, kernel))
        # Filters that sum to zero keep a deep chain's values from drifting away.
        filters = (filters - filters.mean((1, 2, 3), keepdims=True)) * (1 - 1 / np.pi) ** -0.5
        weights.append(numpy_helper.from_array(filters.astype(np.float32), f"w{layer}"))
        nodes += [
            helper.make_node("Conv", [names[layer], f"w{layer}"], [f"sum{layer}"], pads=[kernel // 2] * 4),
            helper.make_node("Relu", [f"sum{layer}"], [names[layer + 1]]),
        ]
    return _save(path, nodes, weights, shape)


def residual_blocks(path: Path, blocks: int, shape: Sequence[int]) -> Path:
    """Conv, Relu, Conv, Add and Relu, `blocks` times over. All the sums share one vector of channel scales."""
    random, channels, names = np.random.default_rng(0), shape[1], _tensor_names(blocks)
    nodes, weights = [], []
    for block in range(blocks):
        for name, gain in ((f"a{block}", 2**0.5), (f"b{block}", 0.2)):
            filters = random.normal(0, gain / (9 * channels) ** 0.5, (channels, channels, 3, 3))
            filters -= filters.mean((1, 2, 3), keepdims=True)
            weights.append(numpy_helper.from_array(filters.astype(np.float32), name))
        nodes += [
            helper.make_node("Conv", [names[block], f"a{block}"], [f"inner{block}"], pads=[1] * 4),
            helper.make_node("Relu", [f"inner{block}"], [f"active{block}"]),
            helper.make_node("Conv", [f"active{block}", f"b{block}"], [f"branch{block}"], pads=[1] * 4),
            helper.make_node("Add", [names[block], f"branch{block}"], [f"sum{block}"]),
            helper.make_node("Relu", [f"sum{block}"], [names[block + 1]]),
        ]
    return _save(path, nodes, weights, shape)


def dense_layers(path: Path, layers: int, shape: Sequence[int]) -> Path:
    """Gemm and Relu, `layers` times over. Weights near the identity keep the signal alive at any depth."""
    random, width, names = np.random.default_rng(0), shape[-1], _tensor_names(layers)
    nodes, weights = [], []
    for layer in range(layers):
        matrix = np.eye(width) + random.normal(0, 0.02 / width**0.5, (width, width))
        weights.append(numpy_helper.from_array(matrix.astype(np.float32), f"w{layer}"))
        weights.append(numpy_helper.from_array(random.normal(0, 0.01, width).astype(np.float32), f"b{layer}"))
        nodes += [
            helper.make_node("Gemm", [names[layer], f"w{layer}", f"b{layer}"], [f"sum{layer}"]),
            helper.make_node("Relu", [f"sum{layer}"], [names[layer + 1]]),
        ]
    return _save(path, nodes, weights, shape)


def function_calls(path: Path, calls: int, shape: Sequence[int]) -> Path:
    """One MatMul, and then a local function of two operators, called `calls` times over."""
    width, names = shape[-1], _tensor_names(calls + 1)
    matrix = np.random.default_rng(0).normal(0, width**-0.5, (width, width))
    body = [helper.make_node("Sin", ["a"], ["b"]), helper.make_node("Abs", ["b"], ["c"])]
    function = helper.make_function("local", "step", ["a"], ["c"], body, [helper.make_opsetid("", _OPSET)])
    nodes = [helper.make_node("MatMul", ["x", "w"], [names[1]])]
    nodes += [helper.make_node("step", [a], [b], domain="local") for a, b in itertools.pairwise(names[1:])]
    return _save(path, nodes, [numpy_helper.from_array(matrix.astype(np.float32), "w")], shape, [function])


def matmul_chain(path: Path, layers: int, shape: Sequence[int]) -> Path:
    """Square MatMuls. Their weights go to external data one by one, so the model may be of any size."""
    random, width, names = np.random.default_rng(0), shape[-1], _tensor_names(layers)
    location, weights = f"{path.name}.data", []
    with path.with_name(location).open("wb") as file:
        for layer in range(layers):
            values = random.standard_normal((width, width), np.float32)
            values /= width**0.5
            weight = onnx.TensorProto(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=values.shape)
            weight.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", location), ("offset", file.tell()), ("length", values.nbytes)):
                weight.external_data.add(key=key, value=str(value))
            values.tofile(file)
            weights.append(weight)
    nodes = [helper.make_node("MatMul", [names[layer], f"w{layer}"], [names[layer + 1]]) for layer in range(layers)]
    return _save(path, nodes, weights, shape)


def noise(shape: Sequence[int], count: int, seed: int = 1) -> Iterator[Sample]:
    random = np.random.default_rng(seed)
    return ({"x": random.standard_normal(tuple(shape), np.float32)} for _ in range(count))


def _tensor_names(layers: int) -> list[str]:
    return ["x", *(f"hidden{layer}" for layer in range(1, layers)), "y"]


def _save(
    path: Path,
    nodes: list[onnx.NodeProto],
    weights: list[onnx.TensorProto],
    shape: Sequence[int],
    functions: Sequence[onnx.FunctionProto] = (),
) -> Path:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
    graph = helper.make_graph(nodes, path.stem, [x], [y], weights)
    opsets = [helper.make_opsetid("", _OPSET), *(helper.make_opsetid(function.domain, 1) for function in functions)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions), path)
    return path

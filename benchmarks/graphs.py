"""Made-up ONNX models of a chosen size. Each maps x to y."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.workspace import Sample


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


def _save(path: Path, nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto], shape: Sequence[int]) -> Path:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
    graph = helper.make_graph(nodes, path.stem, [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path

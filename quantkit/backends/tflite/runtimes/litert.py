"""What runs in the worker: the stock LiteRT interpreter. Every call names its model, so a new worker can go on."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.model.arithmetic import Array


@dataclass(frozen=True, kw_only=True)
class Setup:
    key: int  # tells two open sessions of one file apart
    path: str
    threads: int
    plain: bool
    stateful: bool


_open: dict[Setup, Any] = {}


def _interpreter(setup: Setup) -> Any:
    """The interpreter's inner object, since only it reaches every subgraph by tensor index."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    if setup not in _open:
        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if setup.plain else OpResolverType.AUTO
        _open[setup] = Interpreter(setup.path, num_threads=setup.threads, experimental_op_resolver_type=resolver)
    return _open[setup]._interpreter


def load(setup: Setup) -> None:
    _interpreter(setup)


def close(setup: Setup) -> None:
    _open.pop(setup, None)


def _fed(setup: Setup, body: int, feeds: Mapping[int, Array]) -> Any:
    interpreter = _interpreter(setup)
    for index, values in feeds.items():
        if tuple(interpreter.TensorSize(index, body)) != values.shape:
            interpreter.ResizeInputTensor(index, np.array(values.shape, np.int32), False, body)
    interpreter.AllocateTensors(body)
    for index, values in feeds.items():
        interpreter.SetTensor(index, values, body)
    return interpreter


def run(
    setup: Setup, body: int, feeds: Mapping[int, Array], whole: Sequence[int], extremes: Sequence[int]
) -> list[Array]:
    if setup.stateful:
        close(setup)  # nothing else resets resource variables
    interpreter = _fed(setup, body, feeds)
    interpreter.Invoke(body)
    results = [_view(interpreter, index, body) for index in whole]
    return results + [_extremes(_view(interpreter, index, body)) for index in extremes]


def _view(interpreter: Any, index: int, body: int) -> Array:
    shape = interpreter.TensorSize(index, body)
    type = interpreter.TensorType(index, body)
    if not shape.all():
        return np.empty(shape, type)
    if not shape.size or not np.issubdtype(type, np.number):
        return np.asarray(interpreter.GetTensor(index, body))
    return np.asarray(interpreter.tensor(interpreter, index, body))


def _extremes(values: Array) -> Array:
    ends = np.array([values.min(), values.max()] if values.size else [], np.float32)
    if np.isfinite(ends).all():
        return ends
    return np.append(_extremes(values[np.isfinite(values)]), np.float32(np.nan))


def seconds(setup: Setup, body: int, feeds: Mapping[int, Array]) -> float:
    interpreter = _fed(setup, body, feeds)
    start = time.perf_counter()
    interpreter.Invoke(body)
    return time.perf_counter() - start


def dims_with(
    setup: Setup, body: int, inputs: Mapping[int, Sequence[int]], tensors: Sequence[int]
) -> list[tuple[int, ...]]:
    """The tensors' dimensions once the inputs have these. Nothing is run."""
    interpreter = _interpreter(setup)
    for index, dims in inputs.items():
        interpreter.ResizeInputTensor(index, np.array(dims, np.int32), False, body)
    interpreter.AllocateTensors(body)
    return [tuple(interpreter.TensorSize(index, body).tolist()) for index in tensors]


def partitions(setup: Setup, feeds: Mapping[int, Array]) -> list[tuple[list[int], list[int]]]:
    """The input and output tensors of each part of subgraph 0 that XNNPACK took."""
    interpreter = _fed(setup, 0, feeds)
    return [
        (interpreter.NodeInputs(node).tolist(), interpreter.NodeOutputs(node).tolist())
        for node in range(interpreter.NumNodes())
        if interpreter.NodeName(node) == "DELEGATE"
    ]

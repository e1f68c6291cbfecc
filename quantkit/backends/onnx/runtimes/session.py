"""Runs a model in ONNX Runtime."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from quantkit.backends.onnx.runtimes.pools import NORMAL, pools
from quantkit.backends.onnx.runtimes.working_copy import working_copy
from quantkit.errors import DataError, RuntimeRefusal
from quantkit.memory import LARGE_MODEL, forget_shelved, make_room, trim_heap
from quantkit.model.arithmetic import Array
from quantkit.model.randomness import Seeds
from quantkit.model.signature import Sample
from quantkit.threads import limit_on_threads

RUNTIME = f"ONNX Runtime {onnxruntime.__version__}"
_FATAL_ONLY = 4  # errors arrive as exceptions anyway


def session_options(threads: int | None = None, *, plain: bool = False, in_float: bool = False) -> Any:
    """`in_float` keeps the runtime from rounding the float weights of a layer that stands between quantizers."""
    onnxruntime.disable_telemetry_events()  # for a runtime that was started before quantkit was imported
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    # Several sessions are open at once, and one that spins while idle takes the cores from the others.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if in_float:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    if plain:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


class Feeder:
    """Turns samples into one session's inputs, with the random numbers of a seeded model."""

    def __init__(self, inputs: Sequence[ir.Value]) -> None:
        self._inputs = {value.name: value.type for value in inputs}
        self._seeds = Seeds()

    def feeds(self, sample: Sample) -> dict[str, Any]:
        feeds: dict[str, Any] = dict(pools(self._seeds.of(sample))) if NORMAL in self._inputs else {}
        for name, array in sample.feeds.items():
            port = self._inputs.get(name)
            if port is None:
                continue
            if port.dtype == ir.DataType.STRING:
                array = _as_strings(array, name)
            elif port.dtype and port.dtype.is_floating_point():
                array = np.asarray(array, port.dtype.numpy())
            content = port.elem_type if isinstance(port, ir.OptionalType) else port
            feeds[name] = [np.asarray(item) for item in array] if isinstance(content, ir.SequenceType) else array
        return feeds


class Session:
    """An inference session that takes samples. Whatever the runtime refuses raises `RuntimeRefusal`."""

    def __init__(self, path: Path, options: Any, custom_ops: Sequence[Path], inputs: Sequence[ir.Value]) -> None:
        with _refusals("load"):
            for library in custom_ops:
                options.register_custom_ops_library(str(library.resolve()))
            self.native = onnxruntime.InferenceSession(
                str(path), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        self._feeder, self._trims = Feeder(inputs), not options.enable_cpu_mem_arena

    def fetch(self, sample: Sample, names: Sequence[str]) -> dict[str, Array]:
        if not names:
            return {}
        feeds = self._feeder.feeds(sample)
        with _refusals("run"):
            results = self.native.run(list(names), feeds)
        if self._trims:
            trim_heap()
        return {name: _as_array(result) for name, result in zip(names, results, strict=True)}

    def time(self, sample: Sample) -> float:
        feeds = self._feeder.feeds(sample)
        with _refusals("run"):
            start = time.perf_counter()
            self.native.run(None, feeds)
            return time.perf_counter() - start


@contextmanager
def open_session(model: ir.Model, options: Any, custom_ops: Sequence[Path]) -> Iterator[Session]:
    """Hands the weights over as files, which the runtime maps: no protobuf ever holds a copy of them."""
    model = _without_bfloat16_ports(model)
    with working_copy(model) as (path, size):
        forget_shelved()
        is_large = size > LARGE_MODEL
        if is_large:
            make_room()
            # One output that is still held would keep the whole arena. A session that is timed needs one, though.
            options.enable_cpu_mem_arena = options.intra_op_num_threads > 0
        options.intra_op_num_threads = options.intra_op_num_threads or limit_on_threads() or 0
        session = Session(path, options, custom_ops, model.graph.inputs)
        try:
            yield session
        finally:
            del session.native  # whoever still holds the session must not hold its memory
            if is_large:
                make_room()


def _without_bfloat16_ports(model: ir.Model) -> ir.Model:
    """The runtime's Python API has no arrays of that type, so such ports are fed and read through a cast."""
    if all(value.dtype != ir.DataType.BFLOAT16 for value in (*model.graph.inputs, *model.graph.outputs)):
        return model
    model = model.clone()
    graph = model.graph
    for ports in (graph.inputs, graph.outputs):
        for position, value in enumerate(ports):
            if value.dtype != ir.DataType.BFLOAT16 or value.is_initializer():
                continue
            port = ir.Value(name=value.name, type=ir.TensorType(ir.DataType.FLOAT), shape=value.shape)
            ports[position] = port
            if ports is graph.inputs:
                cast = ir.node("Cast", [port], {"to": ir.DataType.BFLOAT16})
                cast.outputs[0].name = f"{port.name}/bfloat16"
                value.replace_all_uses_with(cast.outputs[0])
                graph.insert_before(graph[0], cast)
            else:
                value.name = f"{port.name}/bfloat16"
                graph.append(ir.node("Cast", [value], {"to": ir.DataType.FLOAT}, outputs=[port]))
    return model


def _as_strings(array: Array, name: str) -> Array:
    """ONNX strings are UTF-8, and the runtime takes them only as str."""
    try:
        texts = [text.decode() if isinstance(text, bytes) else str(text) for text in array.flat]
    except UnicodeError as error:
        raise DataError(f"The input {name!r} got bytes that are not UTF-8. Decode them first.") from error
    return np.array(texts, object).reshape(array.shape)


def _as_array(result: Any) -> Array:
    """A sequence is stacked, or joined if its tensors differ in shape. A map gives its values in the keys' order."""
    if result is None:
        return np.empty(0, np.float32)
    if isinstance(result, Mapping):
        return np.array([result[key] for key in sorted(result)], np.float32)
    if not isinstance(result, list):
        return np.asarray(result)
    items = [_as_array(item) for item in result]
    if len({item.shape for item in items}) > 1:
        return np.concatenate([item.ravel() for item in items])
    return np.array(items)


@contextmanager
def _refusals(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the runtime's exception classes have no base of their own
        raise RuntimeRefusal(f"{RUNTIME} cannot {action} the model: {summary(str(error))}") from error


def summary(message: str) -> str:
    """The runtime's message without its error code, our working copy's path and its own source locations."""
    unknown = re.search(r"(\S*):(\w+)\(-?\d+\) is not a registered function/op", message)
    if unknown:
        return (
            f"nothing implements the operator {unknown[2]!r} of domain {unknown[1]!r}. Name its library: "
            "quantkit.load(path, custom_ops=[LIBRARY]), or --custom-ops LIBRARY on the command line."
        )
    noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|\S+\.(?:cc|h):\d+ [^\n]*?\)(?: const)? "
    return " ".join(re.sub(noise, "", message).split())[:500]

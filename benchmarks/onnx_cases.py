"""Runs ONNX's own node and model test cases through quantkit, and counts how they end."""

import argparse
import multiprocessing
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case import model as model_cases
from onnx.backend.test.case import node as node_cases

import quantkit
from benchmarks.markdown import print_table

RIGHT, NOT_RUN = "right", "not run by the runtime"
_LEAST_DB = 15


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict[str, Any]


@cache
def cases() -> Sequence[Case]:
    with warnings.catch_warnings(action="ignore"):  # the cases overflow and divide by zero on purpose
        found = [*node_cases.collect_testcases(), *model_cases.collect_testcases()]
    # The cases without a model are downloads.
    return [Case(case.name, case.model, _feeds(case.model, case.data_sets[0][0])) for case in found if case.model]


def _feeds(model: onnx.ModelProto, inputs: Sequence[Any]) -> dict[str, Any]:
    return {port.name: _array(value) for port, value in zip(model.graph.input, inputs, strict=False)}


def _array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def with_weights(case: Case, *, narrow_indices: bool = False) -> Case | None:
    """All operands but the first become initializers."""
    model, feeds = onnx.ModelProto.FromString(case.model.SerializeToString()), dict(case.feeds)
    moved = [port for port in model.graph.input[1:] if port.type.HasField("tensor_type") and port.name in feeds]
    narrowed = [port.name for port in moved if narrow_indices and feeds[port.name].dtype == np.int64]
    for port in moved:
        values = feeds.pop(port.name)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(values.astype(np.int32) if port.name in narrowed else values, port.name)
        )
        model.graph.input.remove(port)
    return replace(case, model=model, feeds=feeds) if (narrowed if narrow_indices else moved) else None


def between_layers(case: Case) -> Case | None:
    """A product with the identity comes before the first input and after the first output, so that both are rounded."""
    case = with_weights(case) or replace(case, model=onnx.ModelProto.FromString(case.model.SerializeToString()))
    graph = case.model.graph
    ports = [*graph.input[:1], graph.output[0]]
    kinds = [port.type.tensor_type for port in ports]
    if len(ports) < 2 or any(kind.elem_type != onnx.TensorProto.FLOAT or not kind.shape.dim for kind in kinds):
        return None
    for place, (port, kind) in enumerate(zip(ports, kinds, strict=True)):
        weights, outer = f"identity{place}", f"outer{place}"
        graph.initializer.append(onnx.numpy_helper.from_array(np.eye(kind.shape.dim[-1].dim_value, dtype="f"), weights))
        if place:
            graph.node.append(onnx.helper.make_node("MatMul", [port.name, weights], [outer]))
        else:
            graph.node.insert(0, onnx.helper.make_node("MatMul", [outer, weights], [port.name]))
            case = replace(case, feeds={outer if name == port.name else name: x for name, x in case.feeds.items()})
        port.name = outer
    if all(entry.domain for entry in case.model.opset_import):
        case.model.opset_import.append(onnx.helper.make_opsetid("", 17))
    return case


VARIANTS: dict[str, Callable[[Case], Case | None]] = {
    "as it is": lambda case: case,
    "operands as weights": with_weights,
    "32-bit indices": lambda case: with_weights(case, narrow_indices=True),
    "between two layers": between_layers,
}


def _run(model: onnx.ModelProto, feeds: dict[str, Any]) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    outputs: list[Any] = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return outputs


def outcome(case: Case) -> tuple[str, str]:
    """How the case ends, and a detail. The saved model is judged here, and not by its report."""
    try:
        expected = _run(case.model, case.feeds)
    except Exception:  # the runtime's exception classes have no base of their own
        return NOT_RUN, ""
    given = {name: values for name, values in case.feeds.items() if values is not None}
    try:
        with warnings.catch_warnings(action="ignore"):
            result = quantkit.quantize(case.model, [given] if given else None, progress=False)
        actual = _run(result.model, case.feeds)
    except quantkit.QuantkitError as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    blamed = [text for text in result.report.warnings if "was left out" in text or "fault is quantkit's" in text]
    if blamed:
        return "a rewrite was faulty", blamed[0]
    is_random = any("Random" in node.op_type or node.op_type == "Bernoulli" for node in case.model.graph.node)
    if not is_random and not all(map(_alike, expected, actual)):
        return "changed", f"{result.report.sqnr_db} dB in the report"
    return RIGHT, ""


def _alike(expected: Any, actual: Any) -> bool:
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(_alike, expected, actual))
    if not isinstance(expected, np.ndarray):
        return bool(expected == actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    finite = np.isfinite(expected)
    wanted, got = expected[finite].astype(float), actual[finite].astype(float)
    return bool(np.linalg.norm(got - wanted) <= 10 ** (-_LEAST_DB / 20) * np.linalg.norm(wanted) + 1e-6)


def _outcomes(pattern: str, variants: Sequence[str]) -> Iterator[tuple[str, str, str, str]]:
    """In a child process, since the runtime may crash on a case."""
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(1, context)
    for variant in variants:
        for case in filter(None, (VARIANTS[variant](case) for case in cases() if pattern in case.name)):
            try:
                yield variant, case.name, *pool.submit(outcome, case).result()
            except BrokenProcessPool:
                yield variant, case.name, "crashed", ""
                pool = ProcessPoolExecutor(1, context)
    pool.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--named", default="", metavar="TEXT", help="only the cases whose name holds this")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="NAME")
    options = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    for variant, name, end, detail in _outcomes(options.named, options.variants):
        counts[variant, end] += 1
        if end not in (RIGHT, NOT_RUN):
            print(f"{name}, {variant}: {end}. {detail[:300]}", flush=True)
    print_table(("Variant", "End", "Cases"), ((*key, count) for key, count in sorted(counts.items())))


if __name__ == "__main__":
    main()

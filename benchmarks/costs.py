"""Holds a target's time table against the clock, on made-up models of many shapes. It can also fit a new table.

The exit code is 1 if the default's plan for any of them is slower than float.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from benchmarks import layered
from benchmarks.markdown import print_machine, print_table
from benchmarks.workspace import folder
from quantkit.calibration.runner import gather
from quantkit.data.spool import open_spool
from quantkit.errors import QuantkitError
from quantkit.model.backend import Artifact
from quantkit.model.graph import Kind, Mode
from quantkit.model.signature import Sample
from quantkit.model.target import Pace, TimeTable
from quantkit.model.work import tensor_sizes
from quantkit.pipeline.opened import Opened
from quantkit.process import as_a_run
from quantkit.quantizer.job import Choice, Choices, Job
from quantkit.quantizer.needs import stats_request
from quantkit.quantizer.placement.costs import Costs
from quantkit.quantizer.placement.hybrid import has_hybrid_kernel
from quantkit.quantizer.placement.modes import place
from quantkit.quantizer.placement.payoff import unpaid_choices, with_float_activations
from quantkit.quantizer.placement.sizes import sizes_in_a_call
from quantkit.quantizer.placement.timing import Timing
from quantkit.quantizer.planner import Planner
from quantkit.quantizer.tuning import TUNING
from quantkit.recipe.settings import Recipe
from quantkit.report.measure.timing import time_in_turns
from quantkit.targets.catalog import TARGETS

_PACKAGES = {
    "onnxruntime": "onnxruntime",
    "onnxruntime-web": "onnxruntime",
    "litert": "ai-edge-litert",
    "openvino": "openvino",
    **dict.fromkeys(("xla", "onednn"), "tensorflow-cpu"),
}
_MORE_MODELS = {"xla": layered.models_for_xla, "litert": layered.models_for_litert}
_QUICK = Recipe(rounding="nearest", bias_correction=False)  # neither changes the time of a call
_FITTED_PLANS = "integer", "every other", "hybrid"
_SLOWER = 0.95  # timing is about this steady
_RATIO_WEIGHT = 2.5  # in the fit, of an error in the speed-up against one in a time

Row = tuple[str, Kind | None]  # a field of the table, and the kind where that holds a row for each


@dataclass(frozen=True, kw_only=True, eq=False)
class Measured:
    """Times are in nanoseconds."""

    name: str
    runtime: str
    job: Job
    sizes: Mapping[str, int]
    plans: Mapping[str, Choices]
    times: Mapping[str, float]  # of each plan, and of "float"

    def speedup(self, plan: str) -> float:
        return self.times["float"] / self.times[plan]

    def predicted(self, table: TimeTable) -> float:
        return Timing(self.job, table, self.sizes).speedup(self.plans["integer"])

    @property
    def verdict(self) -> str:
        if self.speedup("default") < _SLOWER:
            return "SLOWER"
        modes = {choice.mode for choice in self.plans["default"].values()}
        return "integer" if modes & {Mode.STATIC, Mode.DYNAMIC} else "weight-only"


@as_a_run()
def measure(name: str, model: object, samples: object, target: str) -> Measured:
    """Without `samples`, the model is fed noise."""
    opened = Opened.of(model, _QUICK, target, TUNING).readable()
    backend, job = opened.backend, opened.job
    if samples is None:
        (port,) = backend.signatures[0].inputs
        samples = list(np.random.default_rng(0).standard_normal((3, *(size or 1 for size in port.shape or ())), "f"))
    with open_spool(samples, backend.signatures, progress=False, model=backend.original) as spool:
        stats, sample = gather(backend, spool[:3], stats_request(job), False), spool[0]
    planner, guessed = Planner(job, stats), tensor_sizes(job.graph, sample)
    stored = [(unit.name, with_float_activations(job, unit, "")) for unit in job.graph.units if unit.weights]
    hybrid = {unit.name: Choice(Mode.DYNAMIC, "") for unit in job.graph.units if has_hybrid_kernel(job, unit)}
    decided = {
        "integer": {},
        "every other": dict(stored[::2]),  # shows what it costs to change form
        "weight-only": dict(stored),
        "default": unpaid_choices(job, stats, Costs(job, stats, guessed), {}),
    }
    if hybrid:
        decided["hybrid"] = dict(stored) | hybrid
    plans = {label: place(job, stats, choices) for label, choices in decided.items()}
    files = [backend.prepared, *(backend.emit(planner.plan(choices)) for choices in plans.values())]
    files = list(map(opened.runtime().host, files))
    times = dict(zip(("float", *plans), _nanoseconds(files, sample), strict=True))
    sizes = sizes_in_a_call(job, stats, guessed)
    return Measured(name=name, runtime=files[0].runtime, job=job, sizes=sizes, plans=plans, times=times)


def _nanoseconds(files: Sequence[Artifact], sample: Sample) -> list[float]:
    """Each file runs three times in its turn, and the quickest counts: by then its weights are in the cache."""
    with ExitStack() as stack:
        runners = [stack.enter_context(file.open(threads=1)) for file in files]
        seconds = np.array(time_in_turns([runner for runner in runners for _ in range(3)], [sample], budget=0.2))
    return list(1e9 * np.percentile(seconds.reshape(len(files), 3, -1).min(1), 20, axis=1))


def measurements(target: str, own: Sequence[Sequence[str]], home: Path) -> Iterator[Measured]:
    for model in (*layered.models(), *_MORE_MODELS.get(target, tuple)()):
        if TARGETS[target].suffix == ".savedmodel":
            if model.is_recurrent:
                continue
            built = layered.as_function(model)
        elif target == "litert":
            built = layered.as_tflite(model, home / "float.tflite")
        else:
            built = layered.as_onnx(model, home / "float.onnx")
        try:
            yield measure(model.name, built, None, target)
        except QuantkitError as error:
            print(f"{model.name} is left out: {error}", file=sys.stderr)
    for path, samples in own:
        yield measure(path, path, samples, target)


def fitted(table: TimeTable, cases: Sequence[Measured]) -> TimeTable:
    """Least squares on the relative errors. The table's rows and lanes stay, and so do its rarer numbers of 0."""
    paces = _paces(table)
    unknowns = [(row, name) for row in paces for name in _numbers(row)]
    unknowns += [(row, "result") for row, pace in paces.items() if pace.result]
    unknowns += [(row, "cell") for row, pace in paces.items() if pace.cell and "cell" not in _numbers(row)]

    def with_values(values: Sequence[float]) -> TimeTable:
        new = dict(paces)
        for (row, name), value in zip(unknowns, values, strict=True):
            new[row] = replace(new[row], **{name: float(f"{value:.2g}")})  # type: ignore[arg-type]
        return _table(new)

    # A prediction is linear in the table, so a table with a single 1 counts what that number is spent on.
    probes = [with_values(values) for values in np.eye(len(unknowns)).tolist()]
    counts, wanted = [], []
    for case in cases:
        timings = [Timing(case.job, probe, case.sizes) for probe in probes]
        in_float = np.array([timing.in_float() for timing in timings]) / case.times["float"]
        for plan in (plan for plan in case.plans if plan in _FITTED_PLANS):
            planned = np.array([timing.of(case.plans[plan]) for timing in timings]) / case.times[plan]
            counts += [in_float, planned, _RATIO_WEIGHT * (in_float - planned)]
            wanted += [1, 1, 0]
    norms = np.maximum(np.linalg.norm(counts, axis=0), 1e-30)
    values, _ = nnls(counts / norms, np.array(wanted, float))
    return with_values(values / norms)


def _numbers(row: Row) -> Sequence[str]:
    match row:
        case "run", _:
            return ("call",)
        case _, Kind.CONV | Kind.DEPTHWISE | Kind.CONV_TRANSPOSE:
            return "call", "value", "multiply", "weight", "cell"
        case _, Kind.MATMUL | Kind.RECURRENT:
            return "call", "value", "multiply", "weight"
    return "call", "value"


def _paces(table: TimeTable) -> dict[Row, Pace]:
    paces: dict[Row, Pace] = {}
    for name, held in vars(table).items():
        paces |= {(name, None): held} if isinstance(held, Pace) else {(name, kind): held[kind] for kind in held}
    return paces


def _table(paces: Mapping[Row, Pace]) -> TimeTable:
    def by_kind(field: str) -> dict[Kind, Pace]:
        return {kind: pace for (name, kind), pace in paces.items() if kind and name == field}

    single = {name: pace for (name, kind), pace in paces.items() if not kind}
    return TimeTable(in_float=by_kind("in_float"), in_integer=by_kind("in_integer"), **single)


def _row(table: TimeTable, case: Measured) -> Sequence[object]:
    speedups = [case.predicted(table), *map(case.speedup, ("integer", "weight-only", "default"))]
    return case.name, f"{case.times['float'] / 1e3:.0f}", *(f"{speedup:.2f}x" for speedup in speedups), case.verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", choices=_PACKAGES, default="onnxruntime")
    parser.add_argument("--also", nargs=2, action="append", default=[], metavar=("MODEL", "SAMPLES"), help="a real one")
    parser.add_argument("--fit", action="store_true", help="print the table that fits these times best")
    options = parser.parse_args()
    table, cases = TARGETS[options.target].times, list[Measured]()
    assert table

    def rows(home: Path) -> Iterator[Sequence[object]]:
        for case in measurements(options.target, options.also, home):
            cases.append(case)
            yield _row(table, case)

    print_machine(_PACKAGES[options.target])
    with tempfile.TemporaryDirectory(dir=folder()) as home:
        header = ("Model", "Float, µs", "Integer, predicted", "Measured", "Weight-only", "The default", "It is")
        print_table(header, rows(Path(home)))
    errors = [case.predicted(table) / case.speedup("integer") for case in cases]
    slower = sum(case.verdict == "SLOWER" for case in cases)
    print(f"\nTimed in {cases[0].runtime}.")
    print(f"Over {len(cases)} models the prediction is off by {np.log(errors).std():.0%}. {slower} are slower.")
    if options.fit:
        print_table(("Row", "Kind", "Pace"), ((*row, pace) for row, pace in _paces(fitted(table, cases)).items()))
    return int(slower > 0)


if __name__ == "__main__":
    sys.exit(main())

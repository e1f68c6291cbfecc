"""Gives each unit its mode, from the recipe, the target's table and the unit's neighbours."""

from collections.abc import Callable, Collection, Iterable, Mapping

from quantkit.calibration.stats import Stats
from quantkit.errors import ModelError
from quantkit.model.arithmetic import IntType
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.model.work import multiplies, tensor_sizes
from quantkit.quantizer.job import Choice, Choices, Job

# Their output holds only values of their inputs, so rounding and clipping commute with them.
SELECTING = frozenset({Kind.MOVE, Kind.PAD, Kind.MAX_POOL, Kind.CONCAT, Kind.MAXIMUM, Kind.STATE})
# What these write has outliers that move from sample to sample, which fixed ranges cannot follow.
_UNSTEADY = frozenset({Kind.POINTWISE, Kind.PRODUCT, Kind.SOFTMAX, Kind.NORM})
_MASKED_SCORE = -1e3  # no attention score is this low unless a mask put it there
_MINOR_SHARE = 0.02  # of the other products' multiplications; in float that takes about 3% more time
_UNSEEN = "calibration saw no values for it"

_WHY = {
    Mode.STATIC: "the target has an integer kernel for it",
    Mode.DYNAMIC: "its input comes out of float work, so the range is measured at run time",
    Mode.WEIGHT_ONLY: "a table is stored in integers and dequantized after the lookup",
}


def place(job: Job, stats: Stats | None = None, decided: Choices | None = None) -> dict[str, Choice]:
    """A choice for every unit. Without `stats`, every tensor is taken to be calibrated. `decided` ones stand."""
    choices = dict(decided or {})
    masked = _masked_scores(job, stats) if stats and not job.recipe.integer_only else set()
    # Tensors whose range can be fixed ahead. One that comes back along a loop counts until its writer is reached.
    steady = {*job.graph.inputs, *job.graph.producers}
    open_units = {}  # without weights, and free to compute in integer
    for unit in job.graph.units:
        obstacles = {mode: _obstacle(job, unit, mode, stats, masked) for mode in Mode}
        is_steady = steady.issuperset(job.activations(unit))
        if unit.name in choices:
            pass
        elif job.settings[unit.name].mode == "float":
            choices[unit.name] = Choice(Mode.FLOAT, "the recipe keeps it float")
        elif unit.weights:
            choices[unit.name] = _weighted_choice(job, unit, obstacles, is_steady)
        elif obstacle := obstacles[Mode.STATIC]:
            choices[unit.name] = Choice(Mode.FLOAT, obstacle)
        elif job.settings[unit.name].mode in ("dynamic", "weight_only"):
            choices[unit.name] = Choice(Mode.FLOAT, "it has no weights, and the recipe keeps activations float")
        else:
            open_units[unit.name] = unit
        passes_on = unit.name in open_units and is_steady and unit.kind not in _UNSTEADY
        if not (passes_on or (unit.weights and choices[unit.name].mode is Mode.STATIC)):
            steady.difference_update(unit.outputs)
    choices |= _minor_convolutions(job, choices, decided or {})
    choices |= _chain_choices(job, open_units, choices)
    if unseen := [name for name, choice in choices.items() if choice.reason == _UNSEEN]:
        # Calibration does not look at units that would stay float anyway. They keep that first reason.
        blind = place(job, None, decided)
        choices |= {name: blind[name] for name in unseen if blind[name].mode is choices[name].mode}
    if job.recipe.integer_only:
        _require_integers(job, choices)
    return {unit.name: choices[unit.name] for unit in job.graph.units}


def read_as_float(job: Job, choices: Choices, unit: Unit) -> bool:
    """Whether nothing needs the unit's outputs as integers."""
    graph = job.graph
    if any(
        graph.tensors[name].qat_qparams or (name in graph.outputs and job.recipe.io != "float") for name in unit.outputs
    ):
        return False
    return all(choices[reader.name].mode is not Mode.STATIC for name in unit.outputs for reader in graph.readers(name))


def ends_in_float(job: Job, choices: Choices, unit: Unit) -> bool:
    """Whether a static unit ends in a dequantize epilogue."""
    kernel = job.kernel(unit)
    can = kernel.float_output or (kernel.operator_float_output and job.recipe.form == "operators")
    return can and read_as_float(job, choices, unit)


def _obstacle(job: Job, unit: Unit, mode: Mode, stats: Stats | None, masked: Collection[str]) -> str | None:
    """Why the unit cannot take the mode, if it cannot."""
    kernel = job.kernel(unit)
    if mode in unit.refusals:
        return unit.refusals[mode]
    if mode not in kernel.modes:
        return f"the target has no {'' if mode is Mode.STATIC else f'{mode} '}integer kernel for {unit.op}"
    if mode is Mode.WEIGHT_ONLY:
        return None
    if unit.weights and job.weight_type(unit) is IntType.I4:
        return "4-bit weights have no kernel with integer activations"
    if kernel.speedup < 1 and not (job.target.keeps_slow_kernels or _insists(job, unit)):
        return f"the target's integer kernel for {unit.op} is slower than float"
    if mode is Mode.DYNAMIC:
        takes_weights = unit.kind is not Kind.RECURRENT or job.settings[unit.name].symmetric_weights
        return None if takes_weights else f"the integer kernel for {unit.op} takes symmetric weights only"
    if job.activation_type(unit) is IntType.I16 and not (kernel.sixteen_bit and unit.sixteen_bit):
        return f"the target has no 16-bit kernel for {unit.op}"
    if any(name in masked for name in (*unit.inputs, *unit.outputs)):
        return "it handles masked attention scores, whose sentinel must set no scale"
    ranged = [name for name in (*job.activations(unit), *unit.outputs) if not job.graph.tensors[name].qat_qparams]
    return _UNSEEN if stats and not all(name in stats.tensors for name in ranged) else None


def _insists(job: Job, unit: Unit) -> bool:
    return job.recipe.integer_only or job.settings[unit.name].mode == "static"


def _weighted_choice(job: Job, unit: Unit, obstacles: Mapping[Mode, str | None], is_steady: bool) -> Choice:
    asked = job.settings[unit.name].mode
    if asked != "auto":
        order = [Mode(asked), Mode.WEIGHT_ONLY]
    elif job.recipe.integer_only:
        order = [Mode.STATIC]
    elif unit.kind is Kind.EMBEDDING:
        order = [Mode.WEIGHT_ONLY]
    elif unit.kind is Kind.RECURRENT or (
        unit.kind is Kind.MATMUL
        and not (is_steady or job.graph.tensors[unit.inputs[0]].qat_qparams)
        and job.settings[unit.name].activations == "auto"
    ):
        order = [Mode.DYNAMIC, Mode.STATIC, Mode.WEIGHT_ONLY]
    else:
        order = [Mode.STATIC, Mode.DYNAMIC, Mode.WEIGHT_ONLY]
    mode = next((mode for mode in order if not obstacles[mode]), Mode.FLOAT)
    if obstacle := obstacles[order[0]]:
        return Choice(mode, obstacle)
    return Choice(mode, _WHY[mode] if asked == "auto" else "the recipe asks for it")


def _minor_convolutions(job: Job, choices: Choices, decided: Collection[str]) -> dict[str, Choice]:
    """A transformer's patch embedding would round the start of the whole residual stream, to save very little."""
    if job.target.keeps_slow_kernels or job.recipe.io != "float":
        return {}
    sizes, static, products = tensor_sizes(job.graph, None), 0, 0
    for unit in job.graph.units:
        if unit.weights and choices[unit.name].mode is Mode.STATIC:
            static += multiplies(unit, sizes)
        elif unit.kind is Kind.MATMUL:
            products += multiplies(unit, sizes)
    if static >= _MINOR_SHARE * products:
        return {}
    reason = "it is a very small part of the work, and its integer kernel would have to round its output"
    return {
        unit.name: Choice(Mode.WEIGHT_ONLY, reason)
        for unit in job.graph.units
        if unit.kind is Kind.CONV and unit.name not in decided and job.settings[unit.name].mode == "auto"
        if choices[unit.name].mode is Mode.STATIC and not _obstacle(job, unit, Mode.WEIGHT_ONLY, None, ())
        if not any(job.graph.tensors[name].qat_qparams for name in (*unit.inputs, *unit.outputs))
    }


def _chain_choices(job: Job, open_units: Mapping[str, Unit], choices: Choices) -> dict[str, Choice]:
    """A unit without weights computes in integer only where that keeps a chain of integer kernels unbroken."""
    graph = job.graph

    def readers(unit: Unit) -> Iterable[Unit]:
        return (reader for name in unit.outputs for reader in graph.readers(name))

    def producers(unit: Unit) -> Iterable[Unit]:
        return (graph.producers[name] for name in unit.inputs if name in graph.producers)

    anchors = [unit for unit in graph.units if unit.name in choices and choices[unit.name].mode is Mode.STATIC]
    fed = _reached((reader for unit in anchors for reader in readers(unit)), readers, open_units)
    feeding = _reached((producer for unit in anchors for producer in producers(unit)), producers, open_units)
    # An input is best quantized before it is padded or rearranged.
    moves = {name: unit for name, unit in open_units.items() if unit.kind in (Kind.MOVE, Kind.PAD)}
    fed |= _reached((reader for name in graph.inputs for reader in graph.readers(name)), readers, moves)
    # What is picked from a tensor that the model has already rounded stays on that grid.
    picks = {name for name, unit in open_units.items() if unit.kind in SELECTING}
    rounded = (name for name, tensor in graph.tensors.items() if tensor.qat_qparams)
    fed |= _reached((reader for name in rounded for reader in graph.readers(name)), readers, picks)
    result = {}
    for name, unit in open_units.items():
        singled_out = job.settings[name].mode == "static" and job.recipe.mode != "static"
        if job.recipe.integer_only or singled_out:
            result[name] = Choice(Mode.STATIC, "the recipe asks for it")
        elif all(graph.tensors[tensor].qat_qparams for tensor in (*job.activations(unit), *unit.outputs)):
            result[name] = Choice(Mode.STATIC, "the model already has grids for its inputs and outputs")
        elif name in fed and name in feeding:
            result[name] = Choice(Mode.STATIC, "it keeps a chain of integer kernels unbroken")
        elif name in fed:
            result[name] = Choice(Mode.FLOAT, "no integer kernel follows it, so rounding here would only add error")
        else:
            result[name] = Choice(Mode.FLOAT, "its input is float, and it has no weights to shrink")
    return result


def _reached(start: Iterable[Unit], step: Callable[[Unit], Iterable[Unit]], through: Collection[str]) -> set[str]:
    reached, pending = set[str](), list(start)
    while pending:
        unit = pending.pop()
        if unit.name in through and unit.name not in reached:
            reached.add(unit.name)
            pending.extend(step(unit))
    return reached


def _masked_scores(job: Job, stats: Stats) -> set[str]:
    """The tensors that carry a mask's sentinel into a softmax."""
    graph, masked = job.graph, set[str]()
    pending = [name for unit in graph.units if unit.kind in (Kind.SOFTMAX, Kind.LOG_SOFTMAX) for name in unit.inputs]
    while pending:
        name = pending.pop()
        constant, seen = graph.tensors[name].constant, stats.tensors.get(name)
        if constant is not None:
            has_sentinel = bool((constant < _MASKED_SCORE).any())
        else:
            has_sentinel = seen is not None and (seen.low < _MASKED_SCORE or not seen.finite)
        if has_sentinel and name not in masked:
            masked.add(name)
            producer = graph.producers.get(name)
            pending.extend(producer.inputs if producer and not producer.weights else ())
    return masked


def _require_integers(job: Job, choices: Choices) -> None:
    for unit in job.graph.units:
        if (choice := choices[unit.name]).mode is not Mode.STATIC:
            raise ModelError(
                f"integer_only cannot be met: {unit.op} {unit.name!r} would compute in float, because {choice.reason}."
                " Replace that operator, or use a recipe that allows float."
            )

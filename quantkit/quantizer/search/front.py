"""Tries the start of a model in float, where its structure says that this is a good bargain."""

from quantkit.model.graph import UNCLAMPED, Graph, Kind, Mode, Unit
from quantkit.quantizer.job import Choice
from quantkit.quantizer.placement.payoff import is_ours_to_choose, promises_gain
from quantkit.quantizer.search.trials import Attempt, Search

_FILTER_BANK = "it is part of a filter bank before a logarithm, which magnifies any error in the quiet bands"
_THIN_START = "the first layers are thin, so integer kernels would save next to no time there, and add noise"
_MOST_THIN_LAYERS = 3
_FREE_TIME = 1.01  # of the whole plan's, as predicted


def with_float_filter_bank(search: Search, start: Attempt) -> Attempt:
    """A rounded filter leaks from the loud bands into the quiet ones, and GPTQ weighs only the loud ones.

    The search for noisy stretches misses that: octaves share their filters, and each error hides the others.
    """
    job = search.job
    if search.suffices(start, job.tuning.modest_db) or job.target.stays_integer:
        return start
    changeable = set(search.changeable(start.decided, list(Mode)))
    bank = [unit for unit in _filter_bank(job.graph) if unit in changeable]
    if not any(unit.weights for unit in bank):
        return start
    in_float = {unit.name: Choice(Mode.FLOAT, _FILTER_BANK) for unit in bank}
    tried = search.attempt("the filter bank in float", {**start.decided, **in_float})
    return tried if tried.db > start.db + job.tuning.clear_gain_db else start


def _filter_bank(graph: Graph) -> list[Unit]:
    """All that a logarithm depends on, if the layers among it are plain filters, without a bias or an activation."""
    needed = {name for unit in graph.units if unit.op.lower() == "log" for name in unit.inputs}
    bank = []
    for unit in reversed(graph.units):
        if needed.intersection(unit.outputs):
            needed.update(unit.inputs)
            bank.append(unit)
    layers = [unit for unit in bank if unit.weights]
    are_filters = all(unit.clamp == UNCLAMPED and (unit.bias is None or not unit.bias.any()) for unit in layers)
    return bank if are_filters and any(unit.window for unit in layers) else []


def with_float_thin_layers(search: Search, start: Attempt) -> Attempt:
    """The first layers have few channels to average their noise over, and too few to fill an integer kernel's lanes."""
    job, tuning = search.job, search.job.tuning
    if search.budget or not (job.target.slow_on_thin_layers and promises_gain(job)):
        return start
    static = search.changeable(start.decided, [Mode.STATIC])
    layers = [index for index, unit in enumerate(static) if unit.weights]
    if search.suffices(start, tuning.enough_db) or len(layers) <= 2 * _MOST_THIN_LAYERS:
        return start
    free_time = _FREE_TIME * search.costs.time(search.choices(start.decided))
    for end in layers[_MOST_THIN_LAYERS:0:-1]:
        thin = static[:end]
        if all(unit.kind is not Kind.MATMUL and is_ours_to_choose(job, unit) for unit in thin):
            decided = {**start.decided, **search.in_float(thin, _THIN_START)}
            if search.costs.time(search.choices(decided)) <= free_time:
                tried = search.attempt("activations in float in the thin first layers", decided)
                keeps_floor = search.suffices(tried) >= search.suffices(start)
                return tried if keeps_floor and tried.db > start.db + tuning.unnoticed_db else start
    return start

"""The warnings that verification adds to a report. Each says what is wrong and what to do."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantkit.model.graph import Mode
from quantkit.model.signature import Sample
from quantkit.model.target import Target
from quantkit.report.contest import Contest
from quantkit.report.facts import FAR_DB, UnitFacts
from quantkit.report.wording import counted, some

_CLIPPED_SHARE = 0.01  # of an input's values
_MARGIN = 0.25  # of the calibrated span: other samples of the same kind reach a little further
_SHRUNK = 16  # times narrower than the calibrated span leaves an input 4 of its 8 bits


def about_results(contest: Contest, target: Target) -> Iterator[str]:
    if contest.broken_outputs:
        yield (
            f"The quantized model gives NaN or infinity where the float model does not, in "
            f"{some(sorted(contest.broken_outputs))}. Leave the units before them in float."
        )
    far = sorted((db, name) for name, db in contest.outputs.items() if db < FAR_DB)
    if far:
        yield (
            f"The result is far from float: {some([f'{name} has {db:.1f} dB' for db, name in far])}. Check that the "
            "samples are preprocessed as in production, then try the diagnosis, or set min_sqnr in a recipe."
        )
    if contest.speedup is not None and contest.speedup < 1:
        advice = target.advice_if_slow or "The recipe 'fastest' keeps only the integer kernels that pay here."
        yield f"The result is slower than float on this machine: {contest.speedup:.2f}x its speed. {advice}"


def about_units(units: Sequence[UnitFacts]) -> Iterator[str]:
    if saturating := [unit.name for unit in units if unit.saturates]:
        yield (
            f"The weights of {_listed(saturating)} can saturate on x86 CPUs without VNNI, where the answers will be "
            "worse than here. quantkit's default, bounded_pairs = true, prevents it."
        )
    if fallen := [unit.name for unit in units if unit.fell_back]:
        yield (
            f"The runtime falls back to float for {_listed(fallen)} that the file has quantized. "
            'That costs fidelity and gains no speed: give them mode = "float" in a recipe.'
        )
    if lost := [unit.name for unit in units if unit.weights and not unit.kernel]:
        yield f"Could not find {_listed(lost)} in the quantized file, so their mode is not confirmed."
    if all(unit.mode is Mode.FLOAT and not unit.fell_back for unit in units) and not lost:
        yield "No unit is quantized. Each unit's reason says why."


def about_inputs(samples: Sequence[Sample], calibrated: Mapping[str, tuple[float, float]]) -> Iterator[str]:
    """`calibrated` holds the range that the statistics saw, by port name."""
    for name, (low, high) in calibrated.items():
        margin = _MARGIN * (high - low)
        outside, total, least, greatest = 0, 0, np.inf, -np.inf
        for values in (sample.feeds[name] for sample in samples if name in sample.feeds):
            if values.size:
                outside += int(np.count_nonzero((values < low - margin) | (values > high + margin)))
                total += values.size
                least, greatest = min(least, float(values.min())), max(greatest, float(values.max()))
        spans = (
            f"the judged samples span {least:.4g} to {greatest:.4g}, but calibration saw {low:.4g} to {high:.4g}. "
            "Preprocess both alike."
        )
        if outside > _CLIPPED_SHARE * total:
            yield f"The input {name} clips, in {outside / total:.0%} of its values: {spans}"
        elif total > 1 and 0 < (greatest - least) * _SHRUNK < high - low:
            yield f"The input {name} uses little of its range: {spans}"


def _listed(names: Sequence[str]) -> str:
    return f"{counted(len(names), 'unit')} ({some(names)})"

"""Finds the layers that can do without fixed ranges, and still compute in integer.

A dynamic kernel, which LiteRT calls hybrid, rounds its input as it reads it and writes float. So it clips nothing.
"""

from quantkit.model.graph import Mode, Unit
from quantkit.quantizer.job import Choice, Job
from quantkit.quantizer.placement.obstacles import find_obstacle
from quantkit.quantizer.placement.timing import Timing, reads_rows


def has_hybrid_kernel(job: Job, unit: Unit) -> bool:
    """Whether that spares it a rounding of its output, and lets no row of a batch spoil another."""
    kernel = job.kernel(unit)
    return not (kernel.float_output or kernel.spans_rows or find_obstacle(job, unit, Mode.DYNAMIC, None, ()))


def pays_as_hybrid(job: Job, timing: Timing, unit: Unit) -> bool:
    """Never for a model's own image: pixels from -1 to 1 lie midway between the steps of their range."""
    if not has_hybrid_kernel(job, unit) or (job.raw_tensors.issuperset(unit.inputs) and not reads_rows(unit)):
        return False
    time = timing.of({unit.name: Choice(Mode.DYNAMIC, "")}, [unit])
    return job.tuning.clear_speedup * time < timing.in_float([unit])

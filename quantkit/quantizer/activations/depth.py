"""Finds the tensors that lie too early in a detector to know an object."""

from quantkit.quantizer.job import Job

# Of the layers on the longest way through a model. Three detectors gained 2 to 5 dB with any share from 0.15 to 0.5.
_EARLY_SHARE = 1 / 3


def early_tensors(job: Job) -> frozenset[str]:
    """Their peaks come from edges and glare, which every photo has. So least squares may clip them."""
    depths: dict[str, int] = {}
    for unit in job.graph.units:
        before = max((depths.get(name, 0) for name in unit.inputs), default=0)
        depths |= dict.fromkeys(unit.outputs, before + bool(unit.weights))
    early = _EARLY_SHARE * max(depths.values(), default=0)
    return frozenset(name for name, depth in depths.items() if 0 < depth < early) - job.head_tensors

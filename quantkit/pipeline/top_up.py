"""Turns the statistics of one job into those that a run of a slightly different job would gather."""

from dataclasses import replace

from quantkit.calibration.request import StatsRequest
from quantkit.calibration.runner import gather
from quantkit.calibration.stats import Stats
from quantkit.model.backend import Backend
from quantkit.pipeline.evidence import Evidence
from quantkit.pipeline.statistics import for_job
from quantkit.quantizer.job import Job
from quantkit.quantizer.needs import stats_request


def lacking(old: Job, new: Job) -> StatsRequest | None:
    """What the `new` job asks for and the `old` one did not."""
    had, wanted = stats_request(old), stats_request(new)
    tensors = {
        name: kept for name, kept in wanted.tensors.items() if name not in had.tensors or kept not in had.tensors[name]
    }
    moments = {
        patching: block for patching, block in wanted.moments.items() if _is_more(block, had.moments.get(patching))
    }
    return replace(wanted, tensors=tensors, moments=moments) if tensors or moments else None


def _is_more(block: int, had: int | None) -> bool:
    return had is None or abs(had) < abs(block)  # the diagonal lies between the mean alone and any block


def topped_up(backend: Backend, stats: Stats, old: Job, new: Job, evidence: Evidence) -> Stats:
    """Stored statistics are taken as they are, or refused with a `DataError`."""
    if not evidence.may_calibrate:
        return for_job(stats, new)
    request, wanted = lacking(old, new), stats_request(new)
    added = gather(backend, evidence.fit, request, progress=False) if request else stats
    tensors, moments = {**stats.tensors, **added.tensors}, {**stats.moments, **added.moments}
    keys = {patching.key for patching in wanted.moments}
    # What is not asked for goes, since the planner uses whatever it finds.
    return replace(
        stats,
        tensors={name: seen for name, seen in tensors.items() if name in wanted.tensors},
        moments={key: seen for key, seen in moments.items() if key in keys},
    )

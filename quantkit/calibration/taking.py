"""The statistics of a tensor whose channels are picked from another's: `sources` gives the old place of each."""

import dataclasses

from quantkit.calibration.moments import Moments, symmetric
from quantkit.calibration.summary import TensorStats
from quantkit.model.arithmetic import Array


def tensor_taken(seen: TensorStats, sources: Array) -> TensorStats:
    histogram, calls = seen.histogram, seen.calls
    if histogram and len(histogram.low) > 1:
        rows = {key: getattr(histogram, key)[sources] for key in ("low", "high", "top", "counts")}
        histogram = dataclasses.replace(histogram, half_peaks=histogram.half_peaks[:, sources], **rows)
        if calls:
            calls = dataclasses.replace(calls, sums=calls.sums[:, sources], square_sums=calls.square_sums[:, sources])
    return dataclasses.replace(seen, histogram=histogram, calls=calls)


def moments_taken(moments: Moments, sources: Array) -> Moments:
    blocks, start = [], 0
    for lower in moments.hessian:
        width = lower.shape[-1]
        own = sources[(start <= sources) & (sources < start + width)] - start
        if own.size:
            blocks.append(symmetric(lower).take(own, 1).take(own, 2))
        start += width
    return Moments(count=moments.count, mean=moments.mean[:, sources], hessian=tuple(blocks))

"""Streams samples through a backend's aggregators."""

import math
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from quantkit.calibration.collectors import MomentsCollector, TensorCollector
from quantkit.calibration.request import StatsRequest
from quantkit.calibration.stats import Stats
from quantkit.model.arithmetic import Array
from quantkit.model.backend import Backend
from quantkit.model.signature import Sample


def gather(backend: Backend, samples: Sequence[Sample], request: StatsRequest, progress: bool) -> Stats:
    if not (request.tensors or request.moments):
        return Stats(digest=backend.digest, samples=len(samples))
    whole = set(request.whole)
    tensors = {
        name: TensorCollector(detail, request.channel_axes[name], whole=name in whole)
        for name, detail in request.tensors.items()
    }
    moments = {patching: MomentsCollector(patching, block) for patching, block in request.moments.items()}
    with backend.observe(request.whole, request.extremes) as observe:
        for sample in tqdm(samples, "Calibrating", unit="sample", leave=False, disable=None if progress else True):
            seen = {name: values for name, values in observe(sample).items() if values.size}
            mask = _real_tokens(sample)
            real = {name: _without_padding(values, mask) if name in whole else values for name, values in seen.items()}
            for name in seen.keys() & tensors.keys():
                tensors[name].add(seen[name], real[name], sample.seed)
            for patching, collector in moments.items():
                if patching.tensor in seen:
                    collector.add((seen if patching.window else real)[patching.tensor], sample.seed)
    tensor_stats = {name: collector.finish() for name, collector in tensors.items()}
    moment_stats = {patching.key: collector.finish() for patching, collector in moments.items()}
    return Stats(
        digest=backend.digest,
        samples=len(samples),
        tensors={name: found for name, found in tensor_stats.items() if found},
        moments={key: found for key, found in moment_stats.items() if found},
    )


def _real_tokens(sample: Sample) -> Array | None:
    """The attention mask of a padded batch, [batch, length] of bool."""
    for name, values in sample.feeds.items():
        if "mask" in name.casefold() and values.ndim == 2 and values.dtype.kind in "biuf":
            mask = values == 1
            if mask.any() and not mask.all() and not values[~mask].any():
                return np.asarray(mask)
    return None


def _without_padding(values: Array, mask: Array | None) -> Array:
    """Drops the rows of padded tokens from a tensor that has one row for each token."""
    if mask is None or values.shape[:-1] not in (mask.shape, (math.prod(mask.shape),)):
        return values
    return np.asarray(values.reshape(mask.size, -1)[mask.ravel()])

"""Streams samples through a backend's aggregators."""

from collections.abc import Iterator, Sequence
from typing import Never

from tqdm import tqdm

from quantkit.calibration.collectors import MomentsCollector, TensorCollector
from quantkit.calibration.padding import padding_marks, real_tokens, without_padding
from quantkit.calibration.request import StatsRequest
from quantkit.calibration.stats import Stats
from quantkit.data.spool import count_calls
from quantkit.data.trials import opened_if_needed
from quantkit.model.backend import Backend
from quantkit.model.signature import Sample
from quantkit.model.workload import Run


def gather(backend: Backend, samples: Sequence[Sample], request: StatsRequest, progress: bool) -> Stats:
    count, hidden = count_calls(samples), None if progress else True
    if not (request.tensors or request.moments):
        return Stats(digest=backend.digest, samples=count)
    whole = set(request.whole)
    tensors = {
        name: TensorCollector(detail, request.channel_axes[name], whole=name in whole)
        for name, detail in request.tensors.items()
    }
    moments = {patching: MomentsCollector(patching, block) for patching, block in request.moments.items()}
    marks = padding_marks(backend, samples) if whole else {}
    with backend.observe(request.whole, request.extremes) as observe, opened_if_needed(backend.original) as run:
        for sample in _calls(
            samples, run, tqdm(desc="Calibrating", total=count, unit="sample", leave=False, disable=hidden)
        ):
            seen = {name: values for name, values in observe(sample).items() if values.size}
            mask = real_tokens(sample, marks)
            real = {name: without_padding(values, mask) if name in whole else values for name, values in seen.items()}
            for name in seen.keys() & tensors.keys():
                tensors[name].add(seen[name], real[name], sample.seed)
            for patching, collector in moments.items():
                if patching.tensor in seen:
                    collector.add((seen if patching.window else real)[patching.tensor], sample.seed)
    tensor_stats = {name: collector.finish() for name, collector in tensors.items()}
    moment_stats = {patching.key: collector.finish() for patching, collector in moments.items()}
    return Stats(
        digest=backend.digest,
        samples=count,
        tensors={name: found for name, found in tensor_stats.items() if found},
        moments={key: found for key, found in moment_stats.items() if found},
    )


def _calls(episodes: Sequence[Sample], run: Run, bar: "tqdm[Never]") -> Iterator[Sample]:
    """The bar counts those that the data gives. A decoder adds its own."""
    with bar:
        for episode in episodes:
            for number, call in enumerate(episode.workload.calls(episode, run)):
                yield call
                bar.update(number <= len(episode.later))

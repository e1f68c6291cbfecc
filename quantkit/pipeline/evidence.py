"""The samples of one run, by their use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from quantkit.calibration.holdout import in_seed_order, split
from quantkit.data.spool import Spool
from quantkit.judges.verdict import SEEN
from quantkit.memory import LARGE_MODEL, Shelf
from quantkit.model.backend import Artifact
from quantkit.model.signature import Sample
from quantkit.model.workload import Outputs
from quantkit.progress import counting

_MOST_ANSWER_BYTES = 1 << 31


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    fit: Sequence[Sample] = ()
    judged: Sequence[Sample] = ()  # there are some whenever there are samples at all
    judged_on: str = "no samples"
    made_up: Sequence[Sample] = ()  # without samples: an episode of a model that runs in a loop
    other_calls: Sequence[Sample] = ()  # of other sizes, which the source takes
    warnings: Sequence[str] = ()
    may_calibrate: bool = False  # the statistics are those of `fit`, so more of them can be gathered
    answers: Sequence[Outputs] = ()  # a large source's to all of `judged`, in its home runtime; or none

    @classmethod
    def of(cls, samples: Spool | None, evaluation: Spool | None, *, calibrated: bool) -> Self:
        noted = [text for spool in (samples, evaluation) if spool for text in spool.warnings]
        may_calibrate = bool(samples) and not calibrated
        if evaluation:
            fit = in_seed_order(samples) if samples else ()
            return cls(
                fit=fit, judged=evaluation, judged_on="the evaluation data", warnings=noted, may_calibrate=may_calibrate
            )
        if not samples:
            return cls()
        fit, held = split(samples)
        judged_on = "kept out of calibration" if held else SEEN
        if calibrated:
            judged_on = "the statistics may have seen them"
        return cls(fit=fit, judged=held or fit, judged_on=judged_on, warnings=noted, may_calibrate=may_calibrate)

    def answered_by(self, source: Artifact) -> Self:
        """A large model answers once, before any plan takes memory, and the answers wait on disk."""
        if source.size <= LARGE_MODEL or not self.judged:
            return self
        shelf, answers = Shelf(source.size), list[Outputs]()
        with source.open() as runner:
            for sample in counting(self.judged, "Running float", "sample"):
                answers.append(shelf.all_kept(sample.answer(runner.run)))
                if len(self.judged) * sum(values.nbytes for values in answers[-1].values()) > _MOST_ANSWER_BYTES:
                    return self
        return replace(self, answers=answers)

    @property
    def others_than_judged(self) -> Sequence[Sample]:
        return () if self.fit is self.judged else self.fit

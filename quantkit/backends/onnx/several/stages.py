"""One stage of several graphs: a call goes through that stage of its own graph."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

from quantkit.backends.onnx.several.artifact import part_of
from quantkit.backends.onnx.several.joint import Part, View
from quantkit.model.backend import Stage, StageRun
from quantkit.model.plan import Plan
from quantkit.model.signature import Sample
from quantkit.model.workload import Outputs

_OWN = "\0"  # before a graph's own name for a value, which may be the joint graph's name for another


@dataclass(frozen=True, kw_only=True, eq=False)
class JointStage:
    parts: Mapping[Part, Stage]
    views: Mapping[Part, View]
    flags: Mapping[str, str | None]
    wanted: Collection[str]

    @property
    def reads(self) -> frozenset[str]:
        return frozenset(_OWN + name for stage in self.parts.values() for name in stage.reads)

    @contextmanager
    def open(self, plan: Plan | None) -> Iterator[StageRun]:
        with ExitStack() as sessions:

            @cache
            def opened(part: Part) -> StageRun:
                return sessions.enter_context(self.parts[part].open(plan and self.views[part].plan(plan)))

            def run(call: Sample, held: Outputs) -> Outputs:
                part = part_of(call, self.flags)
                given = opened(part)(call, {name.removeprefix(_OWN): values for name, values in held.items()})
                own = self.views[part].tensors
                shown = {name: given[own[name]] for name in self.wanted if own.get(name) in given}
                return {_OWN + name: values for name, values in given.items()} | shown

            yield run

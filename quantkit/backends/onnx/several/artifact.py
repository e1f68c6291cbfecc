"""Several ONNX files as one artifact. A call goes to the file that its signature names."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from quantkit.backends.onnx.runtimes.artifact import OnnxArtifact
from quantkit.backends.onnx.runtimes.host import Host
from quantkit.backends.onnx.several.inspection import inspect_files
from quantkit.backends.onnx.several.joint import JointGraph, Part
from quantkit.backends.onnx.several.merged import branch_of, flag_of
from quantkit.model.arithmetic import Array
from quantkit.model.backend import Inspection, Product, Runner
from quantkit.model.graph import Graph
from quantkit.model.signature import Sample, Signature
from quantkit.model.versions import Requirement

LONE = ""  # the key of a file that stands in no folder


def part_of(call: Sample, flags: Mapping[str, str | None]) -> Part:
    """`flags` has each file's input that picks a branch, if it has one."""
    flag = flags[call.signature]
    return Part(call.signature, None if flag is None else bool(flag in call.feeds and call.feeds[flag].any()))


@dataclass(frozen=True, eq=False)
class Products:
    files: Mapping[str, Product]

    def native(self) -> dict[str, object]:
        return {key: file.native() for key, file in self.files.items()}

    def write(self, path: Path) -> None:
        path.mkdir()
        for key, file in self.files.items():
            file.write(path / f"{key}.onnx")


@dataclass(frozen=True, eq=False)
class Artifacts:
    files: Mapping[str, OnnxArtifact]
    graph: JointGraph | None = None  # with it, a tap is also found in the graphs that hold its twin
    is_hosted: bool = False

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def runtime(self) -> str:
        return next(iter(self.files.values())).runtime

    @property
    def signatures(self) -> Sequence[Signature]:
        return tuple(replace(file.signatures[0], name=key) for key, file in self.files.items())

    @property
    def notes(self) -> Sequence[str]:
        return tuple(dict.fromkeys(note for file in self.files.values() for note in file.notes))

    @cached_property
    def flags(self) -> Mapping[str, str | None]:
        return {key: flag_of(file.model) for key, file in self.files.items()}

    def requirement(self) -> Requirement | None:
        needs = [file.requirement() for file in self.files.values()]
        return max(filter(None, needs), key=lambda need: need.version) if all(needs) else None

    def hosted_by(self, host: Host) -> "Artifacts":
        return replace(self, files={key: file.hosted_by(host) for key, file in self.files.items()}, is_hosted=True)

    def detached(self) -> Product:
        products = {key: file.detached() for key, file in self.files.items()}
        return products[LONE] if LONE in products else Products(products)

    def native(self) -> object:
        return self.detached().native()

    def write(self, path: Path) -> None:
        self.detached().write(path)

    @contextmanager
    def open(self, *, threads: int | None = None, taps: Collection[str] = (), plain: bool = False) -> Iterator[Runner]:
        """A file is loaded when it is first called. Another runtime may refuse any of them, and loads all at once."""
        with ExitStack() as sessions:
            router = _Router(self, sessions, threads, taps, plain)
            if self.is_hosted and not taps and not plain:
                for key in self.files:
                    router.runner(Part(key))
            yield router

    def inspect(self, graph: Graph, sample: Sample | None) -> Inspection:
        return self.inspect_calls(graph, [sample] if sample else [])

    def inspect_calls(self, graph: Graph, calls: Sequence[Sample]) -> Inspection:
        """Kernels are found in all files, called or not. Times and work are summed over the calls."""
        return inspect_files(self.files, graph, [(part_of(call, self.flags), call) for call in calls])

    def own_names(self, part: Part, tensors: Collection[str]) -> dict[str, str]:
        """What a part calls these tensors of the joint graph."""
        if self.graph and part in self.graph.views:
            own = self.graph.views[part].tensors
            return {name: own[name] for name in tensors if name in own}
        prefix = part.prefix(self.files)
        return {name: name.removeprefix(prefix) for name in tensors if name.startswith(prefix)}


class _Router:
    def __init__(
        self, artifacts: Artifacts, sessions: ExitStack, threads: int | None, taps: Collection[str], plain: bool
    ) -> None:
        self._artifacts, self._sessions = artifacts, sessions
        self._threads, self._taps, self._plain = threads, taps, plain
        self._runners: dict[Part, Runner] = {}

    def run(self, sample: Sample) -> Mapping[str, Array]:
        return self.runner(Part(sample.signature)).run(sample)

    def time(self, sample: Sample) -> float:
        return self.runner(Part(sample.signature)).time(sample)

    def tap(self, sample: Sample) -> Mapping[str, Array]:
        part = part_of(sample, self._artifacts.flags)
        names = self._artifacts.own_names(part, self._taps)
        tapped = self.runner(part).tap(sample) if names else {}
        return {name: tapped[own] for name, own in names.items() if own in tapped}

    def runner(self, part: Part) -> Runner:
        """A merged file is run as it is. Only a flat copy of a branch can hand out its inner tensors."""
        if part not in self._runners:
            file = self._artifacts.files[part.file]
            taps = set(self._artifacts.own_names(part, self._taps).values())
            if part.flag is not None:
                file = file.with_model(branch_of(file.model, part.flag))
            elif self._artifacts.flags[part.file]:
                taps = set()
            opened = file.open(threads=self._threads, taps=taps, plain=self._plain)
            self._runners[part] = self._sessions.enter_context(opened)
        return self._runners[part]

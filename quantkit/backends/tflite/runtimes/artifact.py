"""A .tflite file, ours or another tool's, as the report sees it."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from quantkit.backends.tflite.load.model_file import ModelFile
from quantkit.backends.tflite.runtimes.aggregate import expose
from quantkit.backends.tflite.runtimes.inspection import executions, stored_floats
from quantkit.backends.tflite.runtimes.session import open_session
from quantkit.model.backend import Inspection, Product, Runner
from quantkit.model.graph import Graph
from quantkit.model.signature import Sample


@dataclass(frozen=True, repr=False)
class _Flatbuffer:
    content: bytes

    def native(self) -> bytes:
        return self.content

    def write(self, path: Path) -> None:
        path.write_bytes(self.content)


class TfliteArtifact:
    def __init__(self, file: ModelFile, notes: Sequence[str] = ()) -> None:
        self._file = file
        self.notes = notes
        self.size = file.path.stat().st_size

    @property
    def runtime(self) -> str:
        return f"LiteRT {metadata.version('ai-edge-litert')}"

    def native(self) -> bytes:
        return self._file.path.read_bytes()

    def write(self, path: Path) -> None:
        shutil.copyfile(self._file.path, path)

    def detached(self) -> Product:
        return _Flatbuffer(self.native())

    def open(
        self, *, threads: int | None = None, taps: Collection[str] = (), plain: bool = False
    ) -> AbstractContextManager[Runner]:
        file = ModelFile.of(expose(self._file.program, taps), scratch=True) if taps else self._file
        return open_session(file, threads=threads, plain=plain, taps=taps)

    def inspect(self, graph: Graph, sample: Sample | None) -> Inspection:
        """LiteRT's Python package has no profiler, so there are no times."""
        with open_session(self._file, threads=1) as session:
            partitions = session.partitions(sample)
        program = self._file.program
        units = executions(program, graph, partitions)
        return Inspection(units=units, seconds_by_operator={}, floats=stored_floats(program, graph))

"""What `quantize` returns."""

import os
from functools import cached_property
from pathlib import Path

from quantkit.errors import OutputError
from quantkit.files import replacing
from quantkit.model.backend import Artifact, ModelSource
from quantkit.model.target import Target
from quantkit.report.report import Report


class Result:
    """A quantized model with its report."""

    def __init__(self, artifact: Artifact, report: Report, target: Target, source: ModelSource) -> None:
        self.report = report
        self._product, self._target, self._source = artifact.detached(), target, source

    @cached_property
    def model(self) -> object:
        """The format's own in-memory object."""
        return self._product.native()

    def save(self, path: str | os.PathLike[str]) -> None:
        path, target, source = Path(path), self._target, self._source.model
        if path.suffix.lower() != target.suffix:
            raise OutputError(f"The target {target.name} writes {target.suffix}, not {path.name}. Change the suffix.")
        if isinstance(source, Path) and path.exists() and source.exists() and path.samefile(source):
            raise OutputError(f"{path} is the float model. Choose another name.")
        with replacing(path) as staged:
            self._product.write(staged)

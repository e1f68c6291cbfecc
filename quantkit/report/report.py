"""The report as users hold it."""

import os
from pathlib import Path
from typing import Self

import msgspec

from quantkit.errors import DataError, OutputError
from quantkit.files import check_writable, replacing
from quantkit.report.facts import Facts
from quantkit.report.render.page import as_frame, as_page
from quantkit.report.render.text import as_text


class Report(Facts):
    """What the stock runtime made of a quantized model. It prints as text, and shows as a page in Jupyter."""

    _sources: frozenset[Path] = frozenset()  # no field, so never saved

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_frame(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.json` file, or one self-contained `.html` page."""
        path = Path(path)
        check_report_path(path)
        with replacing(path, self._sources) as staged:
            if path.suffix.lower() == ".html":
                staged.write_text(as_page(self), encoding="utf-8")
            else:
                fields = msgspec.to_builtins(self)
                if self.float_constants is None:
                    fields.pop("float_constants", None)
                staged.write_bytes(msgspec.json.format(msgspec.json.encode(fields)) + b"\n")

    def guarding(self, sources: frozenset[Path]) -> Self:
        """Makes `save` refuse to replace these files."""
        self._sources = sources
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a report that was saved as `.json`."""
        try:
            return msgspec.json.decode(Path(path).read_bytes(), type=cls)
        except OSError as error:
            raise DataError(f"Cannot read the report {path}: {error.strerror}. Check the path.") from error
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{path} is not a JSON report of version 1: {error}. Save it again, or update quantkit."
            ) from error


def check_report_path(path: Path) -> None:
    """Fails now, before long work, if a report could not be saved to `path` later."""
    if path.suffix.lower() not in (".json", ".html"):
        raise OutputError(f"Cannot write the report {path}: its name must end in .json or .html.")
    check_writable(path)

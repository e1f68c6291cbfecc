"""Prints results as Markdown."""

import os
from collections.abc import Iterable, Sequence
from importlib.metadata import version

from quantkit.report.measure.timing import cpu_name


def print_machine(*packages: str) -> None:
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{cpu_name()}, {os.cpu_count()} cores; {versions}.")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as soon as it is measured."""
    print()
    _print_row(header)
    print("|---" * len(header) + "|")
    for row in rows:
        _print_row([*row, *[""] * (len(header) - len(row))])


def _print_row(cells: Sequence[object]) -> None:
    print("|", " | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in cells), "|", flush=True)

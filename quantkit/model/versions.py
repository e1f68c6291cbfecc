"""Versions of a runtime, and what a file or a recipe needs of them."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self


class Version(NamedTuple):
    """A patch release brings no operator, so it has no part in this."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Takes 1.17, 1.17.3 and v1.17.3, and raises `ValueError` for what is no version."""
        found = re.fullmatch(r"[vV]?([0-9]{1,4})\.([0-9]{1,4})(\.[0-9][\w.+-]*)?", text.strip())
        if not found:
            raise ValueError(text)
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@dataclass(frozen=True, kw_only=True)
class Requirement:
    """The oldest runtime that runs a file."""

    runtime: str
    version: Version
    reason: str  # what the file holds that came with this version, such as "opset 21, IR version 10"


@dataclass(frozen=True, kw_only=True)
class Releases:
    """The first versions of a target's runtime that run what a recipe can ask for."""

    runtime: str
    oldest: Version  # that quantkit knows
    int16: Version
    int4: Version
    int8_blocks: Version
    channel_zero_points: Version  # of a static convolution's weights

"""A sample as a reader hands it over, before it is checked against the model."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantkit.model.graph import Shape
from quantkit.model.signature import Port

Warn = Callable[[str], None]
MAX_SAMPLES = 1_000_000
MAX_SAMPLE_BYTES = 4 * 2**30


@dataclass(frozen=True, kw_only=True, eq=False)
class Item:
    value: object  # a dict by input name, a tuple in input order, or one array
    origin: str  # where the user finds it, such as "sample 3" or a file's name
    stacked: bool = False  # its first axis is known to count samples
    count: int | None = None  # how many of a stack to take
    part: slice | None = None  # which of those, where a stack is read in shards


def pick(total: int, count: int | None) -> Sequence[int]:
    """The same `count` places every time, in order, from all over: files are often sorted by class."""
    return range(total) if count is None or count >= total else sorted(random.Random(0).sample(range(total), count))


def show_shape(shape: Shape | None) -> str:
    return "[...]" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def show_ports(ports: Sequence[Port]) -> str:
    return ", ".join(f"{port.name!r} {port.dtype} {show_shape(port.shape)}" for port in ports)


def required(ports: Sequence[Port]) -> list[Port]:
    return [port for port in ports if not port.optional]

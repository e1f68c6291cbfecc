"""Sizes that are known only at run time, and what can be proved about them."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.model.arithmetic import Array

MOST_ENTRIES = 32  # an integer tensor that is longer is data, not a shape


@dataclass(frozen=True)
class Symbolic:
    """A positive factor times a product of named sizes."""

    names: tuple[str, ...]
    factor: int = 1


Size = int | Symbolic
Entry = Size | None  # of an integer tensor; None may be anything, even negative


def sizes(value: ir.Value | None) -> tuple[Size, ...] | None:
    """The shape of `value`, if its rank is known. Equal entries are equal at run time."""
    if value is None:
        return None
    if value.const_value is not None:
        return tuple(value.const_value.shape.numpy())
    found: tuple[Size, ...] | None = value.meta.get("sizes")
    return found


def rank(value: ir.Value | None) -> int | None:
    shape = sizes(value)
    return None if shape is None else len(shape)


def entries(value: ir.Value | None) -> tuple[Entry, ...] | None:
    """The content of a short integer or boolean vector or scalar, as far as it is known."""
    if value is None:
        return None
    tensor = value.const_value
    if tensor is None:
        found: tuple[Entry, ...] | None = value.meta.get("entries")
        return found
    if tensor.size > MOST_ENTRIES or len(tensor.shape) > 1:
        return None
    if tensor.dtype not in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL):
        return None
    return tuple(int(entry) for entry in tensor.numpy().ravel())


def integers(value: ir.Value | None) -> list[int] | None:
    """`entries`, if all of them are plain numbers."""
    return static(entries(value))


def static(shape: Sequence[Entry] | None) -> list[int] | None:
    numbers = [size for size in shape or () if isinstance(size, int)]
    return numbers if shape is not None and len(numbers) == len(shape) else None


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element."""
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    return None if value.dtype == ir.DataType.STRING else float(value.const_value.numpy().item().real)


def array(value: ir.Value | None) -> Array | None:
    """A constant's values. It reads them, so test a weight's `const_value` instead where its shape will do."""
    return None if value is None or value.const_value is None else np.asarray(value.const_value.numpy())


def product(factors: Iterable[Size]) -> Size:
    number = 1
    names: list[str] = []
    for size in factors:
        if isinstance(size, int):
            number *= size
        else:
            number *= size.factor
            names += size.names
    if len(names) > MOST_ENTRIES:
        return Symbolic((_atom(Symbolic(tuple(sorted(names)), number)),))
    return Symbolic(tuple(sorted(names)), number) if names and number else number


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """The exact quotient, if there always is one."""
    top, bottom = (Symbolic((), size) if isinstance(size, int) else size for size in (dividend, divisor))
    if bottom.factor <= 0 or top.factor % bottom.factor or Counter(bottom.names) - Counter(top.names):
        return None
    names = tuple(sorted((Counter(top.names) - Counter(bottom.names)).elements()))
    return Symbolic(names, top.factor // bottom.factor) if names else top.factor // bottom.factor


def ratio(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, where it is known to be exact at run time. The same division gives the same name."""
    exact = quotient(dividend, divisor)
    if exact is not None or Symbolic not in (type(dividend), type(divisor)):
        return exact
    top, bottom = (Symbolic((), size) if isinstance(size, int) else size for size in (dividend, divisor))
    shared = math.gcd(top.factor, bottom.factor)
    above, below = Counter(top.names) - Counter(bottom.names), Counter(bottom.names) - Counter(top.names)
    reduced = (top.factor // shared, sorted(above.elements()), bottom.factor // shared, sorted(below.elements()))
    return Symbolic((_digest(repr(reduced)),))


def total(terms: Iterable[Size]) -> Size:
    """The sum of sizes that are not negative."""
    terms = list(terms)
    number = sum(term for term in terms if isinstance(term, int))
    symbolic = [term for term in terms if isinstance(term, Symbolic)]
    if not symbolic:
        return number
    if len(symbolic) == 1 and number == 0:
        return symbolic[0]
    return Symbolic((_digest(repr((number, sorted(map(_atom, symbolic))))),))


def capped(size: Symbolic, cap: int) -> Size:
    """The lesser of `size` and `cap`, where `cap` is over 1."""
    return Symbolic((f"{_atom(size)}<{cap}",))


def origins(size: Size) -> list[Size]:
    """The sizes that were capped or laid over each other to give `size`."""
    if isinstance(size, int) or size.factor != 1 or len(size.names) != 1:
        return [size]
    return [Symbolic((part.partition("<")[0],)) for part in size.names[0].split("|")]


def broadcast(shapes: Iterable[Sequence[Size] | None]) -> tuple[Size, ...] | None:
    result: list[Size] = []
    for shape in shapes:
        if shape is None:
            return None
        result = [1] * (len(shape) - len(result)) + result
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = _broadcast(result[axis], size)
    return tuple(result)


def _broadcast(first: Size, second: Size) -> Size:
    if first == 1:
        return second
    if second in (1, first):
        return first
    if isinstance(first, int) or isinstance(second, int):
        return first if isinstance(first, int) else second
    # "a|b" is whichever of the two is not 1. A capped size is 1 only if the size itself is.
    parts = {part for size in (first, second) for part in _atom(size, split=True).split("|")}
    parts -= {part for part in parts if part.rpartition("<")[0] in parts}
    joined = "|".join(sorted(parts))
    for size in (first, second):
        if joined == _atom(size, split=True):
            return size
    return Symbolic((joined if len(parts) <= MOST_ENTRIES else _digest(joined),))


def _atom(size: Symbolic, *, split: bool = False) -> str:
    """One name for `size`. It holds a "|" only if `split`."""
    simple = size.factor == 1 and len(size.names) == 1 and (split or "|" not in size.names[0])
    return size.names[0] if simple else _digest(repr(size))


def _digest(text: str) -> str:
    return "#" + hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

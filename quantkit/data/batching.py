"""Checks the shapes of samples, and splits or joins batches to fit the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from quantkit.data.casting import as_array, cast
from quantkit.data.item import MAX_SAMPLES, Item, Warn, pick, show_shape
from quantkit.data.naming import values_by_port
from quantkit.errors import DataError
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Shape
from quantkit.model.signature import Port

Feeds = dict[str, Array]
IMAGE_RANK = 4
MAX_BATCH = 2**16  # that is built from rows


class Batcher:
    """Turns the items of one signature into feeds that the model takes, in their order."""

    def __init__(self, ports: Sequence[Port], warn: Warn) -> None:
        self._ports = {port.name: port for port in ports}
        self._warn = warn
        self._waiting: list[Feeds] = []  # single rows, until they fill a fixed batch
        self._size = 0

    @property
    def is_midway(self) -> bool:
        return bool(self._waiting)

    def add(self, item: Item) -> Iterator[Feeds]:
        for arrays, origin in self.split(item):
            yield from self.fit(arrays, origin)

    def split(self, item: Item) -> Iterator[tuple[Feeds, str]]:
        """The rows of a stack, or else the item whole, each with its origin."""
        values = values_by_port(item, list(self._ports.values()), self._warn)
        if item.stacked:
            _refuse_collated_lists(values, self._ports, item.origin)
        arrays = {name: as_array(values[name], _where(item.origin, name)) for name in self._ports if name in values}
        height = self._stack_height(arrays) if item.stacked or self._is_image_batch(arrays) else None
        if height is None:
            yield arrays, item.origin
            return
        if min(height, item.count or height) > MAX_SAMPLES:
            raise DataError(f"There are {height:,} samples in {item.origin}. Give a few hundred, or --count.")
        for index in pick(height, item.count if item.stacked else None)[item.part or slice(None)]:
            row = {name: _row(array, _shape(self._ports[name]), index) for name, array in arrays.items()}
            yield row, f"sample {index} in {item.origin}" if height > 1 else item.origin

    def finish(self) -> Iterator[Feeds]:
        """Fills the last fixed batch by repeating its rows, so that no sample is lost."""
        rows = self._waiting
        if rows:
            self._waiting = [rows[index % len(rows)] for index in range(self._size)]
            yield self._join("The last batch")

    def _is_image_batch(self, arrays: Feeds) -> bool:
        """A first axis of open size may be time or a graph's nodes, and is left whole. Before images it is a batch."""
        shapes = {name: self._ports[name].shape or () for name in arrays}
        return any(len(shape) >= IMAGE_RANK for shape in shapes.values()) and all(
            shape[:1] == (None,) and arrays[name].ndim == len(shape) and not self._ports[name].sequence
            for name, shape in shapes.items()
        )

    def _stack_height(self, arrays: Feeds) -> int | None:
        """How many samples the arrays hold along their first axis, or None if they can only be one sample."""
        heights = {len(array) if array.ndim else None for array in arrays.values()}
        for name, array in arrays.items():
            shape = _shape(self._ports[name])
            if shape is None:
                continue
            is_whole = shape[:1] != (None,) and _fits(array, shape)
            if is_whole or array.ndim < len(shape) or self._is_one_signal(array, shape):
                return None
        return heights.pop() if len(heights) == 1 else None

    def _is_one_signal(self, array: Array, shape: Shape) -> bool:
        return array.ndim == 1 and shape == (None,) and len(self._ports) == 1

    def fit(self, arrays: Feeds, origin: str) -> Iterator[Feeds]:
        feeds = {}
        for name, array in arrays.items():
            port = self._ports[name]
            where = _where(origin, name)
            shape = _shape(port)
            given = cast(array, port, where, self._warn)
            feeds[name] = given[None] if shape and given.ndim == len(shape) - 1 else given
            if shape is not None and not _fits(feeds[name], (None, *shape[1:]) if shape else ()):
                raise _shape_error(where, array, shape)
        misfits = [name for name, array in feeds.items() if not _fits(array, _shape(self._ports[name]))]
        if not misfits:
            yield feeds
            return
        shapes = [_shape(self._ports[name]) or () for name in feeds]
        sizes = {shape[0] if len(shape) > 1 else None for shape in shapes}
        heights = {array.shape[:1] for array in feeds.values()}
        size = sizes.pop() if len(sizes) == 1 else None
        if not size or len(heights) > 1:
            raise _shape_error(_where(origin, misfits[0]), arrays[misfits[0]], _shape(self._ports[misfits[0]]) or ())
        if size > MAX_BATCH:
            raise DataError(f"The model takes batches of {size:,}, and {origin} is not one. Give whole batches.")
        self._size = size
        for index in range(heights.pop()[0]):
            self._waiting.append({name: array[index].copy() for name, array in feeds.items()})
            if len(self._waiting) == size:
                yield self._join(origin)

    def _join(self, origin: str) -> Feeds:
        rows = self._waiting
        self._waiting = []
        if len({_layout(row) for row in rows}) > 1:
            raise DataError(
                f"{origin}: the model takes batches of {self._size}, and samples of different shapes cannot be "
                "joined. Pad them to one shape, or give whole batches."
            )
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _refuse_collated_lists(values: Mapping[str, object], ports: Mapping[str, Port], origin: str) -> None:
    """PyTorch collates lists into a list of tensors, with the batch last. It would pass for many short samples."""
    for name, value in values.items():
        if isinstance(value, list) and value and hasattr(value[0], "detach") and not ports[name].sequence:
            raise DataError(
                f"{_where(origin, name)} is a list of tensors, as a DataLoader makes of plain lists. "
                'Give one tensor; for a Hugging Face dataset, use dataset.with_format("torch").'
            )


def _layout(row: Mapping[str, Array]) -> tuple[tuple[str, Shape], ...]:
    return tuple((name, array.shape) for name, array in row.items())


def _where(origin: str, name: str) -> str:
    return f"Input {name!r} of {origin}"


def _shape(port: Port) -> Shape | None:
    return (None, *port.shape) if port.sequence and port.shape is not None else port.shape


def _row(array: Array, shape: Shape | None, index: int) -> Array:
    return array[index, ...] if shape is not None and array.ndim > len(shape) else array[index : index + 1]


def _fits(array: Array, shape: Shape | None) -> bool:
    return shape is None or _sizes_fit(array.shape, shape)


def _sizes_fit(sizes: Iterable[int], shape: Shape) -> bool:
    sizes = tuple(sizes)
    return len(sizes) == len(shape) and all(want in (None, size) for size, want in zip(sizes, shape, strict=True))


def _shape_error(where: str, array: Array, shape: Shape) -> DataError:
    sizes = array.shape[max(array.ndim - len(shape) + 1, 0) :]
    remedy = "Resize or reshape it."
    if len(sizes) > 1 and _sizes_fit((sizes[-1], *sizes[:-1]), shape[1:]):
        remedy = f"The model wants the channels first: use np.moveaxis(x, -1, {-len(sizes)})."
    elif len(sizes) > 1 and _sizes_fit((*sizes[1:], sizes[0]), shape[1:]):
        remedy = f"The model wants the channels last: use np.moveaxis(x, {-len(sizes)}, -1)."
    return DataError(
        f"{where} has the shape {show_shape(array.shape)}, and the model takes {show_shape(shape)}. {remedy}"
    )

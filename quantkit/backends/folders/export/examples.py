"""Finds in a dataset the tensors to call a module with, and the axes of those that vary."""

import inspect
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.data.casting import as_array
from quantkit.data.labels import is_label_key
from quantkit.data.options import Described
from quantkit.data.pairs import is_array, is_frame
from quantkit.errors import DataError
from quantkit.model.arithmetic import Array

MOST_ITEMS = 256  # that are looked at, unless the dataset is a list
MOST_HELD_BYTES = 2**28  # of those of a stream, which are kept for the calibration
Inputs = dict[str, Array]


@dataclass(frozen=True, kw_only=True, eq=False)
class Examples:
    largest: Inputs
    smallest: Inputs
    varying: Mapping[str, frozenset[int]]
    are_batches: bool  # False where the data does not say
    whole: str | None = None  # the parameter that may take all of them as one dict


@dataclass(eq=False)
class _Resumed:
    """A stream that can be read only once, with the items that were taken from it."""

    taken: list[object]
    rest: Iterator[object]
    batch_sampler: object  # what tells a DataLoader from other iterables

    def __iter__(self) -> Iterator[object]:
        while self.taken:
            yield self.taken.pop(0)
        yield from self.rest


def find_examples(forward: Any, data: Described | None) -> Examples:
    dataset: Any = data.dataset if data else None
    if data is None or isinstance(dataset, str | os.PathLike) or is_frame(dataset):
        raise _no_tensors()
    parameters = [each for each in inspect.signature(forward).parameters.values() if each.kind != each.VAR_KEYWORD]
    if _is_stacked(dataset, len(_required(parameters))):
        inputs, whole = _inputs(dataset, parameters)
        first = {name: array[:2] for name, array in inputs.items()}
        return Examples(largest=first, smallest=first, varying={}, are_batches=True, whole=whole)
    largest: Inputs = {}
    smallest: Inputs = {}
    varying, whole = dict[str, frozenset[int]](), None
    for item in _items(data):
        inputs, whole = _inputs(item, parameters)
        if largest and _ranks(inputs) != _ranks(largest):
            raise DataError("The samples differ in their inputs or numbers of axes. Give them all in one form.")
        for name, array in largest.items():
            differing = np.flatnonzero(np.not_equal(array.shape, inputs[name].shape)).tolist()
            varying[name] = varying.get(name, frozenset()).union(differing)
        largest, smallest = max(largest or inputs, inputs, key=_bulk), min(smallest or inputs, inputs, key=_bulk)
    if not largest:
        raise DataError("The data holds no samples. A generator can be read only once, so make a new one.")
    are_batches = getattr(dataset, "batch_sampler", None) is not None
    return Examples(largest=largest, smallest=smallest, varying=varying, are_batches=are_batches, whole=whole)


def _no_tensors() -> DataError:
    return DataError(
        "A torch.nn.Module does not state the shapes of its inputs, so the data must be tensors or arrays. For files, "
        "text or no data at all, pass torch.export.export(module, example_inputs) as the model."
    )


def _ranks(inputs: Inputs) -> dict[str, int]:
    return {name: array.ndim for name, array in inputs.items()}


def _bulk(inputs: Inputs) -> tuple[int, int]:
    """The exporter takes an axis of one for a constant, so the fewer of those the better."""
    sizes = [size for array in inputs.values() for size in array.shape]
    return sum(size > 1 for size in sizes), sum(math.prod(array.shape) for array in inputs.values())


def _required(parameters: Sequence[inspect.Parameter]) -> list[inspect.Parameter]:
    named = [each for each in parameters if each.default is each.empty and each.kind != each.VAR_POSITIONAL]
    return named or list(parameters[:1])


def _is_stacked(dataset: Any, inputs: int) -> bool:
    """One array for each input with the samples along its first axis, perhaps with their labels: (x, y)."""
    if isinstance(dataset, Mapping) or (is_array(dataset) and str(dataset.dtype) != "object"):
        return True
    if not isinstance(dataset, tuple | list) or not 1 < len(dataset) <= inputs + 2:
        return False
    first, second = dataset[:2]
    if isinstance(first, Mapping | tuple | list):
        return isinstance(dataset, tuple) and is_array(second)
    if not (is_array(first) and first.shape and hasattr(second, "__len__") and len(second) == len(first)):
        return False
    return inputs > 1 or isinstance(dataset, tuple) or len(getattr(second, "shape", ())) < len(first.shape)


def _items(data: Described) -> Iterable[object]:
    dataset: Any = data.dataset
    if isinstance(dataset, list | tuple):
        return dataset
    if callable(dataset) and not isinstance(dataset, Iterable):
        return itertools.islice(dataset(), MOST_ITEMS)
    if hasattr(dataset, "__getitem__") and not hasattr(dataset, "__iter__"):
        return (dataset[index] for index in range(0, len(dataset), max(-(-len(dataset) // MOST_ITEMS), 1)))
    if not isinstance(dataset, Iterable):
        raise _no_tensors()
    behind = getattr(dataset, "dataset", dataset)  # a DataLoader starts over only if its dataset does
    is_indexed = isinstance(behind, Sized) and hasattr(behind, "__getitem__")
    if is_indexed and not isinstance(dataset, Iterator):
        return itertools.islice(dataset, MOST_ITEMS)
    stream = data.dataset = _Resumed([], iter(dataset), getattr(dataset, "batch_sampler", None))
    held = 0
    for item in itertools.islice(stream.rest, MOST_ITEMS):
        stream.taken.append(item := _kept(item))
        if (held := held + _bytes(item)) > MOST_HELD_BYTES:
            break
    return stream.taken


def _kept(item: Any) -> Any:
    """A generator may fill the same buffer again for its next item."""
    if isinstance(item, Mapping):
        return {key: _kept(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        parts = [_kept(part) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    return as_array(item, "A sample").copy() if is_array(item) else item


def _bytes(item: Any) -> int:
    if isinstance(item, Mapping | tuple | list):
        return sum(map(_bytes, item.values() if isinstance(item, Mapping) else item))
    return int(getattr(item, "nbytes", 0))


def _inputs(item: Any, parameters: Sequence[inspect.Parameter]) -> tuple[Inputs, str | None]:
    """By name, without the labels."""
    required = [each.name for each in _required(parameters)] or ["input"]
    if isinstance(item, tuple | list) and item and _holds_inputs(item[0]):
        item = item[0]
    if not isinstance(item, Mapping):
        is_several = isinstance(item, tuple | list) and not all(map(np.isscalar, item))
        values = item if is_several else [item]
        if len(values) < len(required):
            raise DataError(f"A sample holds {len(values)} of the module's inputs {required}. Give a dict or tuple.")
        return {name: _numbers(value) for name, value in zip(required, values, strict=False)}, None
    names = [each.name for each in parameters]
    named = [name for name in names if name in item and (name in required or not is_label_key(name))]
    if named and set(required) <= set(named):
        return {name: _numbers(item[name]) for name in named}, None
    others = {str(key): _numbers(value) for key, value in item.items() if is_array(value) and not is_label_key(key)}
    if len(required) > 1 or not others:
        raise DataError(f"A sample has the keys {list(item)}, and the module takes {required}. Use those as the keys.")
    return others, required[0]


def _holds_inputs(first: object) -> bool:
    """Whether a sample is (inputs, labels), with the inputs in a container of their own."""
    return isinstance(first, Mapping) or (isinstance(first, tuple | list) and all(map(is_array, first)))


def _numbers(value: object) -> Array:
    array = as_array(value, "A sample")
    if array.dtype.kind not in "fiub":
        raise _no_tensors()
    return array

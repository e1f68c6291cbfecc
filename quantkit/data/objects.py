"""Reads the Python objects that hold samples. They are known by their methods, so no library is imported."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quantkit.data.files.paths import read_selection, select
from quantkit.data.files.sets import DataPath
from quantkit.data.item import Item, required
from quantkit.data.review import Notes
from quantkit.errors import DataError
from quantkit.model.signature import Port, Signature

TF_INFINITE = -1


def read_dataset(dataset: object, signatures: Sequence[Signature], notes: Notes) -> Iterator[tuple[Signature, Item]]:
    by_name = {signature.name: signature for signature in signatures}
    fed = [signature for signature in signatures if signature.inputs]
    parts = _parts_by_signature(dataset, signatures)
    if parts:
        for name, part in parts.items():
            yield from ((by_name[name], item) for item in _items(part, by_name[name].inputs, notes, f" for {name!r}"))
        return
    only = (fed or signatures)[0]
    for item in _items(dataset, only.inputs, notes, ""):
        match item.value:
            case (str(name), Mapping() as feeds) if name in by_name:  # as TFLite's converter takes them
                yield by_name[name], Item(value=feeds, origin=item.origin)
            case _ if len(fed) > 1:
                raise _signature_error(fed, ())
            case _:
                yield only, item


def paths_by_signature(dataset: object, signatures: Sequence[Signature]) -> dict[str, DataPath]:
    """Where the data lies, or nothing if any of it is in memory."""
    only = next((signature for signature in signatures if signature.inputs), signatures[0])
    parts = _parts_by_signature(dataset, signatures) or {only.name: dataset}
    paths = {}
    for name, part in parts.items():
        path = _as_path(part)
        if path is None:
            return {}
        paths[name] = path.absolute()
    return paths


def _parts_by_signature(dataset: object, signatures: Sequence[Signature]) -> Mapping[str, object]:
    fed = [signature for signature in signatures if signature.inputs]
    folder = _as_path(dataset)
    if folder and len(fed) > 1:
        dataset = _parts_of_folder(folder, fed)
    if not (isinstance(dataset, Mapping) and (len(fed) > 1 or _is_by_signature(dataset, signatures))):
        return {}
    if set(dataset) - {each.name for each in signatures} or any(each.name not in dataset for each in fed):
        raise _signature_error(fed, dataset)
    return dataset


def _is_by_signature(dataset: Mapping[Any, object], signatures: Sequence[Signature]) -> bool:
    inputs = {port.name for signature in signatures for port in signature.inputs}
    return any(signature.name in dataset and signature.name not in inputs for signature in signatures)


def _as_path(dataset: object) -> DataPath | None:
    if isinstance(dataset, str | os.PathLike):
        return DataPath(path=Path(dataset))
    return dataset if isinstance(dataset, DataPath) else None


def _parts_of_folder(folder: DataPath, signatures: Sequence[Signature]) -> dict[str, DataPath]:
    """A subfolder or a file for each signature, under the signature's name."""
    parts = {}
    for entry in sorted(folder.path.glob("*")):  # a calibration set comes after the folder that it describes
        for signature in signatures:
            if signature.name in (entry.name, entry.stem):
                parts[signature.name] = DataPath(path=entry, flags=folder.flags)
    return parts


def _signature_error(signatures: Sequence[Signature], given: Iterable[object]) -> DataError:
    names = [signature.name for signature in signatures]
    given = list(given)
    missing = [name for name in names if name not in given]
    cause = f"No data is given for {', '.join(map(repr, missing))}" if missing else f"The data has the keys {given}"
    return DataError(
        f"{cause}, and the model has the signatures {names}. "
        "Give a dict of datasets by signature name, or a folder with a subfolder for each."
    )


def _items(dataset: Any, ports: Sequence[Port], notes: Notes, suffix: str) -> Iterator[Item]:
    path = _as_path(dataset)
    if path:
        chosen = select(path, ports, notes.warn)
        notes.files |= chosen.files
        yield from read_selection(chosen, ports, notes.warn)
    elif _is_stacked(dataset, ports):
        yield Item(value=dataset, origin=f"the data{suffix}", stacked=True)
    else:
        batched = _yields_batches(dataset)
        for index, value in enumerate(_iterate(dataset)):
            yield Item(value=value, origin=f"{'batch' if batched else 'sample'} {index}{suffix}", stacked=batched)


def _is_stacked(dataset: Any, ports: Sequence[Port]) -> bool:
    """Whether it is an array for each input, with the samples along the first axis."""
    if isinstance(dataset, Mapping):
        if any(hasattr(part, "column_names") for part in dataset.values()):
            raise DataError(f"The data has the splits {list(dataset)}. Give one of them, such as dataset['train'].")
        return bool(dataset)
    if isinstance(dataset, tuple | list) and len(dataset) > 1 and all(map(_is_array, dataset[:8])):
        ranks = [len(part.shape) for part in dataset[:2]]
        labelled = len(dataset) == 2 and ranks[0] > ranks[1] and dataset[0].shape[:1] == dataset[1].shape[:1] != (1,)
        return labelled or len(required(ports)) > 1
    return _is_array(dataset)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape") and str(getattr(value, "dtype", "")) != "object"


def _yields_batches(dataset: Any) -> bool:
    """Whether it is a tf.data.Dataset or a PyTorch DataLoader, which put the batch first where they have one."""
    return hasattr(dataset, "element_spec") or getattr(dataset, "batch_sampler", None) is not None


def _iterate(dataset: Any) -> Iterator[object]:
    if hasattr(dataset, "get_next") and not hasattr(dataset, "element_spec"):  # ONNX Runtime's CalibrationDataReader
        while (sample := dataset.get_next()) is not None:
            yield sample
        return
    if callable(dataset) and not isinstance(dataset, Iterable):
        dataset = dataset()
    if not isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
        raise DataError(
            f"The data is a {type(dataset).__name__}, which holds no samples. "
            "Give an iterable of samples, a stacked array or a path."
        )
    if hasattr(dataset, "cardinality") and dataset.cardinality() == TF_INFINITE:
        raise DataError("The tf.data.Dataset repeats for ever. Give a part of it, such as dataset.take(200).")
    if isinstance(dataset, Iterable) or not hasattr(dataset, "__len__"):
        yield from dataset
    else:  # a map-style dataset need not raise IndexError at its end
        yield from (dataset[index] for index in range(len(dataset)))

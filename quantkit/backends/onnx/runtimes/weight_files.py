"""The files from which sessions map their weights. A run opens the same weights many times, so the large ones stay."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx_ir as ir

from quantkit.backends.onnx.storage import ALIGNMENT, Place, chunks
from quantkit.memory import LARGE_MODEL
from quantkit.scratch import Scratch, needing_room

_LEAST_KEPT_BYTES = 1 << 19  # smaller tensors are written again, into one file for each session
_ROOM = 1.25  # times the largest model so far: the float model and its result, which a report opens together anyway
_FILE = "weight file"  # in a tensor's `meta`


class WeightFiles:
    def __init__(self) -> None:
        self._scratch = Scratch()
        self._kept: dict[str, int] = {}  # the bytes of each file; the one that was used last comes last
        self._open: list[set[str]] = []  # those of each session
        self._largest = 0

    @property
    def folder(self) -> Path:
        return self._scratch.path

    @contextmanager
    def holding(self, tensors: Sequence[ir.TensorProtocol]) -> Iterator[tuple[str, list[Place]]]:
        """A name that is free in the folder, and the tensors' places in it."""
        size = sum(tensor.nbytes for tensor in tensors)
        self._largest = max(self._largest, size)
        room = _ROOM * self._largest if self._largest <= LARGE_MODEL else 0
        kept = {_name_of(each): each for each in tensors if room and each.nbytes >= _LEAST_KEPT_BYTES}
        self._open.append(names := set(kept))
        own = Scratch(self.folder)
        try:
            self._drop_oldest(room - size + sum(self._kept.get(name, 0) for name in kept))
            with needing_room(own.path):
                yield own.path.name, self._write(tensors, names, own.path / "weights")
        finally:
            self._open.remove(names)
            own.remove()

    def _write(self, tensors: Sequence[ir.TensorProtocol], kept: set[str], others: Path) -> list[Place]:
        places = []
        with others.open("wb") as file:
            for tensor in tensors:
                if tensor.meta.get(_FILE) in kept:
                    places.append((self._keep(tensor), 0))
                else:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    places.append((others.relative_to(self.folder).as_posix(), file.tell()))
                    file.writelines(chunks(tensor))
        return places

    def _keep(self, tensor: ir.TensorProtocol) -> str:
        name = _name_of(tensor)
        if self._kept.pop(name, None) is None:
            with (self.folder / name).open("wb") as file:
                file.writelines(chunks(tensor))
        self._kept[name] = tensor.nbytes
        return name

    def _drop_oldest(self, room: float) -> None:
        excess = sum(self._kept.values()) - room
        for name in list(self._kept):
            if excess > 0 and not any(name in names for names in self._open):
                excess -= self._kept.pop(name)
                with suppress(OSError):  # Windows keeps a mapped file; it then goes with the folder
                    (self.folder / name).unlink()


def _name_of(tensor: ir.TensorProtocol) -> str:
    """No tensor is ever changed, so a file that was written for this object holds its values."""
    return str(tensor.meta.setdefault(_FILE, uuid.uuid4().hex))

"""Keeps what a run holds between its steps out of memory, so that a large model's session has the room."""

import ctypes
import gc
import mmap
import sys
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# From so many bytes on, a float model is never open beside another, and is calibrated a few layers at a time.
LARGE_MODEL = 1 << 29
_SEGMENT_BYTES = 1 << 26
_LEAST_BYTES = 1 << 14
_mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Shelf:
    """Turns arrays into read-only views of temporary files. A file has no name, and goes with its last view."""

    def __init__(self, model_bytes: int) -> None:
        """Unless the float model is large, arrays stay as they are."""
        self._is_used = model_bytes > LARGE_MODEL and sys.platform != "win32"
        self._segment: mmap.mmap | None = None
        self._end = 0

    def kept(self, values: NDArray[Any]) -> NDArray[Any]:
        if not self._is_used or values.nbytes < _LEAST_BYTES or values.dtype.kind not in "biuf":
            return values
        if self._segment is None or self._end + values.nbytes > len(self._segment):
            self._segment, self._end = _new_segment(max(values.nbytes, _SEGMENT_BYTES)), 0
        view = np.frombuffer(self._segment, values.dtype, values.size, self._end).reshape(values.shape)
        view[...] = values
        view.flags.writeable = False
        self._segment.madvise(mmap.MADV_DONTNEED)
        self._end += values.nbytes + -values.nbytes % mmap.PAGESIZE
        return view

    def make_room(self) -> None:
        if self._is_used:
            make_room()

    def all_kept(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        return {name: self.kept(values) for name, values in arrays.items()}


def forget_shelved() -> None:
    """Hands back the pages that were read from shelves. They are read again when they are next needed."""
    for segment in list(_mapped):
        segment.madvise(mmap.MADV_DONTNEED)


def make_room() -> None:
    """Hands back all the pages that nothing needs now."""
    gc.collect()
    forget_shelved()
    trim_heap()


def trim_heap() -> None:
    """Hands back the freed pages that the C library keeps for later."""
    if sys.platform != "win32":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # only glibc has it, and only glibc needs it


def _new_segment(size: int) -> mmap.mmap:
    with tempfile.TemporaryFile(prefix="quantkit-") as file:
        for start in range(0, size, 1 << 20):  # a full disk must fail here, since in a mapping it would be a signal
            file.write(bytes(min(1 << 20, size - start)))
        file.flush()
        segment = mmap.mmap(file.fileno(), size)
    _mapped.add(segment)
    return segment

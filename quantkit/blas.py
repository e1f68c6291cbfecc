"""The BLAS and LAPACK routines that take most of a run. SciPy's Python wrappers would stop all other threads meanwhile.

Its Cython interface has the same routines as plain C functions. They read a matrix by columns, so to them an array is
its transpose, and its lower triangle their upper one.
"""

import ctypes
import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Matrix = NDArray[np.float32]


def add_gram(total: _Matrix, rows: NDArray[Any]) -> None:
    """Adds rows.T @ rows to the lower triangle of `total`."""
    count, width = rows.shape
    assert total.shape == (width, width)
    if rows.size:
        rows = np.ascontiguousarray(rows, np.float32)
        _call("blas", "ssyrk", b"U", b"N", width, count, 1.0, rows, width, 1.0, total, width)


def _call(library: str, name: str, *arguments: object) -> None:
    _routine(library, name)(*map(_by_reference, arguments))


def _by_reference(argument: object) -> object:
    if isinstance(argument, np.ndarray):
        assert argument.dtype == np.float32 and argument.flags.c_contiguous
        return ctypes.c_void_p(argument.ctypes.data)
    if isinstance(argument, int):  # on a little-endian CPU, that serves a library with 32-bit integers too
        return ctypes.byref(ctypes.c_int64(argument))
    if isinstance(argument, float):
        return ctypes.byref(ctypes.c_float(argument))
    return argument


@cache
def _routine(library: str, name: str) -> Callable[..., None]:
    capsule = importlib.import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.CFUNCTYPE(None)(address_in(capsule, name_of(capsule)))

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

_Array = NDArray[np.float32]
_LEAST_WIDTH = 32  # narrower matrices come in many groups, which NumPy loops over in C


def add_gram(totals: _Array, rows: NDArray[Any]) -> None:
    """For each group of `rows`, [groups, n, k], adds rows.T @ rows to the lower triangle of its total."""
    groups, count, width = rows.shape
    assert totals.shape == (groups, width, width)
    rows = np.ascontiguousarray(rows, np.float32)
    if width < _LEAST_WIDTH or not count:
        totals += rows.swapaxes(1, 2) @ rows
        return
    for total, own in zip(totals, rows, strict=True):
        _call("blas", "ssyrk", b"U", b"N", width, count, 1.0, own, width, 1.0, total, width)


def add_cross(totals: _Array, left: NDArray[Any], right: NDArray[Any]) -> None:
    """For each group, adds left.T @ right to its total. They are [groups, n, m] and [groups, n, k]."""
    groups, count, height = left.shape
    width = right.shape[-1]
    assert totals.shape == (groups, height, width) and right.shape == (groups, count, width)
    if min(height, width) < _LEAST_WIDTH or not count:
        totals += left.swapaxes(1, 2) @ right
        return
    left, right = (np.ascontiguousarray(side, np.float32) for side in (left, right))
    for total, a, b in zip(totals, right, left, strict=True):
        _call("blas", "sgemm", b"N", b"T", width, height, count, 1.0, a, width, b, height, 1.0, total, width)


def factor_upper(matrix: _Array) -> bool:
    """Overwrites the upper triangle with U, where U.T @ U is the matrix. False if it is not positive definite."""
    size, failure = len(matrix), ctypes.c_int64()
    assert matrix.shape == (size, size) and size
    _call("lapack", "spotrf", b"L", size, matrix, size, ctypes.byref(failure))
    return not failure.value


def solve_rows(matrix: _Array, rows: _Array) -> bool:
    """Overwrites `rows` with rows / matrix, and uses that up. False if it is not positive definite."""
    (count, size), failure = rows.shape, ctypes.c_int64()
    assert matrix.shape == (size, size) and size
    _call("lapack", "sposv", b"U", size, count, matrix, size, rows, size, ctypes.byref(failure))
    return not failure.value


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

"""The stored form of statistics: a safetensors file whose metadata holds one JSON header.

Version 1. The header lists the tensors and the moments. The arrays of entry `i` are named `histogram/i/FIELD`,
`reservoir/i/FIELD`, `moments/i/mean` and `moments/i/BLOCK`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import safetensors.numpy

from quantkit.calibration.histogram import Histogram, top_bin
from quantkit.calibration.moments import Moments
from quantkit.calibration.summary import Reservoir, TensorStats
from quantkit.errors import DataError
from quantkit.model.arithmetic import Array

VERSION = 1
_HEADER_KEY = "quantkit_stats"
_Count = Annotated[int, msgspec.Meta(ge=1)]
_DERIVED = ("precision", "top")  # fields of a histogram that are not stored as arrays
_FIGURES = ("samples", "low", "high", "low_sum", "high_sum", "values", "finite")


class Content(NamedTuple):
    digest: str
    samples: int
    tensors: Mapping[str, TensorStats]
    moments: Mapping[str, Moments]


class _TensorEntry(msgspec.Struct, kw_only=True):
    name: str
    samples: _Count
    low: float
    high: float
    low_sum: float
    high_sum: float
    values: int
    finite: bool
    histogram_precision: Annotated[int, msgspec.Meta(ge=0, le=16)] | None
    reservoir: bool


class _MomentsEntry(msgspec.Struct, kw_only=True):
    key: str
    count: _Count
    blocks: int


class _Versioned(msgspec.Struct, kw_only=True):
    version: int


class _Header(_Versioned, kw_only=True):
    digest: str
    samples: int
    tensors: list[_TensorEntry]
    moments: list[_MomentsEntry]


def write_stats(path: Path, content: Content) -> None:
    header = _Header(version=VERSION, digest=content.digest, samples=content.samples, tensors=[], moments=[])
    arrays: dict[str, Array] = {}
    for index, (name, tensor) in enumerate(sorted(content.tensors.items())):
        histogram, reservoir = tensor.histogram, tensor.reservoir
        figures = {figure: getattr(tensor, figure) for figure in _FIGURES}
        precision = histogram.precision if histogram else None
        header.tensors.append(
            _TensorEntry(name=name, histogram_precision=precision, reservoir=bool(reservoir), **figures)
        )
        for prefix, part in (("histogram", histogram), ("reservoir", reservoir)):
            fields = vars(part) if part else {}
            arrays |= {f"{prefix}/{index}/{key}": value for key, value in fields.items() if key not in _DERIVED}
    for index, (key, moments) in enumerate(sorted(content.moments.items())):
        header.moments.append(_MomentsEntry(key=key, count=moments.count, blocks=len(moments.hessian)))
        arrays[f"moments/{index}/mean"] = moments.mean
        arrays |= {f"moments/{index}/{block}": hessian for block, hessian in enumerate(moments.hessian)}
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors makes the file anew, readable by its owner alone
    try:
        safetensors.numpy.save_file(contiguous, path, {_HEADER_KEY: msgspec.json.encode(header).decode()})
    except safetensors.SafetensorError as error:  # a full disk, say
        raise OSError(str(error)) from error
    path.chmod(usual_mode)


def read_stats(path: Path) -> Content:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {})[_HEADER_KEY]
        version = msgspec.json.decode(text, type=_Versioned).version
        if version != VERSION:
            raise DataError(f"{path} holds statistics of version {version}, which needs a newer quantkit.")
        header = msgspec.json.decode(text, type=_Header)
        arrays = safetensors.numpy.load_file(path)
        return Content(
            header.digest,
            header.samples,
            {entry.name: _read_tensor(entry, index, arrays) for index, entry in enumerate(header.tensors)},
            {entry.key: _read_moments(entry, index, arrays) for index, entry in enumerate(header.moments)},
        )
    except OSError as error:
        raise DataError(f"Cannot read the statistics {path}: {error}. Check the path.") from error
    except (safetensors.SafetensorError, msgspec.DecodeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{path} is damaged or holds no quantkit statistics ({error}). Make it again with `quantkit calibrate`."
        ) from error


def _read_tensor(entry: _TensorEntry, index: int, arrays: Mapping[str, Array]) -> TensorStats:
    histogram = reservoir = None
    if entry.histogram_precision is not None:
        counts = arrays[f"histogram/{index}/counts"]
        channels, bins = counts.shape
        low, high = (_checked(arrays[f"histogram/{index}/{end}"], np.float32, (channels,)) for end in ("low", "high"))
        counts = _checked(counts, np.int64, (channels, bins | 1))
        halves = _checked(arrays[f"histogram/{index}/half_peaks"], np.float32, (2, channels))
        top = top_bin(low, high, entry.histogram_precision)
        histogram = Histogram(
            precision=entry.histogram_precision, low=low, high=high, half_peaks=halves, top=top, counts=counts
        )
    if entry.reservoir:
        rows = arrays[f"reservoir/{index}/rows"]
        n, _, channels = rows.shape
        low, high = (_checked(arrays[f"reservoir/{index}/{end}"], np.float32, (n, channels)) for end in ("low", "high"))
        seeds = _checked(arrays[f"reservoir/{index}/seeds"], np.uint64, (n,))
        reservoir = Reservoir(seeds=seeds, low=low, high=high, rows=_checked(rows, np.float32, rows.shape))
    if not entry.low <= entry.high:
        raise ValueError("a range ends before it starts")
    figures = {figure: getattr(entry, figure) for figure in _FIGURES}
    return TensorStats(histogram=histogram, reservoir=reservoir, **figures)


def _read_moments(entry: _MomentsEntry, index: int, arrays: Mapping[str, Array]) -> Moments:
    mean = arrays[f"moments/{index}/mean"]
    groups, k = mean.shape
    blocks = [arrays[f"moments/{index}/{block}"] for block in range(entry.blocks)]
    hessian = tuple(_checked(block, np.float32, (groups, *block.shape[-1:] * 2)) for block in blocks)
    if any((np.einsum("gii->gi", block) < 0).any() for block in hessian):
        raise ValueError("a variance is negative")
    if hessian and sum(block.shape[-1] for block in hessian) != k:
        raise ValueError("a covariance has the wrong size")
    return Moments(count=entry.count, mean=_checked(mean, np.float64, (groups, k)), hessian=hessian)


def _checked(array: Array, dtype: type, shape: tuple[int, ...]) -> Array:
    if array.dtype != dtype or array.shape != shape or not np.isfinite(array).all():
        raise ValueError("an array has the wrong type or shape, or is not finite")
    return array

"""Reads .npy and .npz files, without pickle and without believing the sizes that they claim."""

import math
import zipfile
from pathlib import Path

import numpy as np

from quantkit.data.item import MAX_SAMPLE_BYTES
from quantkit.errors import DataError
from quantkit.model.arithmetic import Array


def read_arrays(path: Path) -> Array | dict[str, Array] | tuple[Array, ...]:
    try:
        if path.suffix.lower() == ".npy":
            return np.asarray(np.lib.format.open_memmap(path, mode="r"))
        return _read_archive(path)
    except DataError:
        raise
    except Exception as error:  # NumPy, zipfile and zlib raise a dozen types on damaged files
        raise DataError(
            f"{path} is damaged, or is not a plain NumPy file ({error}). "
            "Save numeric arrays with np.save or np.savez, or remove the file."
        ) from error


def _read_archive(path: Path) -> dict[str, Array] | tuple[Array, ...]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_SAMPLE_BYTES:
            raise DataError(
                f"{path} claims more than {MAX_SAMPLE_BYTES // 2**30} GiB. Split it into smaller files, or use .npy."
            )
        arrays = {member.filename.removesuffix(".npy"): _read_member(archive, member) for member in archive.infolist()}
    unnamed = [f"arr_{index}" for index in range(len(arrays))]
    return tuple(arrays.values()) if list(arrays) == unnamed else arrays


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > member.file_size:
            raise ValueError(f"{member.filename} claims the shape {list(shape)}, more than it holds")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)

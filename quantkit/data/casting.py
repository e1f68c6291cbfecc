"""Turns one value of a sample into an array of its input's type, and refuses what would not survive that."""

from typing import Any

import numpy as np

from quantkit.data.item import MAX_SAMPLE_BYTES, TEXT_KINDS
from quantkit.errors import DataError
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Port


def as_array(value: Any, where: str) -> Array:
    """Takes NumPy, PyTorch and TensorFlow values and nested lists, without a copy where it can."""
    if isinstance(value, DataError):  # a part of a file that cannot be read matters only if the model takes it
        raise value
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    try:
        return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{where} is not an array of one shape and type: {error}") from error


def check_size(array: Array, port: Port, where: str) -> None:
    if array.size * max(port.dtype.itemsize, 1) > MAX_SAMPLE_BYTES:
        raise DataError(f"{where} is larger than {MAX_SAMPLE_BYTES // 2**30} GiB. Give smaller batches.")


def cast(array: Array, port: Port, where: str) -> Array:
    if port.dtype.kind in TEXT_KINDS:
        return _as_text(array, where)
    if array.dtype == object and array.ndim and array.size:  # as pandas gives for columns of mixed types
        shape = array.shape
        values = [np.nan if value is None else value for value in array.flat]
        array = as_array(values, where)
        array = array.reshape((*shape, *array.shape[1:]))
    if array.dtype.kind in TEXT_KINDS or not np.can_cast(array.dtype, np.result_type(port.dtype, np.longdouble)):
        found = _name_of_content(array)
        remedy = "Give `tokenizer=`." if found == "text" and port.dtype.kind == "i" else "Preprocess it first."
        raise DataError(f"{where} holds {found}, and the model takes {port.dtype} numbers. {remedy}")
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(port.dtype, copy=False)
    if port.dtype.kind in "iub":
        if not np.array_equal(result, array):
            raise DataError(
                f"{where} holds {array.dtype} values from {array.min():g} to {array.max():g}, which the input's type "
                f"{port.dtype} cannot hold exactly. Check the preprocessing and the order of the inputs."
            )
    elif result is not array and (np.isfinite(array) & ~np.isfinite(result)).any():
        raise DataError(f"{where} holds values too large for {port.dtype}. Check the preprocessing.")
    return result


def _name_of_content(array: Array) -> str:
    if array.dtype.kind in "SUT":
        return "text"
    return type(array.flat[0]).__name__ if array.size else str(array.dtype)


def _as_text(array: Array, where: str) -> Array:
    texts = array.astype(object)
    if not all(isinstance(text, str | bytes) for text in texts.flat):
        raise DataError(f"{where} holds {array.dtype}, and the model takes strings.")
    return texts

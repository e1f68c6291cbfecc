"""TFLite's generated schema, and the names of its codes."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated

schema: Any = schema_py_generated

IDENTIFIER = b"TFL3"
VERSION = 3


def _names(codes: type) -> dict[int, str]:
    return {code: name for name, code in vars(codes).items() if not name.startswith("_")}


OP_NAMES = _names(schema.BuiltinOperator)
TYPE_NAMES = _names(schema.TensorType)
ACTIVATION_NAMES = _names(schema.ActivationFunctionType)

# Data of any other type, such as strings and packed 4-bit numbers, stays raw bytes.
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name.lower())
    for name in (
        *("FLOAT16", "FLOAT32", "FLOAT64", "COMPLEX64", "COMPLEX128", "BOOL"),
        *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    )
}

"""Imports Arrow, which only tables need."""

from quantkit.errors import missing_extra

try:
    import pyarrow as pa
    from pyarrow import compute, csv, json, parquet
except ImportError as error:
    raise missing_extra("tables", "Reading a table") from error

__all__ = ["compute", "csv", "json", "pa", "parquet"]

"""Reads a .pt2 file without running what it may hold.

torch.export.load unpickles objects, loads compiled libraries, and evaluates sizes, guards and names as Python. So it
gets a new archive, with only raw tensors and a graph whose every string is checked.
"""

import ast
import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from quantkit.backends.folders.export.child import call_in, exporting, require_torch
from quantkit.errors import ModelError
from quantkit.scratch import scratch_folder
from quantkit.sources import note_read

_GRAPH = "models/model.json"
_LISTS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_RAW = re.compile(r"archive_format|archive_version|byteorder|\.data/version|data/(weights/weight|constants/tensor)_\d+")
_SAMPLES = "data/sample_inputs/model.pt"

_NAME = re.compile(r"[\w.+-]*", re.ASCII)
_TEXT = re.compile(r"[^'\"\\\x00-\x1f{}]*")  # an operator's argument. It is put between quotes.
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|higher_order|torchvision)\.(?!from_file|save\b)\w+(\.(?!_)\w+)?|torch\.sym_[a-z]+"
    r"|torch\._sym_sqrt|math\.(trunc|floor|ceil)"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_|[lr]shift)",
    re.ASCII,
)
_SIZE_FUNCTION = re.compile(
    r"Symbol|Integer|Rational|Float|Add|Mul|Pow|Max|Min|Abs|And|Or|Not|Equality|Unequality|(Strict)?(Less|Greater)Than"
    r"|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|(Python)?Mod|(Floor|Ceil|Trunc|Round)ToInt|(Trunc)?ToFloat|FloatPow"
    r"|PowByNatural|Piecewise|ExprCondPair|Identity|floor|ceiling|true|false"
)
_SIZE_SYNTAX = (ast.Expression, ast.Call, ast.keyword, ast.Load, ast.UnaryOp, ast.USub)
_NOTES = {"metadata": dict, "guards_code": list}  # the exporter needs neither


class _Unsafe(Exception):
    """Names what the file holds."""


def export(file: Path, output: Path, *, progress: bool) -> None:
    note_read([file])
    with scratch_folder() as folder:
        write_checked(file, folder / "model.pt2")
        require_torch("onnxscript")
        with exporting(progress=progress) as worker:
            worker.call(call_in, "module", "export_file", folder / "model.pt2", output)


def write_checked(file: Path, to: Path) -> None:
    try:
        with zipfile.ZipFile(file) as archive, zipfile.ZipFile(to, "w") as checked:
            if sum(entry.file_size for entry in archive.infolist()) > 4 * file.stat().st_size + 2**26:
                raise ValueError("it unpacks to far more than its size")
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            for name in (_GRAPH, *_LISTS):
                if name not in entries:
                    raise ValueError(f"it has no {name}")
                checked.writestr(f"model/{name}", json.dumps(_checked(json.loads(archive.read(entries[name])))))
            checked.writestr(f"model/{_SAMPLES}", b"")
            for name in filter(_RAW.fullmatch, entries):
                with archive.open(entries[name]) as raw, checked.open(f"model/{name}", "w", force_zip64=True) as copy:
                    shutil.copyfileobj(raw, copy)
    except _Unsafe as found:
        raise ModelError(
            f"{file} holds {found}, which loading could run as code. If you trust the file, load it in Python with "
            "torch.export.load and pass the program."
        ) from None
    except (zipfile.BadZipFile, ValueError, SyntaxError, RuntimeError, EOFError, PermissionError) as error:
        raise ModelError(
            f"{file} is truncated, compiled by AOTInductor, or no program of PyTorch 2.9 or later ({error}). "
            "Save it again with torch.export.save."
        ) from error


def _checked(value: Any, key: str = "") -> Any:
    """A copy of a JSON value that stands under `key`."""
    if key in _NOTES:
        return _NOTES[key]()
    if (key == "use_pickle" and value) or (key in ("as_custom_obj", "custom_obj") and value):
        raise _Unsafe("a pickled object")
    if key in ("device", "as_device") and value:
        return {"type": "cpu", "index": None}
    if isinstance(value, dict):
        if key != "range_constraints":  # its keys are formulas, which are only looked up
            for name in value:
                _check_string(name, "")
        return {name: _checked(part, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_checked(part, key) for part in value]
    if isinstance(value, str):
        _check_string(value, key)
    return value


def _check_string(text: str, key: str) -> None:
    if key in ("in_spec", "out_spec") or (key == "context" and text.startswith(("[", "{"))):  # JSON within JSON
        _checked(json.loads(text))
    elif key == "expr_str":
        if not all(map(_is_arithmetic, ast.walk(ast.parse(text, mode="eval")))):
            raise _Unsafe(f"the size {text[:80]!r}")
    elif key in ("target", "as_operator"):
        if not _OPERATOR.fullmatch(text):
            raise _Unsafe(f"the operator {text[:80]!r}")
    elif key in ("as_string", "as_strings"):
        if not _TEXT.fullmatch(text):
            raise _Unsafe(f"the text {text[:80]!r}")
    # The last two have the loader import a module.
    elif not _NAME.fullmatch(text) or re.search(r"(^|\.)__\w+__($|\.)|default_factory_module", text):
        raise _Unsafe(f"the name {text[:80]!r}")


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return _SIZE_FUNCTION.fullmatch(node.id) is not None
    if isinstance(node, ast.Constant):  # SymPy evaluates strings too
        is_plain = isinstance(node.value, str) and re.fullmatch(r"[a-z]{1,3}\d+|-?[\d.]+(e[+-]?\d+)?", node.value)
        return bool(is_plain) or isinstance(node.value, int | float)
    return isinstance(node, _SIZE_SYNTAX)

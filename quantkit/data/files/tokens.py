"""Turns a text into the inputs of a language model, which are known by their usual names."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.casting import TEXT_KINDS
from quantkit.data.files.sets import CalibrationSet
from quantkit.data.files.texts import Text
from quantkit.data.item import Warn, required, show_ports
from quantkit.errors import DataError, missing_extra
from quantkit.model.arithmetic import Array
from quantkit.model.signature import Port

ROLES = {  # the first that is found in an input's name
    "cache": r"^past|use_cache",
    "unknown": r"decoder|encoder|label|global",
    "mask": r"mask",
    "types": r"type|segment",
    "positions": r"position",
    "ids": r"ids|token",
}
DEFAULT_LENGTH = 256
MAX_CHARACTERS_PER_TOKEN = 100
MAX_TOKENIZER_BYTES = 2**28
PAD_TOKENS = ("[PAD]", "<pad>", "<|endoftext|>")


def takes_text(ports: Sequence[Port]) -> bool:
    needed = required(ports)
    return _takes_strings(needed) or "ids" in _roles(needed).values()


def text_encoder(
    path: Path, ports: Sequence[Port], settings: CalibrationSet, warn: Warn
) -> Callable[[Text], dict[str, Array]]:
    needed = required(ports)
    if _takes_strings(needed):
        shape = (1,) * len(needed[0].shape or ())
        return lambda text: {needed[0].name: np.full(shape, " ".join(text), object)}
    roles = _roles(needed)
    if list(roles.values()).count("ids") != 1 or "unknown" in roles.values():
        raise DataError(
            f"{path} is read as text, which gives token ids, their mask, types and positions, and the model takes "
            f"{show_ports(needed[:8])}. Give .npz files, keyed by input name."
        )
    ids = next(port for port in needed if roles[port.name] == "ids")
    stated = ids.shape[-1] if ids.shape else None
    if stated and settings.length not in (None, stated):
        raise DataError(f"length is {settings.length}, and the model takes {show_ports([ids])}. Drop length.")
    length = stated or settings.length or DEFAULT_LENGTH
    tokenizer = _load_tokenizer(path, settings.tokenizer, length)
    pad_id = next((found for found in map(tokenizer.token_to_id, PAD_TOKENS) if found is not None), 0)

    def encode(text: Text) -> dict[str, Array]:
        cut = tuple(part[: length * MAX_CHARACTERS_PER_TOKEN] for part in text)
        try:
            (tokens,) = tokenizer.encode_batch([cut if len(cut) > 1 else cut[0]])
        except Exception as error:  # the library raises no narrower type
            raise DataError(f"The tokenizer {settings.tokenizer} failed on {text[0][:40]!r}: {error}.") from error
        if len(tokens) == length and not (stated or settings.length):
            warn(f"Longer texts were cut to {length} tokens. length in a calibration set takes another number.")
        padding = [0] * ((stated or 0) - len(tokens))
        rows = {
            "ids": tokens.ids + [pad_id] * len(padding),
            "mask": tokens.attention_mask + padding,
            "types": tokens.type_ids + padding,
            "positions": range(len(tokens) + len(padding)),
        }
        feeds = {}
        for port in needed:
            role = roles[port.name]
            feeds[port.name] = _empty_cache(port) if role == "cache" else _batch_of_one(rows[role], port)
        return feeds

    return encode


def tokenizer_file(name: str) -> Path:
    file = Path(name)
    return file / "tokenizer.json" if file.is_dir() else file


def _takes_strings(ports: Sequence[Port]) -> bool:
    return len(ports) == 1 and ports[0].dtype.kind in TEXT_KINDS


def _roles(ports: Sequence[Port]) -> dict[str, str]:
    if len(ports) == 1 and ports[0].dtype in (np.int32, np.int64) and len(ports[0].shape or ()) <= 2:
        return {ports[0].name: "ids"}
    return {port.name: _role(port.name) for port in ports}


def _role(name: str) -> str:
    for role, mark in ROLES.items():
        if re.search(mark, name, re.IGNORECASE):
            return role
    return "unknown"


def _load_tokenizer(path: Path, name: str | None, length: int) -> Any:
    if name is None:
        raise DataError(
            f"{path} is text, and the model takes token ids. "
            "Give the model's tokenizer.json with --tokenizer, or as tokenizer in a calibration set."
        )
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise missing_extra("text", "Reading text") from error
    file = tokenizer_file(name)
    if not file.is_file() or file.stat().st_size > MAX_TOKENIZER_BYTES:
        raise DataError(f"The tokenizer {file} does not exist, or is too large. Give the path of a tokenizer.json.")
    # Releases 0 and 1 of the library share the file format, but not the calls that set padding and truncation.
    truncation = {"max_length": length, "direction": "Right", "strategy": "LongestFirst", "stride": 0}
    try:
        description = json.loads(file.read_bytes()) | {"padding": None, "truncation": truncation}
        tokenizer = Tokenizer.from_str(json.dumps(description))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the library raises no narrower type
        raise DataError(f"{file} is damaged, or is not a tokenizer.json ({error}). Give the model's own.") from error


def _batch_of_one(row: Sequence[int], port: Port) -> Array:
    return np.array(row if port.shape is not None and len(port.shape) == 1 else [row], np.int64)


def _empty_cache(port: Port) -> Array:
    """A decoder's keys or values before the first token, or the flag that says so."""
    sizes = [size or 0 for size in port.shape or ()]
    if sizes and sizes[0] == 0:
        sizes[0] = 1  # the batch
    return np.zeros(sizes, port.dtype)

"""Reads a size in bytes as people write it."""

import re
from decimal import Decimal

from quantkit.errors import RecipeError

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})\s*(?:([kmg])(i?))?(?:b|bytes?)?")
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3}


def size_in_bytes(size: int | str, where: str) -> int:
    """MB is a million bytes, as in the report, and MiB is 2**20."""
    text = str(size).strip().casefold().replace("_", "")
    found = _SIZE.fullmatch(text)
    count = int(Decimal(found[1]) * (1024 if found[3] else 1000) ** _POWERS[found[2]]) if found else 0
    if count < 1:
        comma = " A comma may part thousands or decimals, so write it without one." if "," in text else ""
        raise RecipeError(f'{where}: max_size is {size!r}. Give a size such as "100MB" or "1.5 GiB".{comma}')
    return count

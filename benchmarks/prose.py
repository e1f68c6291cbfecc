"""Text to calibrate and judge on."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import numpy.typing as npt


def token_windows(repository: str, text_file: Path | None, length: int, count: int) -> npt.NDArray[np.int64]:
    """[count, 1, length] token ids from all over the text. Without a file, it is Python's language reference."""
    from transformers import AutoTokenizer

    text = text_file.read_text(encoding="utf-8") if text_file else " ".join(" ".join(topics.values()).split())
    tokenizer = AutoTokenizer.from_pretrained(repository)
    ids = np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int64)
    windows = ids[: len(ids) - len(ids) % length].reshape(-1, 1, length)
    # A window that stands twice in the text could be both calibrated and judged on.
    distinct = np.unique(windows, axis=0)
    if len(distinct) < count:
        raise SystemExit(f"The text has {len(distinct) * length} tokens, and {count * length} are needed.")
    return np.random.default_rng(0).permutation(distinct)[:count]

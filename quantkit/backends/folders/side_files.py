"""The files that loaders read beside the graphs. Others are not copied, since they may be the user's data or notes."""

import json
import re
from pathlib import Path

from quantkit.backends.folders.layout import Layout, check_inside
from quantkit.errors import ModelError
from quantkit.sources import note_read

MOST_BYTES = 2**30
_NEEDED = re.compile(
    r"""[\w.-]*config[\w.-]*\.json | [\w.-]*(tokenizer|vocab|tokens|spiece|sentencepiece)[\w.-]*\.(json|txt|model)
    | (merges|labels)\.txt | (modules|normalizer|chat_template)\.json | [\w.-]+\.(jinja|spm|tiktoken|bpe|codes)
    | (configuration|tokenization|processing|image_processing|feature_extraction)_\w+\.py
    | (licen[sc]e|notice|readme|use_policy)(\.(txt|md))?
    | \d+_\w+/[\w-]+\.(json|safetensors|bin|txt)  # the modules of sentence-transformers, such as 1_Pooling
    | (additional_chat_templates/[\w-]+\.jinja | voices/[\w-]+\.bin | onnx/\w*config\.json)""",
    re.VERBOSE | re.IGNORECASE,
)
_LFS_POINTER = b"version https://git-lfs"


def read_side_files(layout: Layout) -> dict[Path, bytes]:
    """By their paths within the folder."""
    root = layout.root
    found = (file.relative_to(root) for pattern in ("*", "*/*") for file in root.glob(pattern) if not file.is_dir())
    names = sorted(name for name in found if _NEEDED.fullmatch(name.as_posix()))
    for name in names:
        check_inside(root, name)
    note_read(root / name for name in names)
    try:
        if sum((root / name).stat().st_size for name in names) > MOST_BYTES:
            raise ModelError(f"The side files in {root} take over {MOST_BYTES // 2**30} GiB. Give its .onnx file.")
        files = {name: (root / name).read_bytes() for name in names}
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error
    for name, content in files.items():
        refuse_lfs_pointer(root / name, content)
        try:
            if name.suffix == ".json":  # the result's loader would be the first to find it cut
                json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{root / name} is cut or damaged ({error}). Export or download it again.") from error
    return files


def refuse_lfs_pointer(file: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise ModelError(f"{file} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")

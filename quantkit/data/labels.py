"""Says which part of the data is a label or an id, and so no input."""

import re
from collections.abc import Sequence
from pathlib import Path

from quantkit.data.item import fold

TARGET_NAMES = frozenset({"y", "label", "labels", "target", "targets", "class", "sample_weight"})
ID_NAMES = frozenset({"id", "idx", "index", "unnamed_0"})
MAX_EXTRAS = 2  # Keras's (inputs, labels, weights)
_LABELS = re.compile(r"((train|val|valid|test)_)?(y|labels|targets|classes)(_(train|val|valid|test))?")
_ANNOTATION_WORD = re.compile(r"y|gt|(mask|label|target|depth|annotation|seg|segmentation|trimap)s?")
_INPUT_WORD = re.compile(r"x|rgb|(image|img|input)s?")


def is_label_key(key: object) -> bool:
    name = fold(str(key))
    return name in TARGET_NAMES | ID_NAMES or _LABELS.fullmatch(name) is not None


def is_id_column(name: str) -> bool:
    return fold(name) in ID_NAMES or not name  # pandas and R save their index under no name


def label_columns(names: Sequence[str]) -> list[int]:
    folded = [fold(name) for name in names]
    targets = TARGET_NAMES - {"y"} if "x" in folded else TARGET_NAMES  # beside x, y is a coordinate
    return [place for place, name in enumerate(names) if folded[place] in targets or is_id_column(name)]


def is_label_file(file: Path) -> bool:
    """Such as labels.csv or y_train.npy."""
    return _LABELS.fullmatch(fold(file.stem)) is not None


def annotated_pair(files: Sequence[Path]) -> tuple[Path, Path] | None:
    """A sample and what may be its target, as images/7.png and masks/7.png, or 7.png and 7_depth.png."""
    plain: dict[str, Path] = {}
    marked: dict[str, Path] = {}
    for file in files:
        words = fold(str(file.with_suffix(""))).split("_")
        own = (word for word in fold(file.stem).split("_") if not _INPUT_WORD.fullmatch(word))
        key = "_".join(word for word in own if not _ANNOTATION_WORD.fullmatch(word))
        (marked if any(map(_ANNOTATION_WORD.fullmatch, words)) else plain).setdefault(key, file)
    return next(((plain[key], marked[key]) for key in marked if key in plain), None)

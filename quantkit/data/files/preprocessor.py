"""Reads what a model's folder says of its images or sound, and fills the model's inputs from a library's result."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantkit.data.files.model_folder import ModelFolder, read_json
from quantkit.data.item import Feeds, required, show_ports
from quantkit.data.masks import is_mask
from quantkit.errors import DataError
from quantkit.model.signature import Port


class Preprocessor(NamedTuple):
    file: Path
    config: dict[str, Any]  # without the keys that are null
    kind: str  # the name of its class or its model, in small letters and without what all of them end in


def find_preprocessor(folder: ModelFolder, part: str) -> Preprocessor | None:
    """`part` is image_processor or feature_extractor, the key under which transformers 5 saves a processor's."""
    file, config = folder.find("processor_config.json"), folder.config("processor_config.json").get(part)
    if not isinstance(config, dict):
        file = folder.find("preprocessor_config.json")
        config = read_json(file) if file else {}
    if not (file and config):
        return None
    named = config.get("image_processor_type") or config.get("feature_extractor_type")
    kind = str(named or folder.config("config.json").get("model_type", "")).casefold()
    kind = kind.partition("imageprocessor")[0].partition("featureextractor")[0]
    return Preprocessor(file, {key: value for key, value in config.items() if value is not None}, kind)


def as_feeds(made: Mapping[str, Any], ports: Sequence[Port], file: Path) -> Feeds:
    """The arrays go by their names. A lone input that is no mask takes the first such array, whatever it is called."""
    needed = required(ports)
    signals = [port.name for port in needed if not is_mask(port.name)]
    first = next(value for name, value in made.items() if not is_mask(name))
    arrays = {signals[0]: first, **made} if len(signals) == 1 else made
    if any(port.name not in arrays for port in needed):
        raise DataError(
            f"{file} makes {', '.join(map(repr, made))}, and the model takes {show_ports(needed[:8])}. "
            "Give .npz files, keyed by input name."
        )
    return {port.name: np.asarray(arrays[port.name]) for port in needed}

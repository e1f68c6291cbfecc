"""A model of transformers or sentence-transformers in memory is saved, and then exported as any checkpoint is."""

from pathlib import Path
from typing import Any

import huggingface_hub

from quantkit.backends.folders.export import checkpoint
from quantkit.backends.folders.export.copying import float_copy
from quantkit.backends.folders.export.loader import Loader
from quantkit.process import warnings_ignored
from quantkit.scratch import scratch_folder


def export(model: Any, output: Path, *, loader: Loader, progress: bool) -> None:
    with scratch_folder() as folder:
        with warnings_ignored():
            # Saving writes into the model's settings. The card of sentence-transformers would quote training samples.
            float_copy(model).save_pretrained(str(folder), create_model_card=False)
        origin = _origin(str(getattr(model, "name_or_path", "")))
        if origin:
            checkpoint.copy_side_files(origin, folder)
            if model.base_model is not model:  # an embedding model that was given a head
                (folder / "modules.json").unlink(missing_ok=True)
        checkpoint.export(folder, f"The {type(model).__name__}", output, loader=loader, progress=progress)


def _origin(name: str) -> Path | None:
    """The folder that the model was loaded from, where its tokenizer lies."""
    if not name or Path(name).is_dir():
        return Path(name) if name else None
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except ValueError:  # a folder that is gone
        return None
    return Path(config).parent if isinstance(config, str) else None

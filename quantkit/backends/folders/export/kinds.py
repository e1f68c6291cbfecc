"""Tells the models that must be exported first. It imports no library and asks no server."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from quantkit.backends.folders.layout import GENAI_CONFIG, is_variant

# By preference. A .bin file is a pickle, of which only tensors are read.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_CONFIG = "adapter_config.json"
PROGRAM_SUFFIX = ".pt2"
WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_OTHER_SUFFIXES = (*WEIGHTS_SUFFIXES, ".gguf", ".savedmodel", ".ort")
_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*", re.ASCII)


def is_hub_id(name: str, model_suffixes: Collection[str]) -> bool:
    """Whatever looks like a path is one, so that a mistyped path is not sent to a server."""
    found = _HUB_ID.fullmatch(name)
    is_a_file_name = Path(name).suffix.lower() in (*model_suffixes, *_OTHER_SUFFIXES)
    return found is not None and not is_a_file_name and not os.path.lexists(found["owner"])


def is_model_folder(folder: Path) -> bool:
    """Whether it has ONNX graphs, or any part of a checkpoint. A SavedModel may have either beside it."""
    parts = ("*.onnx", "onnx/*.onnx", "*.safetensors", "config.json", GENAI_CONFIG, ADAPTER_CONFIG, *WEIGHTS)
    return any(any(folder.glob(part)) for part in parts) and not any(folder.glob("saved_model.pb*"))


def is_checkpoint(model: object) -> bool:
    """A folder that has float graphs too is quantized from those."""
    if not (isinstance(model, Path) and model.is_dir() and is_model_folder(model)) or (model / GENAI_CONFIG).exists():
        return False
    graphs = [*model.glob("*.onnx"), *model.glob("onnx/*.onnx")]
    has_weights = any(os.path.lexists(model / name) for name in WEIGHTS)
    return not graphs or (has_weights and all(is_variant(graph.stem) for graph in graphs))


def is_program(model: object) -> bool:
    return isinstance(model, Path) and model.suffix.lower() == PROGRAM_SUFFIX and not model.is_dir()


def is_from_torch(model: object) -> bool:
    """A module, or what torch.export made of one. Keras's layers can be modules too."""
    bases = [(base.__module__.partition(".")[0], base.__name__) for base in type(model).__mro__]
    is_torchs = not {("torch", "Module"), ("torch", "ExportedProgram")}.isdisjoint(bases)
    return is_torchs and all(package != "keras" for package, _ in bases)


def is_pretrained(model: object) -> bool:
    """A whole model of transformers or sentence-transformers. A user's subclass is a module like any other."""
    is_stock = type(model).__module__.startswith(("transformers.models.", "sentence_transformers."))
    return is_stock and is_from_torch(model) and hasattr(model, "save_pretrained")

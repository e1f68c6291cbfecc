"""Checks a Keras file before Keras sees it, since loading one can run what it names."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from quantkit.backends.tensorflow.library import failing_as, require
from quantkit.backends.tensorflow.load.keras_calls import outside_call
from quantkit.errors import ModelError

MAX_CONFIG_BYTES = 64 << 20
_KERAS_PACKAGES = ("keras", "tf_keras")
_CODE_CARRIERS = frozenset({"Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"})


def check_keras_file(path: Path) -> str:
    """Refuses a file that carries code or points at other files. Returns the package that wrote it."""
    with failing_as(f"Cannot read {path} as a Keras file", "Save it again with model.save()."):
        config, version = _read_archive(path) if zipfile.is_zipfile(path) else _read_hdf5(path)
        config.pop("compile_config", None)  # losses and metrics are never loaded
        for entry in _dictionaries(config):
            code = _code_in(entry)
            if code:
                raise ModelError(
                    f"{path} carries code ({code}), which loading it would run. If you trust the file, "
                    "load it yourself and pass the live model to quantkit.quantize()."
                )
    return "tf_keras" if version.startswith(("1.", "2.")) else "keras"


def _read_archive(path: Path) -> tuple[dict[str, Any], str]:
    with zipfile.ZipFile(path) as archive:
        if archive.getinfo("config.json").file_size + archive.getinfo("metadata.json").file_size > MAX_CONFIG_BYTES:
            raise ModelError(f"The configuration in {path} exceeds {MAX_CONFIG_BYTES >> 20} MB. Pass the live model.")
        if "model.weights.h5" not in archive.namelist():
            raise ModelError(f"{path} holds no model.weights.h5. Save it again with model.save().")
        with archive.open("model.weights.h5") as weights:
            _hdf5_attributes(weights, path)
        return json.loads(archive.read("config.json")), json.loads(archive.read("metadata.json"))["keras_version"]


def _read_hdf5(path: Path) -> tuple[dict[str, Any], str]:
    attributes = _hdf5_attributes(path, path)
    if "model_config" not in attributes:
        raise ModelError(f"{path} holds weights but no model. Load them into the model, and pass that or save it.")
    version = attributes.get("keras_version", "2.")
    return json.loads(attributes["model_config"]), version.decode() if isinstance(version, bytes) else version


def _hdf5_attributes(content: Path | IO[bytes], path: Path) -> dict[str, Any]:
    h5py = require("h5py")
    with h5py.File(content, "r") as file:

        def points_outside(name: str, link: object) -> str | None:
            if not isinstance(link, h5py.HardLink):
                return name
            item = file[name]
            return name if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual) else None

        name = file.visititems_links(points_outside)
        if name:
            raise ModelError(f"{path} keeps {name!r} in another place. Save it again with model.save().")
        return dict(file.attrs)


def _dictionaries(config: object) -> Iterator[dict[str, Any]]:
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)


def _code_in(entry: dict[str, Any]) -> str | None:
    name, module, config = entry.get("class_name"), entry.get("module"), entry.get("config")
    if not isinstance(name, str):
        return None
    if name.rpartition(">")[2] in _CODE_CARRIERS:
        return f"a {name.strip('_')} layer"
    call = outside_call(name.rpartition(">")[2], config) if isinstance(config, dict) else None
    if call:
        return f"a call of {call}"
    if (module, name) == ("builtins", "function"):  # looked up by name among Keras's own
        return None
    if module is not None and str(module).partition(".")[0] not in _KERAS_PACKAGES:
        return f"{name} of the module {module}"
    return None

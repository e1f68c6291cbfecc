"""Finds the graphs in a folder, and tells the float ones from their variants."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from quantkit.data.files.model_folder import ModelFolder
from quantkit.errors import ModelError

GENAI_CONFIG = "genai_config.json"
MOST_GRAPHS = 16
# What Optimum, transformers.js and sherpa-onnx append to the name of a graph that they have changed.
_QUANTIZED = r"quantized|u?int[48]|qu?int8\w*|q[1248](?:f16)?|bnb4"
_VARIANT = re.compile(rf"(?P<graph>.+?)(?:[._](?:(?P<rounded>{_QUANTIZED})|fp16|O[1-4]|optimized|opt))+")
# A folder that has the first must have one of the others.
_COMPANIONS: Mapping[str, tuple[str, ...]] = {
    "decoder_with_past_model": ("decoder_model", "decoder_model_merged"),
    "encoder_model": ("decoder_model", "decoder_model_merged"),
}


@dataclass(frozen=True, kw_only=True)
class Layout:
    root: Path
    graphs: Mapping[str, Path]  # relative to the root, by a name that a graph shares with its variants
    is_for_genai: bool = False


def find_layout(root: Path, *, quantized: bool = False) -> Layout:
    """Of each graph it takes the float file, or the `quantized` one where the folder has both."""
    if (root / GENAI_CONFIG).is_file():
        layout = Layout(root=root, graphs=_named_by_genai(root), is_for_genai=True)
    else:
        layout = Layout(root=root, graphs=_found(root, quantized))
    if len(layout.graphs) > MOST_GRAPHS:
        raise ModelError(f"{root} holds over {MOST_GRAPHS} graphs. Give one model's folder, or one .onnx file.")
    for path in layout.graphs.values():
        check_inside(layout.root, path)
    _check_whole(layout)
    return layout


def is_variant(stem: str) -> bool:
    return _VARIANT.fullmatch(stem) is not None


def stays_inside(name: str) -> bool:
    return not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts


def check_inside(root: Path, name: Path) -> None:
    """A download cache links each file of a snapshot into its folder of blobs. No other link may lead out."""
    real, place = root.resolve(), (root / name).resolve()
    snapshots = [folder for folder in real.parents[:2] if folder.name == "snapshots"]
    if not any(place.is_relative_to(home) for home in (real, *(each.with_name("blobs") for each in snapshots))):
        raise ModelError(f"{root / name} is a link that leads out of the model's folder. Put the file itself there.")
    if not place.is_file():
        raise ModelError(f"{root / name} is missing. Export or download the folder again.")


def _named_by_genai(root: Path) -> dict[str, Path]:
    model = ModelFolder(root).config(GENAI_CONFIG).get("model")
    parts = model.values() if isinstance(model, dict) else ()
    names = [str(part["filename"]) for part in parts if isinstance(part, dict) and part.get("filename")]
    if not names:
        raise ModelError(f"{root / GENAI_CONFIG} names no graph under model.decoder.filename. Build the folder again.")
    for name in names:
        if "\0" in name or not stays_inside(name):
            raise ModelError(f"{root / GENAI_CONFIG} names {name!r}, which lies outside the model's folder.")
    return {Path(name).stem: Path(name) for name in names}


def _found(root: Path, quantized: bool) -> dict[str, Path]:
    files = _graphs_in(root) or _graphs_in(root / "onnx")
    if not files:
        raise ModelError(f"{root} holds no .onnx file. Export or download the folder again.")
    ranked: dict[str, list[tuple[bool, int, Path]]] = {}
    for file in files:
        variant = _VARIANT.fullmatch(file.stem)
        is_rounded = bool(variant and variant["rounded"])
        name = variant["graph"] if variant else file.stem
        ranked.setdefault(name, []).append((is_rounded != quantized, len(file.stem), file.relative_to(root)))
    for choices in ranked.values() if quantized else ():
        rounded = [file.name for is_float, _, file in choices if not is_float]
        if len(rounded) > 1:
            raise ModelError(f"{root} holds both {rounded[0]} and {rounded[1]}. Keep the one that is to be judged.")
    return {name: min(ranked[name])[2] for name in sorted(ranked, key=_running_order)}


def _graphs_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() == ".onnx")


def _running_order(name: str) -> tuple[bool, str]:
    return "encoder" not in name, name


def _check_whole(layout: Layout) -> None:
    needs = dict(_COMPANIONS)
    if ModelFolder(layout.root).config("config.json").get("is_encoder_decoder") is True:
        needs |= dict.fromkeys(("decoder_model", "decoder_model_merged"), ("encoder_model",))
    else:
        del needs["encoder_model"]
    for name, companions in needs.items():
        if name in layout.graphs and layout.graphs.keys().isdisjoint(companions):
            raise ModelError(
                f"{layout.root} has {layout.graphs[name].name}, but no {' or '.join(f'{n}.onnx' for n in companions)}. "
                "Export or download the folder again, or give that one file."
            )

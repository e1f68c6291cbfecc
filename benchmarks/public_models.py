"""Public pretrained models, fetched by name, with their samples and the peers that suit them."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from benchmarks.prose import token_windows
from benchmarks.workspace import Sample

_MINILM = "Xenova/all-MiniLM-L6-v2"
_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_IMAGENET_MEAN, _IMAGENET_DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class Data:
    photos: Path | None
    text: Path | None
    count: int


@dataclass(frozen=True, kw_only=True)
class PublicModel:
    suffix: str
    write: Callable[[Path, Sample], object]
    samples: Callable[[Data], list[Sample]]
    peers: Sequence[str]
    needs_photos: bool = False


def _photos(axes: tuple[int, int, int], data: Data) -> list[Sample]:
    assert data.photos
    files = sorted(file for file in data.photos.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp"))
    if len(files) < data.count:
        raise SystemExit(f"{data.photos} holds {len(files)} photos, and {data.count} are needed. Lower --samples.")
    samples: list[Sample] = []
    for index in np.random.default_rng(0).permutation(len(files))[: data.count]:
        with Image.open(files[index]) as image:
            pixels = np.asarray(ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (224, 224)), np.float32)
        normalized = (pixels / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
        samples.append({"pixel_values": normalized.transpose(axes)[None].copy()})
    return samples


def _passages(repository: str, token_types: bool, data: Data) -> list[Sample]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    windows = token_windows(repository, data.text, _TOKENS, data.count)
    windows[..., 0], windows[..., -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    rest: Sample = {"attention_mask": np.ones_like(windows[0])}
    if token_types:
        rest["token_type_ids"] = np.zeros_like(windows[0])
    return [{"input_ids": ids, **rest} for ids in windows]


def _export(loader: str, repository: str, path: Path, sample: Sample) -> None:
    import torch
    import transformers

    model = getattr(transformers, loader).from_pretrained(repository).eval()
    inputs = {name: torch.from_numpy(values) for name, values in sample.items()}
    torch.onnx.export(model, (), path, kwargs=inputs, input_names=[*inputs], external_data=False, verbose=False)


def _keras_resnet18(path: Path, _sample: Sample) -> None:
    import keras
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def layer(x: Any, new: Any, *arrays: Any) -> Any:
        y = new(x)
        new.set_weights(arrays)
        return y

    def conv_and_norm(x: Any, conv: str, norm: str, stride: int) -> Any:
        filters = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        side, channels = filters.shape[0], filters.shape[3]
        # With a stride, Keras pads only one edge where PyTorch pads both.
        if stride > 1 and side > 1:
            x = keras.layers.ZeroPadding2D(side // 2)(x)
        padding = "valid" if stride > 1 else "same"
        x = layer(x, keras.layers.Conv2D(channels, side, stride, padding, use_bias=False), filters)
        moments = (weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
        return layer(x, keras.layers.BatchNormalization(epsilon=1e-5), *moments)

    image = keras.Input((224, 224, 3), batch_size=1, name="pixel_values")
    x = keras.ops.relu(conv_and_norm(image, "conv1", "bn1", 2))
    x = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        inner = keras.ops.relu(conv_and_norm(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        shortcut = conv_and_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = keras.ops.relu(conv_and_norm(inner, f"{block}.conv2", f"{block}.bn2", 1) + shortcut)
    pooled = keras.layers.GlobalAveragePooling2D()(x)
    keras.Model(image, layer(pooled, keras.layers.Dense(1000), weights["fc.weight"].T, weights["fc.bias"])).save(path)


_TRANSFORMER_PEERS = ("ONNX Runtime static, products only", "ONNX Runtime dynamic", "NNCF for transformers")

MODELS = {
    "resnet50": PublicModel(
        suffix=".onnx",
        write=partial(_export, "AutoModelForImageClassification", "microsoft/resnet-50"),
        samples=partial(_photos, (2, 0, 1)),
        peers=("ONNX Runtime static", "NNCF"),
        needs_photos=True,
    ),
    "minilm": PublicModel(
        suffix=".onnx",
        write=lambda path, _: shutil.copyfile(hf_hub_download(_MINILM, "onnx/model.onnx"), path),
        samples=partial(_passages, _MINILM, True),
        peers=_TRANSFORMER_PEERS,
    ),
    "distilbert": PublicModel(
        suffix=".onnx",
        write=partial(_export, "AutoModelForSequenceClassification", _DISTILBERT),
        samples=partial(_passages, _DISTILBERT, False),
        peers=_TRANSFORMER_PEERS,
    ),
    "resnet18_keras": PublicModel(
        suffix=".keras",
        write=_keras_resnet18,
        samples=partial(_photos, (0, 1, 2)),
        peers=("TFLite converter",),
        needs_photos=True,
    ),
}

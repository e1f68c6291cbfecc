"""The quantizers, each as its own guide recommends. Each runs in a process of its own, and imports only its library."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

from benchmarks.cost import Cost, cost_of
from benchmarks.workspace import load_samples
from quantkit.recipe.settings import RangeMethod, Recipe

NO_DATA = Path("-")
_PRODUCTS = ["Conv", "Gemm", "MatMul"]


def run_tool(tool: str, model: Path, data: Path, out: Path) -> Cost:
    return cost_of(sys.executable, "-m", "benchmarks.tools", tool, model, data, out)


def _quantkit(recipe: str | Recipe, model: Path, data: Path, out: Path, target: str | None = None) -> None:
    import quantkit

    dataset = None if data == NO_DATA else data
    quantkit.quantize(model, dataset, recipe=recipe, target=target, progress=False).save(out)


def _with_scales_per_channel(model: Path) -> Any:
    """The model at an opset that has them."""
    import onnx

    loaded = onnx.load(model)
    return onnx.version_converter.convert_version(loaded, 13) if loaded.opset_import[0].version < 13 else loaded


def _ort_static(operators: list[str] | None, model: Path, data: Path, out: Path) -> None:
    from onnxruntime import quantization

    out.write_bytes(_with_scales_per_channel(model).SerializeToString())
    quantization.quant_pre_process(out, out, skip_symbolic_shape=True)
    reader = SimpleNamespace(get_next=partial(next, iter(load_samples(data)), None))
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        out, out, reader, per_channel=True, activation_type=unsigned, op_types_to_quantize=operators
    )


def _ort_dynamic(model: Path, _data: Path, out: Path) -> None:
    import onnx
    from onnxruntime import quantization

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(
        model, out, per_channel=True, op_types_to_quantize=["Gather", "Gemm", "MatMul"], extra_options=options
    )


def _nncf(transformer: bool, model: Path, data: Path, out: Path) -> None:
    import nncf
    import onnx

    samples = load_samples(data)
    kind = nncf.ModelType.TRANSFORMER if transformer else None
    loaded = _with_scales_per_channel(model)
    onnx.save(nncf.quantize(loaded, nncf.Dataset(samples), subset_size=len(samples), model_type=kind), out)


def _tflite_converter(model: Path, data: Path, out: Path) -> None:
    import keras
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_keras_model(keras.saving.load_model(model))
    if data != NO_DATA:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([*sample.values()] for sample in load_samples(data))
    out.write_bytes(converter.convert())


def _tensorflow_quantizer(model: Path, data: Path, out: Path) -> None:
    import tensorflow as tf

    quantization = tf.quantization.experimental
    options = quantization.QuantizationOptions(op_set="XLA", enable_per_channel_quantization=True)
    quantization.quantize_saved_model(
        str(model), str(out), options, load_samples(data), overwrite_output_directory=True
    )


TOOLS: dict[str, Callable[[Path, Path, Path], None]] = {
    "quantkit": partial(_quantkit, "default"),
    **{f"quantkit {recipe}": partial(_quantkit, recipe) for recipe in ("minmax", "dynamic", "weight_only", "int4")},
    **{f"quantkit {method} ranges": partial(_quantkit, Recipe(ranges=method)) for method in get_args(RangeMethod)},
    **{f"quantkit {target}": partial(_quantkit, "default", target=target) for target in ("xla", "onednn")},
    "ONNX Runtime static": partial(_ort_static, None),
    "ONNX Runtime static, products only": partial(_ort_static, _PRODUCTS),
    "ONNX Runtime dynamic": _ort_dynamic,
    "NNCF": partial(_nncf, False),
    "NNCF for transformers": partial(_nncf, True),
    "TFLite converter": _tflite_converter,
    "TensorFlow quantizer": _tensorflow_quantizer,
}

if __name__ == "__main__":
    TOOLS[sys.argv[1]](*map(Path, sys.argv[2:]))

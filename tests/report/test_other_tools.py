"""`compare` on files that quantkit did not make."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime import quantization

import quantkit
from tests.report.models import chain, chain_with_a_wide_channel, model_of, rotations, rows, sqnr_in_the_runtime


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(({"x": sample} for sample in self.samples), None)


@pytest.fixture
def quantized_by_onnxruntime(tmp_path):
    def quantize(model, samples, **options):
        onnx.save(model, tmp_path / "float.onnx")
        quantization.quantize_static(
            tmp_path / "float.onnx",
            tmp_path / "int8.onnx",
            Reader(samples),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            **options,
        )
        return onnx.load(tmp_path / "int8.onnx")

    return quantize


@pytest.mark.parametrize("form", list(quantization.QuantFormat))
def test_it_finds_the_modes_and_the_bad_layer(quantized_by_onnxruntime, form):
    model = chain_with_a_wide_channel()
    quantized = quantized_by_onnxruntime(model, rows(), quant_format=form, reduce_range=True)
    report = quantkit.compare(model, quantized, rows())
    assert report.sqnr_db == pytest.approx(sqnr_in_the_runtime(model, quantized, rows()))
    assert [unit.mode for unit in report.units] == ["static"] * 4
    assert report.diagnosis[0].unit == "fc2"
    assert "channels" in report.diagnosis[0].cause


@pytest.mark.parametrize("reduce_range", [False, True])
def test_it_flags_weights_that_saturate_without_vnni(quantized_by_onnxruntime, reduce_range):
    model = chain(rotations(2))
    report = quantkit.compare(model, quantized_by_onnxruntime(model, rows(), reduce_range=reduce_range), rows())
    assert [unit.saturates for unit in report.units] == [not reduce_range] * 2
    assert any("VNNI" in warning for warning in report.warnings) != reduce_range


def test_it_flags_a_quantized_operator_that_runs_in_float(quantized_by_onnxruntime):
    random = np.random.default_rng(0)
    weights = {"w": random.normal(size=(4, 4, 2, 2)).astype(np.float32)}
    node = helper.make_node("ConvTranspose", ["x", "w"], ["y"], "up")
    model = model_of([node], {"x": [1, 4, 5, 5]}, {"y": [1, 4, 6, 6]}, weights)
    samples = list(random.normal(size=(4, 1, 4, 5, 5)).astype(np.float32))
    report = quantkit.compare(model, quantized_by_onnxruntime(model, samples), samples)
    assert report.units[0].fell_back
    assert report.integer_share == 0
    assert any("falls back to float for 1 unit (up)" in warning for warning in report.warnings)


def test_it_flags_data_of_another_scale_than_the_file_was_calibrated_on(quantized_by_onnxruntime):
    model = chain(rotations(2))
    quantized = quantized_by_onnxruntime(model, rows(), reduce_range=True)
    for factor in (1, 20):
        report = quantkit.compare(model, quantized, [factor * sample for sample in rows(seed=2)])
        assert any("The input x clips" in warning for warning in report.warnings) == (factor > 1)
    assert "Calibrate on samples that reach as far" in report.diagnosis[0].cause

"""Results in real older releases of ONNX Runtime, which `make older-test` installs."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantkit
from benchmarks import releases
from quantkit.backends.onnx.releases.oldest import first_releases
from quantkit.model.versions import Version
from tests.onnx import encoders
from tests.onnx.decoders import call, decoder
from tests.onnx.older_models import convolution, grouped_cache, lookup, vision_transformer
from tests.onnx.outcome import decibels, recipe, rule, session
from tests.onnx.test_blocks import IDS, IN_BLOCKS, gated
from tests.onnx.test_convolutions import BETWEEN, around
from tests.onnx.test_gated_detectors import binned_head, split_block
from tests.onnx.test_narrow_layers import LAYERS, narrow_layer
from tests.onnx.test_prepare_attention import BATCHES, FORMS, layer
from tests.onnx.test_products import after_float_work, encoder, feed_forward, recurrent, samples, sentences

FOLDER = Path(__file__).parents[2] / "build/onnxruntime"
RELEASES = ("1.17.3", "1.20.1", "1.22.1", "1.23.2")
# It runs beside the release's own NumPy. Each model's answer, or the refusal, goes into a file beside it.
RUN = """
import pathlib, sys, numpy, onnxruntime
onnxruntime.set_default_logger_severity(4)
for folder in pathlib.Path(sys.argv[1]).iterdir():
    try:
        session = onnxruntime.InferenceSession(str(folder / "model.onnx"), providers=["CPUExecutionProvider"])
        answer = session.run(None, dict(numpy.load(folder / "feeds.npz")))[0]
    except Exception as error:
        answer = numpy.array(str(error))
    numpy.save(folder / (onnxruntime.__version__ + ".npy"), answer)
"""
_TEXT = encoder(), [sentences(9, 4, 6, seed=seed) for seed in range(4)]
_CUBIC = 'a = Tanh(c) m = Resize<mode="cubic">(a, "", twice)'
_SMOOTHED = 'm = Resize<mode="linear", antialias=1>(c, "", half)'
_SHUFFLED = 'a = DepthToSpace<blocksize=2, mode="CRD">(c) m = SpaceToDepth<blocksize=2>(a)'
_ROTARY = convolution("m = RotaryEmbedding(c, angles, angles)", 23, 11, angles=np.full((2, 4, 3), 0.7, np.float32))
# By name: the model and its samples, the recipe, the version that it is held to, and the oldest one that must run it.
CASES = {
    **{step: (around(step), recipe("minmax"), None, "1.17") for step in BETWEEN},
    **{form: ((layer(form), BATCHES), recipe("dynamic"), None, "1.17") for form in FORMS},
    **{
        f"{name} {preset}": (case, recipe(preset), None, "1.17")
        for name, case in {"text": _TEXT, "vision": vision_transformer(), "lookup": lookup()}.items()
        for preset in ("default", "dynamic", "weight_only")
    },
    "padded batch": ((encoders.encoder(), encoders.sentences()), recipe("dynamic"), None, "1.17"),
    "padded on the left": ((encoders.encoder(), [encoders.batch([[0, 1, 1]])]), recipe("dynamic"), None, "1.17"),
    "static text": (_TEXT, recipe(mode="static"), None, "1.17"),
    "operators": (feed_forward(), recipe(mode="static", form="operators"), None, "1.17"),
    "per-token scales": ((after_float_work("N,T,64"), samples(x=(2, 5, 64))), recipe(), None, "1.17"),
    "lstm": (recurrent(directions=2), recipe(rules=[rule("cell", mode="dynamic")]), None, "1.17"),
    "gru": (recurrent("GRU"), recipe(), None, "1.17"),
    "cubic": (convolution(_CUBIC, twice=[1.0, 1, 2, 2]), recipe(), None, "1.17"),
    "antialias": (convolution(_SMOOTHED, 18, 8, half=[1, 1, 0.5, 0.5]), recipe(), None, "1.17"),
    "pixel shuffle": (convolution(_SHUFFLED), recipe(), None, "1.17"),
    **{name: (narrow_layer(name), recipe(), None, "1.17") for name in LAYERS},
    "rescaled SiLU": (split_block(), recipe(), None, "1.17"),
    "mean over bins": (binned_head(), recipe(), None, "1.17"),
    "integer only": (convolution(), recipe("integer_only", io="float"), None, "1.17"),
    "new source": (convolution("m = Swish(c)", 24, 12), recipe(), None, "1.17"),
    "held weights": (_TEXT, recipe("weight_only"), "1.17", "1.17"),
    "held decoder": (grouped_cache(), recipe("dynamic"), "1.17", "1.17"),
    "rotary decoder": ((decoder(key_heads=4), [call(2, key_heads=4, pads=(1, 0))]), recipe("dynamic"), None, "1.17"),
    "held rotary decoder": ((decoder(), [call(2, 3, 2, pads=(3, 0))]), recipe("dynamic"), "1.17", "1.17"),
    "held int4": (_TEXT, recipe("int4"), "1.20", "1.20"),
    "held tied int4": ((gated(), IDS), recipe("int4"), "1.20", "1.20"),
    "tied int4": ((gated(), IDS), recipe("int4"), None, "1.23"),
    "tied int4 with zero points": ((gated(), IDS), recipe("int4", symmetric_weights=False), None, "1.23"),
    "tied int4 with three zero points": ((gated(96), IDS), recipe("int4", symmetric_weights=False), None, "1.20"),
    "blocks of 8 bits": ((gated(96), IDS), recipe(**IN_BLOCKS), None, "1.23"),
    "int16": (convolution(), recipe(activations="int16"), None, "1.18"),
    "opset 22": (convolution("m = MaxPool<kernel_shape=[1,1], ceil_mode=1>(c)", 22, 10), recipe(), None, "1.21"),
    "opset 23": (_ROTARY, recipe("weight_only"), None, "1.23"),
    "quantizers of opset 23": (_ROTARY, recipe(), None, "1.24"),
    "zero points": (convolution(), recipe(symmetric_weights=False), None, "1.27"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By name: the report, the answer in the installed runtime, and the folder with the older ones' answers."""
    root, found = tmp_path_factory.mktemp("results"), {}
    for number, (name, ((model, data), chosen, version, _)) in enumerate(CASES.items()):
        result = quantkit.quantize(model, data, recipe=chosen, runtime_version=version, progress=False)
        folder = root / str(number)
        folder.mkdir()
        result.save(folder / "model.onnx")
        np.savez(folder / "feeds.npz", **data[0])
        found[name] = result.report, session(result.model).run(None, data[0])[0], folder
    for release in RELEASES:
        environment = {**os.environ, "PYTHONPATH": str(FOLDER / release)}
        subprocess.run([sys.executable, "-c", RUN, root], env=environment, check=True)
    return found


@pytest.mark.parametrize("name", CASES)
def test_a_result_runs_from_the_release_that_its_report_names_and_in_none_before(outcomes, name):
    report, expected, folder = outcomes[name]
    oldest = CASES[name][-1]
    assert report.oldest_runtime == f"ONNX Runtime {oldest}"
    for release in RELEASES:
        answer = np.load(folder / f"{release}.npy")
        is_refused = answer.dtype.kind == "U"
        assert is_refused == (Version.parse(release) < Version.parse(oldest)), f"{release}: {answer}"
        # Releases differ in which steps they fuse, and so in a few roundings.
        assert is_refused or decibels(expected, answer) > min(report.sqnr_db, 40), release


@pytest.mark.parametrize("release", RELEASES)
def test_the_table_lists_what_a_release_has(release, tmp_path):
    for name, model in releases.probes():
        onnx.save(model, tmp_path / name, format="protobuf")
    has = {feature for feature, _ in releases.features(releases.ask(FOLDER / release, tmp_path))}
    listed = first_releases()
    assert has & listed.keys() == {feature for feature, first in listed.items() if first <= Version.parse(release)}

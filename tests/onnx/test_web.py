"""The target onnxruntime-web, in the real package under Node. `make setup` installs it."""

import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import quantkit
from quantkit.backends.onnx.runtimes import web, web_process
from quantkit.backends.onnx.runtimes.artifact import OnnxArtifact
from quantkit.errors import ModelError, QuantkitError, RuntimeRefusal
from tests.onnx import encoders
from tests.onnx.decoders import call, decoder
from tests.onnx.outcome import decibels, recipe, samples, session, weight
from tests.onnx.spelled import normal, sample, spell

WEB = "onnxruntime-web"
ROOT = Path(__file__).parents[2]
OLDEST = ROOT / "build/web-oldest"  # holds the version that transformers.js pins
_IS_INSTALLED = shutil.which("node") and all((home / "node_modules" / WEB).exists() for home in (ROOT, OLDEST))
pytestmark = pytest.mark.skipif(not _IS_INSTALLED and not os.environ.get("CI"), reason=f"needs node and {WEB}")

ENDLESS = """(float[1] x) => (float[1] y) { y = Loop("", on, x) <body = body (int64 i, bool go, float[1] a)
    => (bool more, float[1] b) { more = Identity(go) b = Neg(a) }> }"""


@pytest.fixture(autouse=True)
def hardly_warmed_up(monkeypatch):
    """No test looks at a speed."""
    monkeypatch.setattr(web, "MOST_WARMING_SECONDS", 0.001)


def hosted(model):
    return web.open_runtime().host(OnnxArtifact(ir.from_proto(model)))


def answers(model, **feeds):
    with hosted(model).open() as runner:
        return runner.run(sample(**feeds))


def for_the_web(model, data, preset=None, **settings):
    return quantkit.quantize(model, data, target=WEB, recipe=recipe(preset, **settings), progress=False)


def kernels(report):
    return {unit.name: unit.kernel for unit in report.units}


def encoder(width=128):
    text = f"""(float[1,T,{width}] x) => (float[1,T,{width}] y) {{ n = LayerNormalization(x, g)
        [up] a = MatMul(n, W) b = Add(a, B) r = Tanh(b) m = LayerNormalization(r, h) [down] y = MatMul(m, V) }}"""
    ones = np.ones(4 * width, np.float32)
    return spell(text, g=ones[:width], h=ones, W=weight(width, 4 * width), B=ones / 9, V=weight(4 * width, width))


def separable():
    text = """(float[1,64,16,16] x) => (float[1,64,16,16] y) { [full] a = Conv<pads=[1,1,1,1]>(x, W) r = Relu(a)
        [apart] y = Conv<group=64, pads=[1,1,1,1]>(r, D) }"""
    return spell(text, W=weight(64, 64, 3, 3), D=weight(64, 1, 3, 3))


@pytest.mark.true_default
def test_convolutions_are_integer_only_where_webassembly_gains():
    report = for_the_web(separable(), samples(x=(1, 64, 16, 16))).report
    assert report.runtime.startswith("onnxruntime-web 1.") and report.sqnr_db > 30
    assert kernels(report) == {"full": "QLinearConv", "apart": "Conv"}
    assert report.integer_share == pytest.approx(64 / 65)
    assert all(unit.seconds > 0 for unit in report.units)
    assert not {"ReorderInput", "ReorderOutput"} & {row.operator for row in report.operators}  # those are x86's


@pytest.mark.true_default
@pytest.mark.parametrize(("tokens", "share"), [(1, 0), (64, 1)])
def test_products_are_integer_only_over_enough_rows(tokens, share):
    report = for_the_web(encoder(), samples(x=(1, tokens, 128))).report
    assert report.integer_share == share and report.shrink > 3


@pytest.mark.parametrize(("preset", "settings"), [("weight_only", {}), ("int4", {"symmetric_weights": False})])
def test_stored_weights_are_decoded_once(preset, settings):
    model, data = encoder(width=72), samples(x=(1, 3, 72))  # its last block is short
    settings = {**settings, "refine": False}  # which would fit the codes to each target's own activations
    result = for_the_web(model, data, preset, **settings)
    report = result.report
    assert [(unit.mode, unit.kernel) for unit in report.units if unit.op == "MatMul"] == [("weight_only", "MatMul")] * 2
    assert {row.operator for row in report.operators} <= {"LayerNormalization", "MatMul", "Add", "Tanh"}
    at_home = quantkit.quantize(model, data, recipe=recipe(preset, **settings), progress=False).model
    for level in (each for node in at_home.graph.node for each in node.attribute if each.name == "accuracy_level"):
        level.i = 1  # float activations, as on the web
    expected = session(at_home, optimized=False).run(None, data[0])[0]
    assert decibels(expected, answers(result.model, **data[0])["y"]) > 90


def test_another_files_kernels_are_those_of_the_web():
    """At home, MatMulNBits multiplies integers."""
    model, data = encoder(), samples(x=(1, 3, 128))
    result = quantkit.quantize(model, data, recipe="weight_only", progress=False)
    report = quantkit.compare(model, result.model, data, target=WEB, progress=False)
    assert kernels(report)["up"] == "MatMulNBits"
    assert (result.report.integer_share, report.integer_share) == (1, 0)
    assert (
        decibels(session(result.model, optimized=False).run(None, data[0])[0], answers(result.model, **data[0])["y"])
        > 90
    )


def test_pairs_of_products_do_not_saturate():
    text = "(uint8[4,64] x) => (int32[4,16] y) { y = MatMulInteger(x, W) }"
    codes = np.tile(np.array([127, -128], np.int8), (64, 8))
    x = np.full((4, 64), 255, np.uint8)
    np.testing.assert_array_equal(answers(spell(text, W=codes), x=x)["y"], x.astype(int) @ codes)


PORTS = {
    "int64": np.array([[-(2**62) - 1, 3]]),
    "uint64": np.array([[2**64 - 1]], np.uint64),
    "int8": np.array([[-128, 127]], np.int8),
    "bool": np.array([[True, False, True]]),
    "float16": np.array([[0.1, -np.inf]], np.float16),
    "double": np.array([[1e-300]]),
    "float": np.zeros((2, 0), np.float32),
    "string": np.array([["", "a\nb\"');process.exit()//", "ü😀"]], object),
}


def test_ports_of_every_type_come_back_as_they_went():
    inputs, outputs = (", ".join(f"{kind}[?,?] {side}_{kind}" for kind in PORTS) for side in "xy")
    nodes = " ".join(f"y_{kind} = Identity(x_{kind})" for kind in PORTS)
    model = spell(f"({inputs}, float[] __proto__) => ({outputs}, float[] y) {{ {nodes} y = Neg(__proto__) }}")
    feeds = {f"x_{kind}": values for kind, values in PORTS.items()}
    got = answers(model, **feeds, __proto__=normal(3, 2).T)
    for kind, values in PORTS.items():
        np.testing.assert_array_equal(got[f"y_{kind}"], values, strict=True)
    np.testing.assert_array_equal(got["y"], -normal(3, 2).T)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }", "output 'y', which is a sequence"),
        ("(float[2] x) => (bfloat16[2] y) { y = Cast<to=16>(x) }", "output 'y', which is of the type bfloat16"),
    ],
)
def test_a_port_that_javascript_lacks_is_refused_before_any_data_is_read(text, cause):
    with pytest.raises(ModelError, match=cause):
        quantkit.quantize(spell(text), "no such folder", target=WEB)


def test_a_float_model_that_does_not_load_there_is_refused_before_any_data_is_read():
    """The native runtime only warns of the wrong rank."""
    model = spell("(float[1,8] x) => (float[1,1,8] y) { y = MatMul(x, W) }", W=weight(8, 8))
    with pytest.raises(RuntimeRefusal, match=r"inferred=2 declared=3\. That is the float model"):
        quantkit.quantize(model, "no such folder", target=WEB)


def test_a_random_model_draws_what_it_draws_at_home():
    model = spell("(float[1,64] x) => (float[1,64] y) { n = RandomNormalLike(x) y = Add(x, n) }")
    call = dataclasses.replace(sample(x=normal(1, 64)), seed=7)
    with hosted(model).open() as there, OnnxArtifact(ir.from_proto(model)).open() as here:
        np.testing.assert_allclose(there.run(call)["y"], here.run(call)["y"], atol=1e-6)


def test_a_stream_is_judged_with_its_state_fed_back():
    text = """(float[1,16] x, float[1,48] state) => (float[1,48] y, float[1,48] stateN) {
        a = MatMul(x, W) kept = Mul(state, keep) stateN = Add(a, kept) y = MatMul(state, V) }"""
    model = spell(text, W=weight(16, 48), V=weight(48, 48), keep=0.9)
    report = for_the_web(model, list(normal(24, 1, 16)), "weight_only").report
    assert 35 < report.sqnr_db < 60  # without its state, y would be 0 in both


def test_results_run_in_the_version_that_transformers_js_pins(monkeypatch):
    monkeypatch.chdir(OLDEST)
    for model, shape, preset in ((encoder(), (1, 8, 128), None), (encoder(), (1, 8, 128), "int4")):
        report = for_the_web(model, samples(x=shape), preset).report
        assert report.runtime.startswith("onnxruntime-web 1.24.3") and report.sqnr_db > 15


def test_a_decoder_takes_a_padded_batch_in_that_version(monkeypatch):
    monkeypatch.chdir(OLDEST)
    report = for_the_web(decoder(), [call(2, 3, 2, pads=(3, 0), seed=seed) for seed in range(4)], "dynamic").report
    assert report.runtime.startswith("onnxruntime-web 1.24.3") and report.sqnr_db > 25


def test_an_encoder_skips_its_padding_in_that_version(monkeypatch):
    monkeypatch.chdir(OLDEST)
    report = for_the_web(encoders.encoder("masked mean"), encoders.sentences(2), "dynamic").report
    assert "real tokens alone" in " ".join(report.notes) and report.sqnr_db > 25


def test_a_refusal_names_its_cause_and_spares_the_session():
    with hosted(spell("(float[N] x) => (float[2] y) { y = Reshape(x, two) }", two=[2])).open() as runner:
        with pytest.raises(RuntimeRefusal, match=r"onnxruntime-web .* cannot run the model: .*cannot be reshaped"):
            runner.run(sample(x=normal(3)))
        assert runner.run(sample(x=normal(2)))["y"].shape == (2,)


@pytest.mark.parametrize("rows", [2**10 - 1, 2**12])
def test_a_lack_of_memory_is_named(rows):
    model = spell("(float[1] x, int64[2] n) => (float[1,1] y) { a = Expand(x, n) y = ReduceSum(a) }")
    with pytest.raises(RuntimeRefusal, match="WebAssembly has 4 GB"):
        answers(model, x=normal(1), n=np.array([rows, 2**20]))


def test_an_endless_loop_is_ended_and_the_next_model_runs(monkeypatch):
    with hosted(spell(ENDLESS, on=True)).open() as runner, monkeypatch.context() as patch:
        patch.setattr(web_process, "MAX_SECONDS", 0.2)
        with pytest.raises(RuntimeRefusal, match="Check that the model's loops end"):
            runner.run(sample(x=normal(1)))
    with hosted(spell("(float[1] x) => (float[1] y) { y = Neg(x) }")).open() as runner:
        web_process.node()._process.kill()
        with pytest.raises(RuntimeRefusal, match=r"died \(Killed\)"):
            runner.run(sample(x=normal(1)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_node_dies_with_its_parent_even_in_an_endless_loop(tmp_path):
    onnx.save(spell(ENDLESS, on=True), tmp_path / "endless.onnx")
    script = """if True:
        import pathlib, sys, numpy
        from quantkit.backends.onnx.runtimes.web_process import node
        process = node()
        request = {"verb": "time", "session": process.open(pathlib.Path(sys.argv[1]), {})}
        process._send(request, {"x": numpy.ones(1, "f")})
        print(process._process.pid, flush=True)
        sys.stdin.read()"""
    command = [sys.executable, "-c", script, tmp_path / "endless.onnx"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        parent.kill()
    for _ in range(300):
        try:
            if Path(f"/proc/{child}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return
        except (FileNotFoundError, ProcessLookupError):
            return
        time.sleep(0.1)
    os.kill(child, signal.SIGKILL)
    pytest.fail("Node outlived its parent")


def test_what_is_missing_is_named_with_its_remedy(tmp_path, monkeypatch):
    """The script is moved, since Node would find the checkout's package from its place."""
    monkeypatch.setattr(web_process, "_SCRIPT", shutil.copy(web_process._SCRIPT, tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NODE_PATH", raising=False)
    with pytest.raises(QuantkitError, match=r"needs the npm package .* npm install onnxruntime-web"):
        quantkit.quantize(encoder(), target=WEB)
    monkeypatch.setenv("NODE_PATH", str(OLDEST / "node_modules"))
    assert "1.24.3" in web_process.node().name
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(QuantkitError, match=r"`node` is not on PATH. Install Node\.js"):
        quantkit.quantize(encoder(), target=WEB)

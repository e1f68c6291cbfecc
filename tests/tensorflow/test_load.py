"""Every kind of TensorFlow input opens, and a bad one is refused with its cause."""

import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import quantkit
from quantkit.backends.formats import identify
from quantkit.backends.tensorflow.library import require
from quantkit.backends.tensorflow.load.source import load_signatures, model_digest
from quantkit.pipeline import inspect
from tests.tensorflow.harness import assert_close, normal, opened, quantized, tf, traced

v1 = tf.compat.v1
X = normal(4, 6, 6, 2)


def keras_model(package, *extra):
    keras = require(package)
    layers = [keras.layers.DepthwiseConv2D(3), keras.layers.Flatten(), keras.layers.Dense(3), *extra]
    return keras.Sequential([keras.Input((6, 6, 2), name="image"), *layers])


@pytest.mark.parametrize(
    ("package", "name"),
    [("keras", "m.keras"), ("keras", "M.H5"), ("tf_keras", "m.h5"), ("tf_keras", "m.keras"), ("tf_keras", "folder")],
)
def test_keras_files_of_both_versions(package, name, tmp_path):
    model = keras_model(package)
    model.save(str(tmp_path / name.lower()))
    result = quantized((tmp_path / name.lower()).rename(tmp_path / name), [X])
    assert [port.name for port in result.backend.signatures[0].inputs] == ["image"]
    assert_close(result.outputs()[0], model(X))


def test_a_live_model_keeps_the_order_of_its_ports_and_its_digest_follows_its_weights():
    keras = require("keras")
    z, a = keras.Input((3,), name="z"), keras.Input((2,), name="A")
    model = keras.Model([z, a], [keras.layers.Dense(2, name="y2")(z), keras.layers.Dense(2, name="y10")(a)])
    (signature,) = opened(model).signatures
    assert [port.name for port in (*signature.inputs, *signature.outputs)] == ["z", "A", "y2", "y10"]
    before = model_digest(identify(model))
    assert model_digest(identify(model)) == before
    model.weights[0].assign_add(np.ones((3, 2), "f"))
    assert model_digest(identify(model)) != before


def test_tensorflow_1_with_a_learning_phase_a_counter_and_a_fed_inner_tensor(tmp_path):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, (None, 4), "x")
            first, second = (v1.Variable(normal(4, 4, seed=seed), use_resource=False) for seed in (1, 2))
            calls, hidden = v1.Variable(5.0, use_resource=False), tf.nn.relu(x @ first)
            training = v1.placeholder_with_default(False, ())
            y = tf.cond(training, lambda: hidden * 0, lambda: hidden @ second + 1)
            looped = tf.while_loop(lambda i, _: i < 2, lambda i, z: (i + 1, tf.tanh(z @ first)), (0, y))[1]
            session.run(v1.global_variables_initializer())
            builder, define = v1.saved_model.Builder(str(tmp_path / "m")), v1.saved_model.predict_signature_def
            signatures = {
                "whole": define({"in/x": x}, {"y": y, "z": looped, "n": tf.identity(calls.assign_add(1))}),
                "tail": define({"hidden": hidden}, {"y": y}),
            }
            builder.add_meta_graph_and_variables(session, ["serve"], signatures)
            builder.save()
            rows = {"whole": [normal(8, 4)], "tail": [np.abs(normal(8, 4))]}
            expected = session.run([y, looped], {x: rows["whole"][0]}), session.run(y, {hidden: rows["tail"][0]})
    finally:
        v1.enable_control_flow_v2()
    result = quantized(tmp_path / "m", rows)
    tail, whole, again = result.run([*result.samples, result.samples[1]])
    assert sorted(result.modes("MatMul")) == ["float", "static", "static", "static"]
    assert_close(whole["y"], expected[0][0])
    assert_close(whole["z"], expected[0][1], 0.2)
    assert_close(tail["y"], expected[1])
    assert whole["n"] == again["n"] == 6


@pytest.fixture
def frozen(tmp_path):
    with tf.Graph().as_default() as graph:
        hidden = tf.nn.relu(v1.placeholder(tf.float32, (None, 4), "x") @ normal(4, 5), name="hidden")
        tf.identity(hidden @ normal(5, 2), name="scores")
        tf.constant(1.0, name="stray")
    (tmp_path / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return tmp_path / "frozen.pb"


def test_a_frozen_graph_has_its_ends_found_or_named(frozen):
    def ends(source):
        (signature,) = load_signatures(identify(source)).signatures
        return [port.name for port in (*signature.inputs, *signature.outputs)]

    assert ends(frozen) == ["x", "scores"]
    assert ends(quantkit.load(frozen, inputs="hidden:0")) == ["hidden", "scores"]
    result = quantized(quantkit.load(frozen, outputs="hidden"), [normal(8, 4)])
    assert_close(result.run()[0]["hidden"], np.maximum(normal(8, 4) @ normal(4, 5), 0))
    with pytest.raises(quantkit.QuantkitError, match="Did you mean 'hidden'"):
        ends(quantkit.load(frozen, outputs="hiden"))


def test_files_with_code_are_refused_and_hashed_without_tensorflow(tmp_path):
    for package, name in [("keras", "lambda.keras"), ("tf_keras", "lambda.h5")]:
        keras_model(package, require(package).layers.Lambda(lambda x: x + 1)).save(tmp_path / name)
    keras_model("keras").save(tmp_path / "clean.keras")
    with (
        zipfile.ZipFile(tmp_path / "clean.keras") as clean,
        zipfile.ZipFile(tmp_path / "foreign.keras", "w") as foreign,
    ):
        config = json.loads(clean.read("config.json"))
        config["config"]["layers"][-1]["module"] = "my_layers"
        for name in clean.namelist():
            foreign.writestr(name, json.dumps(config) if name == "config.json" else clean.read(name))
    script = """
import sys
from quantkit.backends.formats import identify
from quantkit.backends.tensorflow.load.source import load_signatures, model_digest
for path in sys.argv[1:]:
    try:
        model_digest(identify(path)), load_signatures(identify(path))
    except Exception as error:
        print(error)
assert "tensorflow" not in sys.modules and "keras" not in sys.modules
"""
    paths = [tmp_path / name for name in ("lambda.keras", "lambda.h5", "foreign.keras")]
    lines = subprocess.run([sys.executable, "-c", script, *paths], check=True, capture_output=True, text=True).stdout
    assert lines.count("pass the live model") == 3
    assert "my_layers" in lines


def test_plain_tensorflow_calls_in_a_keras_2_file_are_no_code(tmp_path):
    keras = require("tf_keras")
    x = keras.Input((1, 2, 4))
    y = tf.pad(tf.transpose(keras.layers.Dense(4)(x), [0, 1, 3, 2]), [[0, 0], [0, 0], [1, 1], [0, 0]])
    y = tf.squeeze(tf.gather(y, [0, 1, 3], axis=2), 1)[:, 1:] * 2
    y = tf.tanh(tf.reshape(tf.where(y > 0, y, tf.zeros_like(y)), [tf.shape(y)[0], 4]))
    model = keras.Model(x, tf.compat.v1.nn.softmax(y))
    model.save(tmp_path / "m.h5")
    (function,) = load_signatures(identify(tmp_path / "m.h5")).functions.values()
    (result,) = function.call(normal(3, 1, 2, 4)).values()
    np.testing.assert_allclose(result, model(normal(3, 1, 2, 4)), rtol=1e-5)


@pytest.mark.parametrize(
    ("layer", "config"),
    [
        ("TFOpLambda", {"function": "io.write_file"}),
        ("TFOpLambda", {"function": "compat.v1.py_func"}),
        ("TFOpLambda", {"function": "compat.v1.Print"}),
        ("TFOpLambda", {"function": "load_op_library"}),
        ("TFOpLambda", {"function": "raw_ops.ImmutableConst"}),
        ("SlicingOpLambda", {"function": "io.read_file"}),
        ("TensorFlowOpLayer", {"node_def": {"op": "WriteFile"}}),
        ("ClassMethod", {"cls_symbol": "io.gfile.GFile", "method_name": "write"}),
        ("InstanceProperty", {"attr_name": "__class__"}),
    ],
)
def test_a_call_that_reaches_outside_the_computation_is_refused(tmp_path, layer, config):
    with require("h5py").File(tmp_path / "m.h5", "w") as file:
        file.attrs["model_config"] = json.dumps({"config": {"layers": [{"class_name": layer, "config": config}]}})
    with pytest.raises(quantkit.QuantkitError, match=r"carries code \(a call of"):
        opened(tmp_path / "m.h5")


def test_weights_kept_in_another_file_are_refused(tmp_path):
    keras_model("tf_keras").save(tmp_path / "m.h5")
    with require("h5py").File(tmp_path / "m.h5", "a") as file:
        file["elsewhere"] = require("h5py").ExternalLink("other.h5", "/")
    with pytest.raises(quantkit.QuantkitError, match="in another place"):
        opened(tmp_path / "m.h5")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "tf_keras", raising=False)
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(quantkit.QuantkitError, match=r'pip install "\.\[tensorflow\]"'):
        require("tf_keras")


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m.pb", "m/saved_model.pb"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"])
def test_a_file_that_is_no_model_is_refused(name, content, tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / name).write_bytes(content)
    with pytest.raises(quantkit.QuantkitError, match="Git LFS" if content else "again|Export") as refusal:
        opened(tmp_path / name)
    assert "\n" not in str(refusal.value)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    module, folder = tf.Module(), tmp_path_factory.mktemp("sound")
    module.weights = tf.Variable(normal(16, 16))
    tf.saved_model.save(module, folder, traced(lambda x: tf.tanh(x @ module.weights) * 2, (None, 16)))
    return folder


def inner(meta, op):
    return next((f, node) for f in meta.graph_def.library.function for node in f.node_def if node.op == op)


def cycle(meta):
    inner(meta, "MatMul")[1].input[0] = "Tanh:y:0"


def recursion(meta):
    function, node = inner(meta, "Tanh")
    node.op = function.signature.name
    node.input[:] = [argument.name for argument in function.signature.input_arg]
    inner(meta, "Mul")[1].input[0] = f"Tanh:{function.signature.output_arg[0].name}:0"


def terabytes(meta):
    function, _ = inner(meta, "Mul")
    next(node for node in function.node_def if node.op == "Const").attr["value"].tensor.tensor_shape.dim.add(
        size=1 << 40
    )


def unknown_operator(meta):
    inner(meta, "Tanh")[1].op = "MyFoo"


def outside_asset(meta):
    meta.asset_file_def.add(filename="../../words.txt").tensor_info.name = (
        meta.signature_def["serving_default"].inputs["x"].name
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cycle, "depends on itself"),
        (recursion, "nest over"),
        (terabytes, "over 2 GB"),
        (unknown_operator, "MyFoo.*custom_ops"),
        (outside_asset, "outside"),
    ],
)
def test_a_damaged_graph_is_refused(sound, damage, message, tmp_path):
    folder = shutil.copytree(sound, tmp_path / "m")
    saved = require("tensorflow.core.protobuf.saved_model_pb2").SavedModel.FromString(
        (folder / "saved_model.pb").read_bytes()
    )
    damage(saved.meta_graphs[0])
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    with pytest.raises(quantkit.QuantkitError, match=message):
        opened(folder)


@pytest.mark.parametrize(
    "file", ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"]
)
def test_a_truncated_part_is_refused(sound, file, tmp_path):
    folder = shutil.copytree(sound, tmp_path / "m")
    (folder / file).write_bytes((folder / file).read_bytes()[:99])
    with pytest.raises(quantkit.QuantkitError, match="Cannot read"):
        inspect(folder, target="xla")


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [
        (tf.function(lambda x: x), "xla", "input_signature"),
        (traced(lambda x: tf.numpy_function(np.sin, [x], tf.float32), (4,)), "xla", "calls Python"),
        (traced(lambda x: tf.math.cumsum(x @ normal(4, 4)), (None, 4)), "stablehlo", "Cumsum.*'xla'"),
        (traced(lambda x: x @ normal(4, 4), (None, None, 4)), "stablehlo", "shape is not fixed"),
    ],
)
def test_what_cannot_be_done_is_said_before_calibration(model, target, message):
    with pytest.raises(quantkit.QuantkitError, match=message):
        inspect(model, target=target)


def test_an_asset_that_links_elsewhere_is_not_copied(sound, tmp_path):
    folder = shutil.copytree(sound, tmp_path / "m")
    (tmp_path / "words.txt").write_text("a")
    (folder / "assets" / "words.txt").symlink_to(tmp_path / "words.txt")
    with pytest.raises(quantkit.QuantkitError, match="outside"):
        opened(folder)


def test_a_folder_of_versions_points_at_the_model(sound, tmp_path):
    shutil.copytree(sound, tmp_path / "1")
    with pytest.raises(quantkit.QuantkitError, match=r"Did you mean .*1\?"):
        opened(tmp_path)

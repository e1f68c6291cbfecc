"""TensorFlow's models on their way to TFLite. Each conversion starts TensorFlow anew, so there are few."""

import numpy as np
import pytest

import quantkit
from quantkit.pipeline.opened import Opened
from quantkit.quantizer.tuning import TUNING
from tests.cli.test_cluster import local_cluster
from tests.tflite.nets import assert_close, interpreter, nodes_of, ops_of, quantize, run, run_in_micro, worst_error

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")


def draw(*shapes, count=16):
    rng = np.random.default_rng(0)
    return [tuple(rng.uniform(-1, 1, shape).astype(np.float32) for shape in shapes) for _ in range(count)]


def image_model(package):
    package.utils.set_random_seed(0)
    layers, image = package.layers, package.Input((8, 8, 3), name="image")
    x = layers.ReLU()(layers.BatchNormalization()(layers.DepthwiseConv2D(3, name="filter")(image)))
    return package.Model(image, layers.Dense(10, name="logits")(layers.Flatten()(x)))


@pytest.mark.parametrize("form", ["model.keras", "exported", "keras2.h5"])
def test_each_keras_format_converts_and_is_close(tmp_path, form):
    model = image_model(pytest.importorskip("tf_keras") if form.endswith(".h5") else keras)
    path, samples = tmp_path / form, draw((1, 8, 8, 3))
    model.export(path, verbose=False) if form == "exported" else model.save(path)
    result = quantize(path, samples)
    assert ops_of(result.model) == ["QUANTIZE", "DEPTHWISE_CONV_2D", "RESHAPE", "FULLY_CONNECTED", "DEQUANTIZE"]
    assert "/filter" in result.report.units[0].name
    expected = [[np.asarray(model(x))] for (x,) in samples]
    assert worst_error(expected, [run(result.model, sample) for sample in samples]) < 0.03


def test_workers_get_the_converted_model_and_need_no_source(tmp_path):
    image_model(keras).save(path := tmp_path / "model.keras")
    opened = Opened.of(path, "minmax", "litert", TUNING)
    with (
        opened.read(draw((1, 8, 8, 3), count=40), progress=False) as samples,
        local_cluster(n_workers=1, processes=False, protocol="tcp") as cluster,
        opened.workers(cluster.scheduler_address, progress=False) as workers,
    ):
        alone = opened.gather(None, samples, samples, None, progress=False)
        path.unlink()
        spread = opened.gather(None, samples, samples, workers, progress=False)
    assert (spread.digest, spread.samples) == (alone.digest, 40)
    ranges = [{name: (seen.low, seen.high) for name, seen in each.tensors.items()} for each in (spread, alone)]
    assert ranges[0] == ranges[1] != {}


def test_a_live_model_keeps_the_names_and_order_of_its_ports():
    keras.utils.set_random_seed(0)
    z, a = keras.Input((6,), name="z"), keras.Input((6,), name="a")
    outputs = [keras.layers.Dense(3, name=name)(x) for name, x in (("y2", z), ("y10", a), ("y1", z))]
    model = keras.Model([z, a], outputs)
    samples = [(small, 100 * large) for small, large in draw((2, 6), (2, 6))]
    result = quantize(model, samples, io="int8")
    quantized = result.model
    assert "converter shuffles" in result.report.notes[0]
    converted = interpreter(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    for details in ("get_input_details", "get_output_details"):
        ours, theirs = (
            {port["name"] for port in getattr(file, details)()} for file in (interpreter(quantized), converted)
        )
        assert ours == theirs
    listed = interpreter(quantized).get_signature_list()["serving_default"]
    numbered = {"output_0": "y2", "output_1": "y10", "output_2": "y1"}  # as TensorFlow's converter calls them
    assert (sorted(listed["inputs"]), set(listed["outputs"])) == (["a", "z"], {*numbered, *numbered.values()})
    codes = np.arange(12, dtype=np.int8).reshape(2, 6)
    answers = interpreter(quantized).get_signature_runner()(z=codes, a=codes)
    assert all(np.array_equal(answers[number], answers[name]) for number, name in numbered.items())
    expected = [list(map(np.asarray, model(list(sample)))) for sample in samples]
    assert worst_error(expected, [run(quantized, sample) for sample in samples]) < 0.03


def test_a_detector_gives_boxes_and_scores_apart():
    keras.utils.set_random_seed(0)
    layers, image = keras.layers, keras.Input((8, 8, 3), name="image")
    x = layers.Conv2D(8, 3, 2, "same", activation="silu")(image)
    level = layers.Concatenate()([layers.Conv2D(4, 1)(x) * 320, layers.Conv2D(3, 1, activation="sigmoid")(x)])
    model, samples = keras.Model(image, layers.Reshape((-1, 7), name="found")(level)), draw((1, 8, 8, 3))
    quantized = quantize(model, samples, integer_only=True, io="int8").model
    assert interpreter(quantized).get_signature_list()["serving_default"]["outputs"] == ["found_0", "found_1"]
    expected = [np.split(np.asarray(model(x)), [4], -1) for (x,) in samples]
    assert worst_error(expected, [run(quantized, sample) for sample in samples]) < 0.03


def test_a_frozen_graph_of_unknown_rank_keeps_its_fake_quantization(tmp_path):
    weights = np.random.default_rng(0).normal(size=(3, 3, 2, 4)).astype(np.float32) / 4

    @tf.function(input_signature=[tf.TensorSpec(None, name="Scope/x-1")])
    def trained(x):
        fake = tf.quantization.fake_quant_with_min_max_args
        return fake(tf.nn.conv2d(fake(x, -2, 2), fake(weights, -1, 1, narrow_range=True), 1, "SAME"), 0, 6)

    path = tmp_path / "frozen.pb"
    path.write_bytes(trained.get_concrete_function().graph.as_graph_def().SerializeToString())
    samples = draw((1, 6, 6, 2))
    quantized = quantize(path, samples).model
    assert ops_of(quantized) == ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]
    (conv,) = nodes_of(quantized, "CONV_2D")
    assert (conv.inputs[0].qparams.scale, conv.outputs[0].qparams.scale) == pytest.approx((4 / 255, 6 / 255))
    np.testing.assert_allclose(conv.inputs[1].scales.scale, 1 / 127, rtol=1e-6)
    assert worst_error([[trained(x).numpy()] for (x,) in samples], [run(quantized, s) for s in samples]) < 0.02


def test_an_operator_that_tflite_lacks_is_named():
    function = tf.function(tf.linalg.inv, input_signature=[tf.TensorSpec((3, 3))])
    with pytest.raises(quantkit.QuantkitError, match="no operator for MatrixInverse"):
        quantize(function, draw((3, 3)))


@pytest.mark.parametrize(("layer", "stateful"), [("GRU", False), ("LSTM", False), ("LSTM", True)])
def test_a_recurrent_layer_is_quantized_inside_its_loop(layer, stateful):
    keras.utils.set_random_seed(0)
    x = keras.Input(batch_shape=(1, 5, 3))
    model = keras.Model(x, getattr(keras.layers, layer)(4, stateful=stateful)(x))
    flatbuffer, samples = tf.lite.TFLiteConverter.from_keras_model(model).convert(), draw((1, 5, 3))
    result = quantize(flatbuffer, samples)
    assert "WHILE" in ops_of(result.model)
    assert {node.inputs[1].type for node in nodes_of(result.model, "FULLY_CONNECTED")} == {"INT8"}
    assert all(unit.reason for unit in result.report.units)
    assert_close(flatbuffer, result.model, samples)
    assert_close(flatbuffer, quantize(flatbuffer, samples, integer_only=True).model, samples, 0.06)


def test_micro_runs_an_embedding_and_a_recurrent_layer_that_returns_its_steps():
    keras.utils.set_random_seed(0)
    ids, layers = keras.Input(batch_shape=(1, 5), dtype="int32"), keras.layers
    model = keras.Model(ids, layers.GRU(4, return_sequences=True)(layers.Embedding(20, 4)(ids)))
    flatbuffer = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    samples = [(row,) for row in np.random.default_rng(0).integers(-20, 20, (12, 1, 5), np.int32)]
    result = quantize(flatbuffer, samples, target="tflite-micro", integer_only=True)
    assert "DYNAMIC_UPDATE_SLICE" in ops_of(result.model)
    assert worst_error([run(flatbuffer, sample) for sample in samples], run_in_micro(result.model, samples)) < 0.15


def test_recurrent_layers_with_an_open_batch_size_and_a_mixed_policy_convert(tmp_path):
    keras.utils.set_random_seed(0)
    layers, mixed = keras.layers, {"dtype": "mixed_float16"}
    over_time = layers.TimeDistributed(layers.GRU(8, **mixed), **mixed)
    model = keras.Sequential([keras.Input((2, 5, 3)), over_time, layers.LSTM(8, **mixed), layers.Dense(4, **mixed)])
    model.export(tmp_path / "model", verbose=False)
    result = quantize(tmp_path / "model", draw((4, 2, 5, 3)))
    runtime = interpreter(result.model)
    assert sorted(runtime.get_signature_list()) == ["serve", "serving_default"]
    assert runtime.get_input_details()[0]["shape_signature"].tolist() == [1, 2, 5, 3]
    assert runtime.get_output_details()[0]["dtype"] == np.float32
    assert {node.inputs[1].type for node in nodes_of(result.model, "FULLY_CONNECTED")} == {"INT8"}
    assert "float16" in result.report.notes[0] and "fixed at 1" in result.report.notes[1]
    rows = np.concatenate([x for (x,) in draw((4, 2, 5, 3), count=4)])
    expected = [[y] for y in np.asarray(model(rows), np.float32)]
    assert worst_error(expected, [run(result.model, [row[None]]) for row in rows]) < 0.05


def test_lookups_before_embeddings_keep_an_open_batch_size():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    word, code = keras.Input((1,), dtype="string", name="word"), keras.Input((1,), dtype="int64", name="code")
    words, codes = ["b", "a", "c"], [9, 10**12, -4, 77, 5]
    ids = layers.StringLookup(vocabulary=words)(word), layers.IntegerLookup(vocabulary=codes)(code)
    vectors = [layers.Flatten()(layers.Embedding(6, 8, dtype="mixed_bfloat16")(each)) for each in ids]
    model = keras.Model([word, code], layers.Dense(4)(layers.Concatenate()(vectors)))
    pairs = [(w, c) for w in [*words, "unknown"] for c in [*codes, -9, 6, 10**13]]
    batch = {"word": np.array([[w.encode()] for w, _ in pairs]), "code": np.array([[c] for _, c in pairs])}
    serve = interpreter(quantize(model, [batch]).model).get_signature_runner()
    expected = np.asarray(model([tf.constant(values) for values in batch.values()]))
    for rows in (1, len(pairs)):
        actual = serve(**{name: values[:rows] for name, values in batch.items()})["output_0"]
        np.testing.assert_allclose(actual, expected[:rows], atol=0.03 * np.ptp(expected))

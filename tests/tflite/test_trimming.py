"""Dead channels and unread pixels in a flatbuffer. tests/onnx/test_trimming.py holds the analysis to its rules."""

import numpy as np
import pytest

import quantkit
from quantkit.backends.tflite.program import Program
from tests.tflite.nets import (
    RELU,
    VALID,
    Net,
    assert_close,
    backend_of,
    nodes_of,
    quantize,
    run,
    run_in_micro,
    to_bytes,
    worst_error,
)

LIVE = np.arange(16) % 2 == 0


def half_dead(net, *shape):
    weights = net.normal(16, *shape, fan_in=np.prod(shape))
    weights[~LIVE] *= 1e-20
    return weights


def classifier():
    net = Net()
    x = net.conv(net.input((1, 6, 6, 3)), weights=half_dead(net, 3, 3, 3), activation=RELU)
    x = net.op("HARD_SWISH", net.depthwise(x, padding=VALID))
    mean = net.op("MEAN", x, [1, 2], table="Reducer", keepDims=False)
    gate = net.op("LOGISTIC", net.dense(net.dense(mean, activation=RELU), weights=half_dead(net, 8)))
    x = net.op("PRELU", net.binary("MUL", x, net.reshape(gate, 1, 1, 1, 16)), net.normal(1, 1, 16))
    y = net.conv(x, weights=half_dead(net, 1, 1, 16))
    x = net.pool("MAX_POOL_2D", net.concat(net.binary("ADD", x, y), y))
    return net, net.build(net.dense(net.reshape(x, 1, 128), 5))


def block(height, width, depthwise=False):
    net = Net()
    short = net.conv(net.input((1, height, width, 3)), 16, size=1, activation=RELU)
    x = net.conv(net.depthwise(short) if depthwise else net.conv(short, activation=RELU), 16, size=1)
    x = net.binary("ADD", x, short, fusedActivationFunction=RELU)
    return net, net.build(net.conv(x, size=1, stride=2))


def test_dead_channels_go_from_every_kind_of_layer():
    net, model = classifier()
    backend = backend_of(model)
    prepared = backend.prepared.native()
    assert_close(model, prepared, net.samples(3), share=1e-5)
    assert [node.operands[1].dims for node in nodes_of(prepared, "CONV_2D")] == [(8, 3, 3, 3), (8, 1, 1, 8)]
    assert [node.operands[1].dims for node in nodes_of(prepared, "FULLY_CONNECTED")] == [(8, 8), (8, 8), (5, 64)]
    assert backend.rewrites.trimming.channels["conv_2d0"].tolist() == np.flatnonzero(LIVE).tolist()


def test_signatures_that_share_a_layer_lose_the_same_channels():
    nets = [Net(), Net()]
    for net, unread in zip(nets, (np.arange(16) >= 4, np.arange(16) < 12), strict=True):
        x = net.dense(net.input((1, 6), name=f"x{unread[0]}"), 16, activation=RELU)
        net.returning(net.dense(x, weights=net.normal(3, 16) * ~unread))
    entries = [net.entry(f"signature{index}", index) for index, net in enumerate(nets)]
    backend = backend_of(to_bytes(Program(bodies=[net.body for net in nets], entries=entries)))
    assert [unit.output_channels for unit in backend.graph.units] == [8, 3, 8, 3]
    assert [each.tolist() for each in backend.rewrites.trimming.channels.values()] == [[0, 1, 2, 3, 12, 13, 14, 15]] * 2


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("size", [(8, 6), (7, 9)])
def test_fewer_pixels_give_the_same_answers_at_any_size(size, depthwise):
    net, model = block(*size, depthwise)
    backend = backend_of(model)
    calls = [(net.normal(1, height, width, 3),) for height, width in (size, (5, 4), (10, 11))]
    assert_close(model, backend.prepared.native(), calls, share=1e-5)
    assert len(backend.rewrites.trimming.strides) == 3


def test_the_shortcut_is_subsampled_inside_the_delegate():
    net, model = block(8, 7)
    samples = net.samples()
    result = quantize(model, samples, equalize=False)
    assert_close(model, result.model, samples[:3])
    assert all(unit.mode == "static" and "XNNPACK" in unit.kernel for unit in result.report.units)
    report = quantkit.compare(model, result.model, samples[:3], progress=False)
    assert len(report.units) == 6 and all(unit.sqnr_db > 25 for unit in report.units)


@pytest.mark.parametrize("build", [classifier, lambda: block(8, 7)])
def test_micro_runs_the_result_of_stored_statistics(build):
    net, model = build()
    samples = net.samples()
    stats = quantkit.calibrate(model, samples, target="tflite-micro", progress=False)
    result = quantkit.quantize(model, stats=stats, target="tflite-micro", progress=False)
    assert "covariances" not in " ".join(result.report.warnings)
    assert any(note.startswith(("Dead channels", "Pixels")) for note in result.report.notes)
    assert worst_error([run(model, sample) for sample in samples], run_in_micro(result.model, samples)) < 0.05

import os
import socket
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster, WorkerPlugin

import quantkit
from quantkit.backends.formats import open_backend
from quantkit.calibration import cluster
from quantkit.calibration.wishes import Detail, Wishes
from quantkit.cli import main
from quantkit.model.signature import Sample
from quantkit.targets.catalog import target_for_output
from tests.cli.small_models import images, save_classifier

SAMPLES = images(70)


def local_cluster(**options):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    return LocalCluster(threads_per_worker=1, **loopback, **options)


@pytest.fixture(scope="module")
def client():
    with local_cluster(n_workers=2) as workers, Client(workers, set_as_default=False) as client:
        yield client


@pytest.fixture
def model(tmp_path):
    return save_classifier(tmp_path / "model.onnx")


def assert_agree(spread, alone):
    assert spread.samples == alone.samples == len(SAMPLES)
    assert spread.tensors.keys() == alone.tensors.keys() != set()
    for name, tensor in alone.tensors.items():
        other = spread.tensors[name]
        assert (other.samples, other.values) == (tensor.samples, tensor.values)
        assert (other.low, other.high) == pytest.approx((tensor.low, tensor.high))
        if tensor.histogram:
            np.testing.assert_array_equal(other.histogram.counts, tensor.histogram.counts)
    assert spread.moments.keys() == alone.moments.keys() != set()
    for key, moments in alone.moments.items():
        assert spread.moments[key].count == moments.count
        for found, expected in zip(spread.moments[key].scatter, moments.scatter, strict=True):
            np.testing.assert_allclose(np.tril(found), np.tril(expected), atol=1e-4 * np.abs(expected).max())


def test_the_cluster_agrees_with_one_process(client, model):
    assert_agree(quantkit.calibrate(model, iter(SAMPLES), cluster=client), quantkit.calibrate(model, SAMPLES))


def test_a_worker_that_dies_with_a_finished_shard_costs_and_doubles_no_sample(client, model, tmp_path):
    marker = tmp_path / "died"

    class DieOnce(WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if (start, finish) == ("executing", "memory") and not marker.exists():
                marker.touch(exist_ok=False)
                os._exit(1)

    client.register_plugin(DieOnce())
    spread = quantkit.calibrate(model, SAMPLES, cluster=client)
    assert marker.exists()
    assert_agree(spread, quantkit.calibrate(model, SAMPLES))


def test_the_command_line_takes_an_address_and_relative_paths(client, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    np.save("x.npy", SAMPLES)
    line = ["quantize", "model.onnx", "--data", "x.npy", "--recipe", "minmax"]
    assert main([*line, "-o", "spread.onnx", "--cluster", client.scheduler.address]) == 0
    assert main([*line, "-o", "alone.onnx"]) == 0
    assert Path("spread.onnx").read_bytes() == Path("alone.onnx").read_bytes()


@pytest.mark.parametrize("message", ["found another model", "cannot open the model"])
def test_workers_that_have_another_model_or_none(client, model, message):
    target, theirs = target_for_output(model, None), model.with_name("theirs.onnx")
    if "another" in message:
        theirs.write_bytes(model.read_bytes().replace(b"stem", b"root"))
    backend = open_backend(quantkit.load(model), target)
    reopen = partial(open_backend, replace(quantkit.load(model), model=theirs), target)
    samples = [Sample(signature="", feeds={"x": SAMPLES[:1]}, seed=0)]
    wishes = Wishes(tensors={"x": Detail.EXTREMES}, channel_axes={"x": 1}, moments={})
    with cluster.open_cluster(client, reopen) as gather, pytest.raises(quantkit.QuantkitError, match=message):
        gather(backend, samples, wishes, False)


def test_a_cluster_without_workers(model, monkeypatch):
    monkeypatch.setattr(cluster, "NO_WORKER_SECONDS", 0)
    with local_cluster(n_workers=0) as empty, pytest.raises(quantkit.QuantkitError, match="no worker"):
        quantkit.calibrate(model, SAMPLES, cluster=empty.scheduler_address)


@pytest.mark.parametrize("listens", [False, True])
def test_a_scheduler_that_does_not_answer(model, monkeypatch, listens):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.5)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        with pytest.raises(quantkit.QuantkitError, match=r"No Dask scheduler answers at 127\.0\.0\.1"):
            quantkit.calibrate(model, SAMPLES, cluster=f"127.0.0.1:{silent.getsockname()[1]}")


def test_without_the_extra_only_a_cluster_is_refused(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert quantkit.calibrate(model, SAMPLES).samples == len(SAMPLES)
    with pytest.raises(quantkit.QuantkitError, match="'cluster' extra"):
        quantkit.calibrate(model, SAMPLES, cluster=object())

"""Times calibration without a cluster, with one Dask worker and with two. Each stands for a machine of one core."""

import argparse
import math
import operator
import os
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from distributed import Client, LocalCluster

import quantkit
from benchmarks.graphs import conv_chain, noise
from benchmarks.markdown import print_machine, print_table
from benchmarks.workspace import folder, save_samples
from quantkit.data.shards import shard_length

MAP = (1, 128, 28, 28)
LAYERS = 16  # 1.8 billion multiplications a sample, and 85 MB of covariances
COUNTS = (16, 128, 512)
TIMES = ("Samples", "No cluster, s", "One worker, s", "Two workers, s", "Two against one", "Two against no cluster")
CPU = ("Samples", "Shards", "No cluster, CPU s", "Both workers, CPU s", "Client and scheduler, CPU s")


def pin(cores: Collection[int]) -> None:
    """Holds all threads of this process to these cores."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


@contextmanager
def pinned(core: int) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    pin([core])
    try:
        yield
    finally:
        pin(allowed)


@contextmanager
def workers_on(cores: Sequence[int]) -> Iterator[Client]:
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=len(cores), threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
        for worker, core in zip(client.nthreads(), cores, strict=True):
            client.run(pin, [core], workers=[worker])
        yield client


class Spent(NamedTuple):
    seconds: float
    cpu_here: float  # with the scheduler, which runs in this process
    cpu_of_workers: float


def spent(model: Path, data: Path, counts: Sequence[int], client: Client | None) -> list[Spent]:
    def clocks() -> tuple[float, float, float]:
        return time.perf_counter(), time.process_time(), sum(client.run(time.process_time).values()) if client else 0

    def timed(count: int) -> Spent:
        before = clocks()
        quantkit.calibrate(model, data, count=count, cluster=client, progress=False)
        return Spent(*map(operator.sub, clocks(), before))

    timed(min(32, max(counts)))  # two shards, so that each process has imported what it needs
    return [timed(count) for count in counts]


def measure(model: Path, data: Path, counts: Sequence[int]) -> list[list[Spent]]:
    """For no cluster, one worker and two."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    with pinned(cores[0]):
        columns = [spent(model, data, counts, None)]
    for workers in (1, 2):
        with workers_on(cores[:workers]) as client:
            columns.append(spent(model, data, counts, client))
    return columns


def _times(count: int, alone: Spent, one: Spent, two: Spent) -> Sequence[object]:
    gains = (f"{each.seconds / two.seconds:.2f}x" for each in (one, alone))
    return count, *(f"{each.seconds:.1f}" for each in (alone, one, two)), *gains


def _cpu(count: int, alone: Spent, _: Spent, two: Spent) -> Sequence[object]:
    shards = math.ceil(count / shard_length(count))
    return count, shards, *(f"{each:.1f}" for each in (alone.cpu_here, two.cpu_of_workers, two.cpu_here))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="in place of the made-up chain of convolutions; it needs --data")
    parser.add_argument("--data", type=Path, help="a folder or file of samples")
    parser.add_argument("--counts", nargs="+", type=int, default=COUNTS, help="of the samples to calibrate on")
    options = parser.parse_args()
    if bool(options.model) != bool(options.data):
        parser.error("Give both --model and --data, or neither.")
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        parser.error("This needs Linux and two cores.")
    print_machine("onnxruntime", "distributed")
    with tempfile.TemporaryDirectory(dir=folder()) as home:
        model = options.model or conv_chain(Path(home, "float.onnx"), LAYERS, MAP)
        data = options.data or save_samples(noise(MAP, max(options.counts)), Path(home, "samples"))
        columns = measure(model, data, options.counts)
    print_table(TIMES, map(_times, options.counts, *columns))
    print_table(CPU, map(_cpu, options.counts, *columns))


if __name__ == "__main__":
    main()

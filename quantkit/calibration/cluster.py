"""Spreads calibration over a Dask cluster. Each task turns one shard into `Stats`, and the client merges them.

A task has no effect but its result, and each result is merged once. So a shard that Dask runs again, after its worker
has died, still counts once.
"""

import asyncio
import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm

from quantkit.calibration.runner import gather
from quantkit.calibration.stats import Stats
from quantkit.calibration.wishes import Wishes
from quantkit.errors import QuantkitError, missing_extra
from quantkit.model.backend import Backend
from quantkit.model.signature import Sample

Gather = Callable[[Backend, Sequence[Sample], Wishes, bool], Stats]
CONNECT_SECONDS = 10.0
NO_WORKER_SECONDS = 120.0  # long enough for an adaptive cluster to start one
SHARD_SAMPLES = 16  # at least, since each shard opens the model anew
SHARD_COUNT = 256  # at most, unless the shards would grow too large
SHARD_BYTES = 2**28
SHARDS_AHEAD = 2  # for each worker


@contextmanager
def open_cluster(cluster: object, reopen: Callable[[], Backend]) -> Iterator[Gather]:
    """Yields `gather`, run on the cluster if one is given. Workers call `reopen`, which must pickle, for the model."""
    if cluster is None:
        yield gather
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise missing_extra("cluster", "Calibrating on a cluster") from error
    if isinstance(cluster, Client):
        yield partial(_gather_on, cluster, reopen)
        return
    if not isinstance(cluster, str) or not cluster.strip():
        raise QuantkitError(f"{cluster!r} is not a cluster. Give a distributed.Client or a Dask scheduler's address.")
    try:
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
            thread.submit(asyncio.run, _greet(cluster)).result()
        client = Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
    except Exception as error:  # each transport has its own
        raise QuantkitError(
            f"No Dask scheduler answers at {cluster} ({str(error) or 'timed out'}). "
            "Start one with `dask scheduler`, and give the address that it prints."
        ) from error
    with client:
        yield partial(_gather_on, client, reopen)


async def _greet(address: str) -> None:
    """Client's own timeout ends with the connection. It would wait for ever on a port that accepts and stays silent."""
    from distributed import Security, rpc

    async with (
        asyncio.timeout(CONNECT_SECONDS),
        rpc(address, connection_args=Security().get_connection_args("client")) as peer,
    ):
        if (kind := (await peer.identity())["type"]) != "Scheduler":
            raise ValueError(f"a {kind} does")


def _gather_on(
    client: Any,
    reopen: Callable[[], Backend],
    backend: Backend,
    samples: Sequence[Sample],
    wishes: Wishes,
    progress: bool,
) -> Stats:
    if not (wishes.tensors or wishes.moments):
        return gather(backend, samples, wishes, progress)
    tasks = (partial(_gather_shard, reopen, backend.digest, shard, wishes) for shard in _shards(samples))
    total = Stats(digest=backend.digest)
    hidden = None if progress else True
    try:
        with tqdm(desc="Calibrating", total=len(samples), unit="sample", leave=False, disable=hidden) as bar:
            for part in _in_order(client, tasks):
                total = total.merge(part)
                bar.update(part.samples)
    except QuantkitError:
        raise
    except Exception as error:  # Dask hands on whatever a worker, the scheduler or the network raised
        raise QuantkitError(
            f"Calibration on the cluster failed: {type(error).__name__}: {error}. Check that the scheduler is up, "
            "and that each worker has enough memory and the same quantkit with the same extras."
        ) from error
    return total


def _shards(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    """Shards depend on the samples alone, so that the result is the same on any number of workers."""
    length = max(SHARD_SAMPLES, math.ceil(len(samples) / SHARD_COUNT))
    shard: list[Sample] = []
    size = 0
    for sample in samples:
        shard.append(sample)
        size += sum(array.nbytes for array in sample.feeds.values())
        if len(shard) == length or size >= SHARD_BYTES:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard


def _in_order(client: Any, tasks: Iterator[Callable[[], Stats]]) -> Iterator[Stats]:
    """Keeps only a few tasks under way, so that memory stays flat on the client and on the scheduler."""
    waiting: deque[Any] = deque()
    try:
        for task in tasks:
            # The samples travel inside the task: scattered data would be lost with the worker that held it.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                waiting.append(client.submit(task, pure=False))
            while len(waiting) > SHARDS_AHEAD * len(client.nthreads()):
                yield _result(client, waiting.popleft())
        while waiting:
            yield _result(client, waiting.popleft())
    finally:
        for future in waiting:
            future.release()


def _result(client: Any, future: Any) -> Stats:
    last_seen = time.monotonic()
    while True:
        try:
            stats: Stats = future.result(timeout=1)
        except TimeoutError:
            if future.status == "error":
                raise
        else:
            return stats
        if client.nthreads():
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > NO_WORKER_SECONDS:
            raise QuantkitError(
                f"The cluster has had no worker for {NO_WORKER_SECONDS:g} s. Start some with `dask worker ADDRESS`."
            )


def _gather_shard(reopen: Callable[[], Backend], digest: str, shard: Sequence[Sample], wishes: Wishes) -> Stats:
    advice = "Put the same model at the same path on each machine."
    try:
        backend = reopen()
    except QuantkitError as error:
        raise type(error)(f"A worker cannot open the model. {advice} It says: {error}") from error
    if backend.digest != digest:
        raise QuantkitError(f"A worker found another model at the model's path. {advice}")
    return gather(backend, shard, wishes, False)

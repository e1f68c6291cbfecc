"""Reaches a Dask scheduler and runs tasks on it, with an error in place of each endless wait."""

import asyncio
import concurrent.futures
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from quantkit.errors import QuantkitError, missing_extra
from quantkit.process import warnings_ignored

CONNECT_SECONDS = 10.0
SILENT_SECONDS = 30.0  # as long as Dask waits before it calls a connection dead
NO_WORKER_SECONDS = 120.0  # long enough for an adaptive cluster to start one
DOWNLOAD_SECONDS = 1800.0  # for one result, which can hold a gigabyte of covariances
TASK_SECONDS = 7200.0  # for one shard, which holds a few thousand samples at most
TASKS_AHEAD = 2  # for each worker
_POLL_SECONDS = 1.0
_Found = TypeVar("_Found")


@contextmanager
def connect(cluster: object) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError as error:
        raise missing_extra("cluster", "Calibrating on a cluster") from error
    if isinstance(cluster, Client):
        if cluster.asynchronous or cluster.status in ("closing", "closed"):
            raise QuantkitError("This Dask client is closed or asynchronous. Give the scheduler's address instead.")
        with _failures():
            _workers(cluster)
        yield cluster
        return
    if not isinstance(cluster, str) or not cluster.strip():
        raise QuantkitError(f"{cluster!r} is not a cluster. Give a distributed.Client or a Dask scheduler's address.")
    try:
        _within(CONNECT_SECONDS, lambda: asyncio.run(_greet(cluster)))
        client = _within(SILENT_SECONDS, lambda: Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False))
    except Exception as error:  # each transport has its own
        raise QuantkitError(
            f"No Dask scheduler answers at {cluster} ({str(error) or 'timed out'}). "
            "Start one with `dask scheduler`, and give the address that it prints."
        ) from error
    try:
        yield client
    finally:
        with suppress(OSError):  # a scheduler that no longer answers changes neither the result nor the error
            client.close(timeout=2 * _POLL_SECONDS)


def _within(seconds: float, call: Callable[[], _Found]) -> _Found:
    """In a thread that can be left behind. A notebook's own thread already runs an event loop, too."""
    outcome: concurrent.futures.Future[_Found] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(seconds)


async def _greet(address: str) -> None:
    """Client's own timeout ends with the connection. It would wait for ever on a port that accepts and stays silent."""
    from distributed import Security, rpc

    async with (
        asyncio.timeout(CONNECT_SECONDS),
        rpc(address, connection_args=Security().get_connection_args("client")) as peer,
    ):
        identity = await peer.identity()
        if identity["type"] != "Scheduler":
            raise ValueError(f"a {identity['type']} does")


def run_in_order(client: Any, tasks: Iterable[Callable[[], _Found]]) -> Iterator[_Found]:
    """Keeps only a few tasks under way, so that memory stays flat on the client and on the scheduler."""
    waiting: deque[Any] = deque()
    try:
        with _failures():
            for task in tasks:
                # Samples travel inside the task: scattered data would be lost with the worker that held it.
                with warnings_ignored("Sending large graph"):
                    waiting.append(client.submit(task, pure=False))
                while len(waiting) > TASKS_AHEAD * _workers(client):
                    yield _first_result(client, waiting)
            while waiting:
                yield _first_result(client, waiting)
    finally:
        for future in waiting:
            future.release()


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except QuantkitError:
        raise
    except (Exception, asyncio.CancelledError) as error:  # whatever a worker, the scheduler or the network raised
        raise QuantkitError(
            f"Calibration on the cluster failed: {type(error).__name__}: {error}. Check that the scheduler is up, "
            "and that each worker has enough memory and the same quantkit with the same extras."
        ) from error


def _workers(client: Any) -> int:
    """How many take tasks. One that is short of memory pauses, and may never go on."""
    try:
        identity = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=SILENT_SECONDS)
    except TimeoutError as error:
        raise QuantkitError(
            f"The Dask scheduler has not answered for {SILENT_SECONDS:g} s. Check that it runs and can be reached."
        ) from error
    return sum(worker["status"] == "running" for worker in identity["workers"].values())


def _first_result(client: Any, waiting: deque[Any]) -> Any:
    """Asks for it once, and watches the cluster meanwhile. A timeout on `result` would also cut the download short."""
    future = waiting[0]
    fetch = asyncio.run_coroutine_threadsafe(client.gather(future, asynchronous=True), client.loop.asyncio_loop)
    start = last_worker = last_unfinished = time.monotonic()
    try:
        while not (concurrent.futures.wait([fetch], _POLL_SECONDS).done or fetch.cancelled()):
            now = time.monotonic()
            if _workers(client) or future.done():
                last_worker = now
            if not future.done():
                last_unfinished = now
            _check_patience(now - last_worker, now - last_unfinished, last_unfinished - start)
        waiting.popleft()
        return fetch.result()
    finally:
        fetch.cancel()


def _check_patience(without_workers: float, downloading: float, computing: float) -> None:
    if without_workers > NO_WORKER_SECONDS:
        raise QuantkitError(
            f"The cluster has had no worker that takes tasks for {NO_WORKER_SECONDS:g} s. "
            "Start some with `dask worker ADDRESS`, or give more memory to those that have paused."
        )
    if downloading > DOWNLOAD_SECONDS:
        raise QuantkitError(
            f"A shard's statistics did not arrive in {DOWNLOAD_SECONDS:g} s. Check the link to the scheduler."
        )
    if computing > TASK_SECONDS:
        raise QuantkitError(
            f"The cluster did not finish a shard in {TASK_SECONDS:g} s. Check that its workers are free, and that the "
            "model's loops end, or calibrate the data in parts."
        )

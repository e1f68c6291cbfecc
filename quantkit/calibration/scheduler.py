"""Reaches a Dask scheduler and runs tasks on it, with an error in place of each endless wait."""

import asyncio
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from quantkit.errors import QuantkitError, missing_extra

CONNECT_SECONDS = 10.0
NO_WORKER_SECONDS = 120.0  # long enough for an adaptive cluster to start one
TASKS_AHEAD = 2  # for each worker
_Found = TypeVar("_Found")


@contextmanager
def connect(cluster: object) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError as error:
        raise missing_extra("cluster", "Calibrating on a cluster") from error
    if isinstance(cluster, Client):
        yield cluster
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
        yield client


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
        for task in tasks:
            # Samples travel inside the task: scattered data would be lost with the worker that held it.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                waiting.append(client.submit(task, pure=False))
            while len(waiting) > TASKS_AHEAD * len(client.nthreads()):
                yield _result(client, waiting.popleft())
        while waiting:
            yield _result(client, waiting.popleft())
    except QuantkitError:
        raise
    except Exception as error:  # Dask hands on whatever a worker, the scheduler or the network raised
        raise QuantkitError(
            f"Calibration on the cluster failed: {type(error).__name__}: {error}. Check that the scheduler is up, "
            "and that each worker has enough memory and the same quantkit with the same extras."
        ) from error
    finally:
        for future in waiting:
            future.release()


def _result(client: Any, future: Any) -> Any:
    last_seen = time.monotonic()
    while True:
        try:
            return future.result(timeout=1)
        except TimeoutError:
            if future.status == "error":
                raise
        if client.nthreads():
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > NO_WORKER_SECONDS:
            raise QuantkitError(
                f"The cluster has had no worker for {NO_WORKER_SECONDS:g} s. Start some with `dask worker ADDRESS`."
            )

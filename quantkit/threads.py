"""Spreads work over the cores. Results come in the order of their items, so the number of cores changes no byte."""

import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Generic, TypeVar

from quantkit.memory import trim_heap
from quantkit.process import one_blas_thread

_MOST_LANES = 4  # more would only wait for the thread that takes their results
_LEAST_BYTES = 1 << 20  # a smaller item is mostly Python, of which two threads cannot run more than one
_MOST_BYTES = 384 << 20  # of all the items that are under way
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_sharers: ContextVar[int] = ContextVar("calls that share the cores", default=1)


def cores() -> int:
    """Those that this process may use, or each call's share of them."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(allowed // _sharers.get(), 1)


def limit_on_threads() -> int | None:
    """For a runtime's session. None where it has the whole machine, whose cores the runtime knows best."""
    return cores() if cores() < (os.cpu_count() or 1) else None


@contextmanager
def sharing_cores(lanes: int) -> Iterator[None]:
    """A session that is opened within will get so many calls at once."""
    token = _sharers.set(_sharers.get() * lanes)
    try:
        yield
    finally:
        _sharers.reset(token)


def lanes_for(item_bytes: float) -> int:
    """How many items to work on at once, if each takes about so much memory."""
    if item_bytes < _LEAST_BYTES:
        return 1
    return max(min(cores(), _MOST_LANES, int(_MOST_BYTES // item_bytes)), 1)


def in_order(
    function: Callable[[_Item], _Result], items: Iterable[_Item], lanes: int
) -> Generator[_Result, None, None]:
    """Like `map`, with the next `lanes` items under way in other threads. Closing it waits for those."""
    if lanes == 1:
        yield from map(function, items)
        return
    under_way: deque[_Task[_Item, _Result]] = deque()
    trim_heap()  # each thread has a heap of its own, and cannot use what is free in another
    with _joined(under_way):
        for item in items:
            done = [_first_result(under_way)] if len(under_way) == lanes else []
            under_way.append(_Task(function, item))
            yield from done
        while under_way:
            yield _first_result(under_way)
    trim_heap()


def for_each(function: Callable[[_Item], object], items: Iterable[_Item], lanes: int) -> None:
    """Each lane takes the next item when it is free, so items of unlike sizes keep all busy. A failure stops them."""
    waiting, lock = enumerate(items), threading.Lock()
    failures: dict[int, BaseException] = {}

    def work(_: object = None) -> None:
        while not failures:
            number = -1  # for a failure between two items, such as an interrupt
            try:
                with lock:
                    taken = next(waiting, None)
                if taken is None:
                    return
                number, item = taken
                function(item)
            except BaseException as error:
                failures[number] = error

    helpers: list[_Task[None, None]] = []
    with _joined(helpers):
        helpers.extend(_Task(work, None) for _ in range(lanes - 1))
        work()
    if failures:  # the one that a single lane would have met, unless the user has interrupted
        raise min(failures.items(), key=lambda each: (isinstance(each[1], Exception), each[0]))[1]


@contextmanager
def in_background(lanes: int) -> Iterator[Callable[[Callable[[], object]], None]]:
    """Gives a function that starts work as soon as the work before it has ended. All of it ends with the block."""
    under_way: deque[_Task[Callable[[], object], object]] = deque()

    def start(work: Callable[[], object]) -> None:
        if under_way:
            _first_result(under_way)
        under_way.append(_Task(operator.call, work))

    with _joined(under_way):
        yield start if lanes > 1 else _at_once
        if under_way:
            _first_result(under_way)
            trim_heap()


def _at_once(work: Callable[[], object]) -> None:
    work()


class _Task(threading.Thread, Generic[_Item, _Result]):
    """Python's own pools refuse work once the main thread has ended, and a user's thread may outlive that."""

    result: _Result
    error: BaseException | None = None

    def __init__(self, function: Callable[[_Item], _Result], item: _Item) -> None:
        super().__init__(target=copy_context().run, args=(self._work, function, item), name="quantkit")
        self._ended = threading.Event()
        self.start()

    def wait(self) -> None:
        self._ended.wait()  # an interrupt inside `join` would mark the thread as ended while it runs
        self.join()

    def _work(self, function: Callable[[_Item], _Result], item: _Item) -> None:
        try:
            with one_blas_thread():
                self.result = function(item)
        except BaseException as error:
            self.error = error
        finally:
            self._ended.set()


@contextmanager
def _joined(tasks: Iterable[_Task[_Item, _Result]]) -> Iterator[None]:
    """No thread outlives what it works on, such as a session."""
    try:
        yield
    finally:
        for task in tasks:
            task.wait()


def _first_result(under_way: deque[_Task[_Item, _Result]]) -> _Result:
    under_way[0].wait()  # it stays listed until then, so that an interrupt waits for it too
    task = under_way.popleft()
    if task.error:
        raise task.error
    return task.result

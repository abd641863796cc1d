"""Running tiles, or whole files, on all cores."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from threading import Condition, Event, get_ident
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from convcli import forks
from convcli.engine.arrays import Scratch
from convcli.engine.blas import single_threaded_blas

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

Item = TypeVar("Item")
Progress = Callable[[int, int], None]
_Outcome = tuple[Any, Exception | None]

WORKING_BYTES = 128 * 2**20
_MOST_THREADS = 256
_KEPT_SCRATCH_BYTES = 64 * 2**20  # in all, between calls: fresh memory is slow to touch
_idle_scratch: dict[tuple[int, int], Scratch] = {}

_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)
_depth: ContextVar[int] = ContextVar("depth", default=0)
_stops: ContextVar[tuple[Event, ...]] = ContextVar("stops", default=())
"""One for each parallel run that this work is part of."""


@contextmanager
def using(threads: int | None = None, progress: Progress | None = None) -> Iterator[None]:
    """Limit the threads of the work inside, and tell `progress` how many of its items are done."""
    tokens = _threads.set(threads), _progress.set(progress)
    try:
        yield
    finally:
        _threads.reset(tokens[0])
        _progress.reset(tokens[1])


def available_threads() -> int:
    if threads := _threads.get():
        return threads
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run(
    items: Sequence[Item],
    work: Callable[[Item, Scratch], Any],
    collect: Callable[[Any], None] | None = None,
    worker_bytes: int = 1,
) -> None:
    """Do `work` for every item. `collect` gets the results one at a time, in the items' order.

    `worker_bytes` is the memory that one worker needs: it caps their number.
    """
    threads, progress, count = available_threads(), _progress.get(), len(items)
    size = max(1, min(threads, count, WORKING_BYTES // worker_bytes))

    def attempt(item: Item) -> Any:
        if any(stop.is_set() for stop in _stops.get()):
            raise KeyboardInterrupt
        with using(threads // size, progress if count == 1 else None), _borrowed_scratch() as scratch:
            return work(item, scratch)

    def deliver(number: int, result: Any) -> None:
        if collect:
            collect(result)
        if progress:
            progress(number + 1, count)

    # NaN and infinity are values here, not events.
    with single_threaded_blas(), np.errstate(all="ignore"):
        if size == 1:
            for number, item in enumerate(items):
                deliver(number, attempt(item))
        else:
            _side_by_side(lambda number: attempt(items[number]), deliver, count, size)


def prepare(items: Sequence[Item], work: Callable[[Item, Scratch], None], share: bool = True) -> None:
    """A short step before the real work, which is no progress to show."""
    with using(available_threads() if share else 1):
        run(items, work)


def _side_by_side(attempt: Callable[[int], Any], deliver: Callable[[int, Any], None], count: int, size: int) -> None:
    """The caller works too. Whoever finishes the item whose turn it is delivers it, and those that waited for it."""
    stop, turn = Event(), Condition()
    numbers, delivered = iter(range(count)), 0
    finished: dict[int, _Outcome] = {}

    def serve() -> None:
        nonlocal delivered
        _stops.set((*_stops.get(), stop))
        try:
            for number in numbers:
                with turn:  # Results wait in memory for their turn, so no worker may run far ahead.
                    while number > delivered + 2 * size and not stop.is_set():
                        turn.wait()
                if stop.is_set():
                    return
                outcome = _outcome(attempt, number)
                with turn:
                    finished[number] = outcome
                    while delivered in finished:
                        result, failure = finished.pop(delivered)
                        if failure:
                            raise failure
                        deliver(delivered, result)
                        delivered += 1
                    turn.notify_all()
        except BaseException as error:
            failures.append(error)
            end()

    def end() -> None:
        stop.set()
        with turn:
            turn.notify_all()

    failures: list[BaseException] = []
    helpers = [_pool().submit(copy_context().run, serve) for _ in range(size - 1)]
    try:
        copy_context().run(serve)
        _wait_for(helpers)
    except BaseException:
        end()
        _wait_for(helpers)
        raise
    if failures:
        raise failures[0]


def _outcome(attempt: Callable[[int], Any], number: int) -> _Outcome:
    """An error waits for its turn too, so that the same one is raised whatever the threads."""
    try:
        return attempt(number), None
    except Exception as error:
        return None, error


def _wait_for(helpers: list["Future[None]"]) -> None:
    for helper in helpers:
        if not helper.cancel():
            helper.result()


@cache
def _pool() -> "ThreadPoolExecutor":
    """Its threads start as they are needed, and stay: starting one costs as much as a small tile."""
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(_MOST_THREADS)
    forks.before_next.extend([pool.shutdown, _pool.cache_clear])
    return pool


@contextmanager
def _borrowed_scratch() -> Iterator[Scratch]:
    """A thread gets back the buffers that it had at this depth of runs, which are still in its core's cache."""
    owner = get_ident(), _depth.get()
    scratch, token = _idle_scratch.pop(owner, None) or Scratch(), _depth.set(owner[1] + 1)
    try:
        yield scratch
    finally:
        _depth.reset(token)
    if 0 < scratch.nbytes <= _KEPT_SCRATCH_BYTES:
        _idle_scratch[owner] = scratch
        idle = _idle_scratch.copy()
        while sum(each.nbytes for each in idle.values()) > _KEPT_SCRATCH_BYTES:
            del idle[oldest := next(iter(idle))]
            _idle_scratch.pop(oldest, None)

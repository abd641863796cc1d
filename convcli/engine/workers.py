"""Running tiles, or whole files, on all cores."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar, copy_context
from threading import Event
from typing import Any, TypeVar

import numpy as np

from convcli.engine.arrays import Scratch
from convcli.engine.blas import single_threaded_blas

Item = TypeVar("Item")
Progress = Callable[[int, int], None]

WORKING_BYTES = 128 * 2**20
_KEPT_SCRATCH_BYTES = 64 * 2**20  # in all, between calls: fresh memory is slow to touch
_idle_scratch: list[Scratch] = []

_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)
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

    results = (attempt(item) for item in items) if size == 1 else _side_by_side(attempt, items, size)
    # NaN and infinity are values here, not events.
    with single_threaded_blas(), np.errstate(all="ignore"), closing(results):
        for done, result in enumerate(results, 1):
            if collect:
                collect(result)
            if progress:
                progress(done, count)


def _side_by_side(attempt: Callable[[Item], Any], items: Sequence[Item], size: int) -> Generator[Any, None, None]:
    from concurrent.futures import Future, ThreadPoolExecutor

    stop, context = Event(), copy_context()
    context.run(_stops.set, (*_stops.get(), stop))
    pending: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(size) as pool:
        try:
            for item in items:
                pending.append(pool.submit(context.copy().run, attempt, item))
                if len(pending) > 2 * size:  # Results wait in memory for their turn.
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            stop.set()


@contextmanager
def _borrowed_scratch() -> Iterator[Scratch]:
    try:
        scratch = _idle_scratch.pop()
    except IndexError:
        scratch = Scratch()
    yield scratch
    if 0 < scratch.nbytes <= _KEPT_SCRATCH_BYTES - sum(idle.nbytes for idle in tuple(_idle_scratch)):
        _idle_scratch.append(scratch)

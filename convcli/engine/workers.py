"""Running tiles, or whole files, on all cores.

Ctrl-C can arrive between any two steps of Python code. `Condition`, `Event` and `ThreadPoolExecutor` are written in
Python, so Ctrl-C can leave them locked for ever. The threads here therefore share only locks and `SimpleQueue`s, which
are written in C.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from threading import RLock, Thread, get_ident
from typing import Any

import numpy as np

from convcli import forks
from convcli.engine.arrays import Scratch
from convcli.engine.blas import with_single_threaded_blas

Progress = Callable[[int, int], None]
"""Receives the number of finished items and the number of all items."""
_Outcome = tuple[Any, Exception | None]

CORES = os.process_cpu_count() or 1
WORKING_BYTES = 128 * 2**20  # for all workers together
_MAX_THREADS = 256
_KEPT_SCRATCH_BYTES = 64 * 2**20  # in total. Buffers are kept between calls, as fresh memory is slow to touch.
_idle_scratch: dict[tuple[int, int], Scratch] = {}
"""The kept buffers, by thread and by how deeply the call of `run` was nested."""

_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)
_depth: ContextVar[int] = ContextVar("depth", default=0)
_failures: ContextVar[tuple[list[BaseException], ...]] = ContextVar("failures", default=())
"""A list for each parallel run that this work is part of. The work stops as soon as one of them holds an error."""


@contextmanager
def using(threads: int | None = None, progress: Progress | None = None) -> Iterator[None]:
    """Limit the number of threads inside the block, and report finished items to `progress`."""
    tokens = _threads.set(threads), _progress.set(progress)
    try:
        yield
    finally:
        _threads.reset(tokens[0])
        _progress.reset(tokens[1])


def available_threads() -> int:
    return _threads.get() or CORES


def progress() -> Progress | None:
    """Return the function that finished work is reported to, if there is one."""
    return _progress.get()


def in_background(task: Callable[[], None], thread_limit: int) -> None:
    """Hand a short task to a helper thread, without waiting. It is dropped if `thread_limit` of them are busy."""
    if _Helper.idle or len(_Helper.started) < thread_limit:
        _Helper.take().tasks.put(task)


def run[Item](
    items: Sequence[Item],
    work: Callable[[Item, Scratch], Any],
    collect: Callable[[Any], None] | None = None,
    worker_bytes: int = 1,
) -> None:
    """Call `work` for every item, in parallel. `collect` gets the results one at a time, in the items' order.

    `worker_bytes` is the memory that one worker needs. It limits the number of workers.
    """
    threads = available_threads()
    report = progress()
    count = len(items)
    worker_count = max(1, min(threads, count, _MAX_THREADS, WORKING_BYTES // worker_bytes))

    def attempt(item: Item) -> Any:
        if any(_failures.get()):
            raise KeyboardInterrupt
        with using(threads // worker_count, report if count == 1 else None), _borrowed_scratch() as scratch:
            return work(item, scratch)

    def deliver(number: int, result: Any) -> None:
        if collect:
            collect(result)
        if report:
            report(number + 1, count)

    @np.errstate(all="ignore")  # NaN and infinity are ordinary results here, and need no warning.
    def run_all() -> None:
        if worker_count == 1:
            for number, item in enumerate(items):
                deliver(number, attempt(item))
        else:
            _run_in_parallel(lambda number: attempt(items[number]), deliver, count, worker_count)

    with_single_threaded_blas(run_all)


def prepare[Item](items: Sequence[Item], work: Callable[[Item, Scratch], None]) -> None:
    """Run a short step before the real work, without reporting progress."""
    with using(available_threads()):
        run(items, work)


def _run_in_parallel(
    attempt: Callable[[int], Any], deliver: Callable[[int, Any], None], count: int, worker_count: int
) -> None:
    """Call `attempt` for each number below `count` on several threads, and `deliver` the results in order.

    The calling thread is one of the workers. The thread that finishes the next item in order delivers its result, and
    also any later results that were waiting for it.
    """
    numbers = iter(range(count))
    delivered = 0
    delivering = RLock()
    finished: dict[int, _Outcome] = {}
    failures: list[BaseException] = []
    # Results wait in memory for their turn, so no worker may run far ahead. An item holds a ticket until delivery.
    tickets: SimpleQueue[None] = SimpleQueue()
    for _ in range(2 * worker_count + 1):
        tickets.put(None)

    def finish(number: int, outcome: _Outcome) -> None:
        nonlocal delivered
        finished[number] = outcome
        while delivered in finished:
            result, failure = finished.pop(delivered)
            if failure:
                raise failure
            deliver(delivered, result)
            delivered += 1
            tickets.put(None)

    def serve() -> None:
        _failures.set((*_failures.get(), failures))
        try:
            while True:
                tickets.get()
                number = next(numbers, None)
                if failures or number is None:
                    return
                forks.with_lock(delivering, partial(finish, number, _outcome(attempt, number)))
        except BaseException as error:
            failures.append(error)
        finally:
            tickets.put(None)  # This wakes the next worker, which then ends too.

    helper_locks = [RLock() for _ in range(worker_count - 1)]
    try:
        for busy in helper_locks:
            _Helper.take().tasks.put(partial(copy_context().run, forks.with_lock, busy, serve))
        copy_context().run(serve)
        _wait_for(helper_locks)
    except BaseException as error:
        failures.append(error)
        tickets.put(None)
        _wait_for(helper_locks)
    if failures:
        raise failures[0]


def _wait_for(helper_locks: list[RLock]) -> None:
    """Wait until the helpers have finished.

    A helper holds its lock while it works. One that has not started yet will find nothing to do.
    """
    for lock in helper_locks:
        forks.with_lock(lock, lambda: None)


def _outcome(attempt: Callable[[int], Any], number: int) -> _Outcome:
    """Return an item's result or its error. Errors are delivered in order too, so the same one is always raised."""
    try:
        return attempt(number), None
    except Exception as error:
        return None, error


class _Helper(Thread):
    """A thread that waits for tasks. It is kept, because starting one costs as much as a small tile."""

    started: list[_Helper] = []
    idle: list[_Helper] = []

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    @classmethod
    def take(cls) -> _Helper:
        """Return an idle helper, or start a new one."""
        try:
            return cls.idle.pop()
        except IndexError:
            helper = cls()
        try:
            helper.start()
        except RuntimeError as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # `start` waits on an Event, which Ctrl-C can break.
                raise KeyboardInterrupt from None
            raise
        cls.started.append(helper)
        return helper

    @classmethod
    def end_all(cls) -> None:
        while cls.started:
            helper = cls.started.pop()
            helper.tasks.put(None)
            helper.join(timeout=1)
        cls.idle.clear()

    def run(self) -> None:
        for task in iter(self.tasks.get, None):
            task()
            del task  # It holds the caller's arrays.
            self.idle.append(self)


forks.before_each.append(_Helper.end_all)


@contextmanager
def _borrowed_scratch() -> Iterator[Scratch]:
    """Lend a thread the buffers that it last used at this depth of nesting, which are still in its core's cache."""
    owner = (get_ident(), _depth.get())
    scratch = _idle_scratch.pop(owner, None) or Scratch()
    token = _depth.set(owner[1] + 1)
    try:
        yield scratch
    finally:
        _depth.reset(token)
    if 0 < scratch.nbytes <= _KEPT_SCRATCH_BYTES:
        _idle_scratch[owner] = scratch
        idle = _idle_scratch.copy()
        while sum(buffers.nbytes for buffers in idle.values()) > _KEPT_SCRATCH_BYTES:
            oldest = next(iter(idle))
            del idle[oldest]
            _idle_scratch.pop(oldest, None)

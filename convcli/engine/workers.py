"""Running tiles, or whole files, on all cores."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from convcli.engine.arrays import Scratch
from convcli.engine.blas import single_threaded_blas

Item = TypeVar("Item")
Progress = Callable[[int, int], None]

WORKING_BYTES = 128 * 2**20
_KEPT_SCRATCH_BYTES = 64 * 2**20  # in all, between calls: fresh memory is slow to touch
_idle_scratch: list[Scratch] = []


class _Settings(NamedTuple):
    threads: int | None = None
    progress: Progress | None = None
    crew: "_Crew[Any] | None" = None


_settings = ContextVar("settings", default=_Settings())  # noqa: B039 - a tuple cannot change


@contextmanager
def using(threads: int | None = None, progress: Progress | None = None) -> Iterator[None]:
    """Limit the threads of the work inside, and tell `progress` how many of its items are done."""
    token = _settings.set(_Settings(threads, progress))
    try:
        yield
    finally:
        _settings.reset(token)


def available_threads() -> int:
    if threads := _settings.get().threads:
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
    threads = available_threads()
    size = max(1, min(threads, len(items), WORKING_BYTES // worker_bytes))
    with single_threaded_blas():
        _Crew(items, work, collect, size, threads // size).run()


class _Crew(Generic[Item]):
    def __init__(
        self,
        items: Sequence[Item],
        work: Callable[[Item, Scratch], Any],
        collect: Callable[[Any], None] | None,
        size: int,
        threads_each: int,
    ) -> None:
        self.items, self.work, self.collect, self.size = items, work, collect, size
        self.outer, self.threads_each = _settings.get(), threads_each
        self.numbers = iter(range(len(items)))
        self.turn = threading.Condition()
        self.waiting: dict[int, Any] = {}
        self.done = 0
        self.failures: list[BaseException] = []

    def run(self) -> None:
        helpers = [threading.Thread(target=self._serve) for _ in range(self.size - 1)]
        try:
            for helper in helpers:
                helper.start()
            self._serve()
            with self.turn:
                self.turn.wait_for(lambda: self.failures or self.done == len(self.items))
        except BaseException as interruption:
            self._fail(interruption)
        for helper in helpers:
            if helper.ident:
                helper.join()
        if self.failures:
            raise self.failures[0]

    def _serve(self) -> None:
        try:
            scratch = _idle_scratch.pop()
        except IndexError:
            scratch = Scratch()
        token = _settings.set(_Settings(self.threads_each, self.outer.progress if len(self.items) == 1 else None, self))
        try:
            with np.errstate(all="ignore"):  # NaN and infinity are values here, not events.
                for number in self.numbers:
                    if self._called_off():
                        raise KeyboardInterrupt
                    self._hand_in(number, self.work(self.items[number], scratch))
        except BaseException as failure:
            self._fail(failure)
        finally:
            _settings.reset(token)
            if 0 < scratch.nbytes <= _KEPT_SCRATCH_BYTES - sum(idle.nbytes for idle in tuple(_idle_scratch)):
                _idle_scratch.append(scratch)

    def _hand_in(self, number: int, result: Any) -> None:
        with self.turn:
            if self.collect is None:
                self.done += 1
            else:
                self.waiting[number] = result
                while self.done in self.waiting and not self.failures:
                    self.collect(self.waiting.pop(self.done))
                    self.done += 1
            if self.outer.progress:
                self.outer.progress(self.done, len(self.items))
            self.turn.notify_all()
            # Results wait in memory for their turn, so a fast worker may not run far ahead.
            self.turn.wait_for(lambda: len(self.waiting) <= self.size or self.failures)

    def _called_off(self) -> bool:
        return bool(self.failures) or (self.outer.crew is not None and self.outer.crew._called_off())

    def _fail(self, failure: BaseException) -> None:
        with self.turn:
            self.failures.append(failure)
            self.turn.notify_all()

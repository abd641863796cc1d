"""Makes `os.fork` wait until no other thread is inside a call of the API.

A child process gets only the thread that forked. A lock that another thread held at that moment, whether ours, an
import's or BLAS's, would stay locked for ever.
"""

# The fork hook of `logging` takes a lock that our calls may need to finish. Python runs the hook that was registered
# last first, so importing it here makes our hook do its waiting before that lock is taken.
import logging  # noqa: F401
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_entry_lock = threading.RLock()  # Held from before a fork until after it, so that new calls cannot keep it waiting.
_threads_in_calls: set[int] = set()

before_each: list[Callable[[], None]] = []
"""Functions that run before each fork, once all calls have ended. One of them stops idle threads."""


def with_lock[Result](lock: threading.RLock, work: Callable[[], Result]) -> Result:
    """Call `work` while holding `lock`.

    This replaces `with lock:`. In Python 3.14, Ctrl-C just after that statement takes the lock leaves it held for ever.
    """
    try:
        lock.acquire()
        return work()
    finally:
        try:  # noqa: SIM105  Ctrl-C could strike in suppress's own Python code.
            lock.release()
        except RuntimeError:  # Ctrl-C came while we waited for the lock.
            pass


@contextmanager
def held_off() -> Iterator[None]:
    """Keep other threads from forking while the block runs."""
    thread = threading.get_ident()
    if thread in _threads_in_calls:
        yield
        return
    try:
        with_lock(_entry_lock, lambda: _threads_in_calls.add(thread))
        yield
    finally:
        _threads_in_calls.discard(thread)  # This takes no lock, so Ctrl-C cannot cut it short.


def holding_off[Result](work: Callable[..., Result], *arguments: object) -> Result:
    """Call `work` as if inside `held_off`. This takes a fraction of the time, which a very short call notices."""
    thread = threading.get_ident()
    if thread in _threads_in_calls:
        return work(*arguments)
    try:
        with_lock(_entry_lock, lambda: _threads_in_calls.add(thread))
        return work(*arguments)
    finally:
        _threads_in_calls.discard(thread)


def _wait_for_calls() -> None:
    _entry_lock.acquire()
    while _threads_in_calls - {threading.get_ident()}:
        time.sleep(0.001)
    for action in before_each:
        action()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_calls, after_in_parent=_entry_lock.release, after_in_child=_entry_lock.release)

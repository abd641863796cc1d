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

_entry_lock = threading.Lock()  # Held from before a fork until after it, so that new calls cannot keep it waiting.
_threads_in_calls: set[int] = set()

before_each: list[Callable[[], None]] = []
"""What to do before each fork once all calls have ended, such as stopping idle threads."""


@contextmanager
def held_off() -> Iterator[None]:
    """Other threads cannot fork while the block runs."""
    thread = threading.get_ident()
    if thread in _threads_in_calls:
        yield
        return
    try:
        with _entry_lock:
            _threads_in_calls.add(thread)
        yield
    finally:
        _threads_in_calls.discard(thread)  # This takes no lock, so Ctrl-C cannot cut it short.


def _wait_for_calls() -> None:
    _entry_lock.acquire()
    while _threads_in_calls - {threading.get_ident()}:
        time.sleep(0.001)
    for action in before_each:
        action()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_calls, after_in_parent=_entry_lock.release, after_in_child=_entry_lock.release)

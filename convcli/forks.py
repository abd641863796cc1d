"""A fork waits until no other thread is in the API.

A child gets only the thread that forked. Any lock that another one held, whether ours, an import's or BLAS's, would
stay shut for ever.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_door = threading.Lock()  # Held from before a fork until after it, so that new calls cannot keep it waiting.
_left = threading.Condition()
_inside: set[int] = set()

before_next: list[Callable[[], object]] = []
"""What to do once all have left, such as ending idle threads."""


@contextmanager
def held_off() -> Iterator[None]:
    thread = threading.get_ident()
    if thread in _inside:
        yield
        return
    try:
        with _door:
            _inside.add(thread)
        yield
    finally:
        with _left:
            _inside.discard(thread)
            _left.notify_all()


def _before() -> None:
    _door.acquire()
    _left.acquire()
    _left.wait_for(lambda: _inside <= {threading.get_ident()})
    while before_next:
        before_next.pop()()


def _after() -> None:
    _left.release()
    _door.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)

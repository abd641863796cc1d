"""Limiting BLAS to one thread. convcli runs its own worker threads, and those of BLAS would compete with them."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from convcli.forks import with_lock

_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

_lock = threading.RLock()
_holders: set[object] = set()
"""A token for each call that needs BLAS to stay at one thread."""
_original_counts: list[int] = []
"""Each library's number of threads before we changed it. It is emptied only once they are all restored."""


def start_single_threaded() -> None:
    """Keep BLAS from ever starting its threads, which is cheaper than limiting them later.

    This is only for a process that runs nothing but convcli. It has no effect once NumPy is imported.
    """
    if "numpy" not in sys.modules:
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
        _holders.add("the process")


def with_single_threaded_blas[Result](work: Callable[[], Result]) -> Result:
    """Call `work` with BLAS limited to one thread.

    The limit applies to the whole process, so the first caller to enter sets it and the last one to leave restores it.
    This is not a context manager, because Ctrl-C can keep one from running its exit.
    """
    token = object()
    try:
        with_lock(_lock, lambda: _hold(token))
        return work()
    finally:
        interrupt = None
        while True:  # Ctrl-C may come again while we clean up after it.
            try:
                with_lock(_lock, lambda: _release(token))
                break
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt:
            raise interrupt


def _hold(token: object) -> None:
    """Add a holder, and set the limit if it is the first. The caller must hold `_lock`."""
    is_first = not _holders
    _holders.add(token)
    if is_first:
        if not _original_counts:
            _original_counts[:] = [library.get_num_threads() for library in _libraries()]
        _set_threads([1] * len(_original_counts))


def _release(token: object) -> None:
    """Remove a holder, and lift the limit if it was the last. Removing it twice does no harm."""
    _holders.discard(token)
    if _original_counts and not _holders:
        _set_threads(_original_counts)
        _original_counts.clear()


def _set_threads(counts: list[int]) -> None:
    """Set each library's number of threads, bypassing threadpoolctl's public method where that is possible.

    For OpenBLAS, that method obeys only the thread that called it first, while the last caller to leave is often
    another thread. It also takes a lock that Ctrl-C can leave held.
    """
    for library, threads in zip(_libraries(), counts, strict=True):
        set_threads = getattr(library, "_real_set_num_threads", library.set_num_threads)
        set_threads(threads)


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)

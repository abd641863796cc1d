"""Holding BLAS to one thread. The workers are the parallelism, and BLAS's own threads would fight them."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

_lock = threading.Lock()
_holders = 0
_counts_before: list[int] = []


def start_single_threaded() -> None:
    """For a process that is ours alone: BLAS never starts its threads, which is cheaper than limiting them."""
    global _holders
    if "numpy" not in sys.modules:
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
        _holders += 1


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The setting is the whole process's, so the first caller in changes it and the last one out restores it."""
    global _holders
    with _lock:
        if not _holders:
            _counts_before[:] = [library.get_num_threads() for library in _libraries()]
            _set_threads([1] * len(_counts_before))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _set_threads(_counts_before)


def _set_threads(counts: list[int]) -> None:
    """threadpoolctl obeys only the thread that asked first, and the last caller out is often another one."""
    from threadpoolctl import OpenBLASController

    OpenBLASController.clear_controlling_thread(force=True)
    for library, threads in zip(_libraries(), counts, strict=True):
        library.set_num_threads(threads)
    OpenBLASController.clear_controlling_thread()


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)

"""The API among a program's own threads and forks."""

import os
import subprocess
import sys
import threading

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from convcli.engine.blas import single_threaded_blas

FORKING = """
import os, signal, threading, numpy as np, convcli, threadpoolctl

def blas():
    return [library["num_threads"] for library in threadpoolctl.threadpool_info()]

def call():
    layer = convcli.Conv2D(4, 3, activation="gelu", kernel_initializer="ones")
    return layer(np.ones((1, 40, 40, 8), np.float32)).min()

def keep_calling():
    while True:
        call()

before = blas()
for _ in range(3):
    threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(40):
    if not os.fork():
        signal.alarm(20)
        os._exit(0 if call() == 72 and blas() == before else 1)
    if os.wait()[1]:
        os._exit(1)
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_beside_running_calls_works(cli):
    assert subprocess.run([sys.executable, "-c", FORKING], timeout=100).returncode == 0


def test_blas_is_restored_when_the_last_call_out_is_not_the_first_in():
    entered, may_leave = threading.Event(), threading.Event()

    def second_call():
        with single_threaded_blas():
            entered.set()
            may_leave.wait()

    def counts():
        return {library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"]}

    with threadpool_limits(3, "blas"):
        second = threading.Thread(target=second_call)
        with single_threaded_blas():
            second.start()
            entered.wait()
        during = counts()
        may_leave.set()
        second.join()
        assert (during, counts()) == ({1}, {3})

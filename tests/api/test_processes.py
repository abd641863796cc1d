"""The API among a program's own threads, forks and signals, and in processes that cannot compile."""

import os
import subprocess
import sys
import threading

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from convcli.engine.blas import with_single_threaded_blas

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


FORKING_BESIDE_THE_POOL = """
import os, threading, numpy as np
from convcli import conv

x, w = np.ones((2, 48, 30, 30), "f4"), np.ones((48, 48, 3, 3), "f4")

def keep_calling():
    while True:
        conv(x, w, threads=2)

conv(x, w, threads=2)
threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(20):
    if not os.fork():
        os._exit(0 if conv(x, w, threads=2).min() == 48 * 9 else 1)
    if os.wait()[1]:
        os._exit(1)
os._exit(0)
"""

# Ctrl-C arrives at one function call after another, and again at a later one while the first is being handled.
INTERRUPTING = """
import sys, numpy, threadpoolctl
from convcli.engine.blas import with_single_threaded_blas

def blas():
    return [library["num_threads"] for library in threadpoolctl.threadpool_info()]

def call_with_interrupts(moments):
    calls = 0

    def interrupt(frame, event, argument):
        nonlocal calls
        if event in ("call", "c_return"):
            calls += 1
            if calls in moments:
                raise KeyboardInterrupt

    def rearm(frame, event, argument):
        sys.setprofile(interrupt)  # Python drops a profile function that has raised.
        return rearm

    try:
        sys.settrace(rearm)
        with_single_threaded_blas(lambda: None)
    except KeyboardInterrupt:
        pass
    finally:
        moments = ()
        sys.settrace(None)
        sys.setprofile(None)
    return calls

threadpoolctl.threadpool_limits(3, "blas")
call_with_interrupts(())
for first in range(1, call_with_interrupts(()) - 2):
    for distance in range(0, 30, 3):
        call_with_interrupts((first, first + distance))
        assert blas() == [3], (first, distance)
"""

STORM_OF_SIGNALS = """
import random, signal, numpy as np, threadpoolctl
from convcli import conv

def interrupt(*_):
    if armed:
        raise KeyboardInterrupt

x, w, armed = np.ones((2, 48, 30, 30), "f4"), np.ones((48, 48, 3, 3), "f4"), False
threadpoolctl.threadpool_limits(3, "blas")
conv(x, w, threads=2)
signal.signal(signal.SIGALRM, interrupt)
random.seed(0)
for _ in range(1500):
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3), 1e-3)
    try:
        armed = True
        conv(x, w, threads=2)
        armed = False
    except KeyboardInterrupt:
        armed = False
signal.setitimer(signal.ITIMER_REAL, 0)
assert (conv(x, w, threads=2) == 48 * 9).all()
assert [library["num_threads"] for library in threadpoolctl.threadpool_info()] == [3]
"""

WITHOUT_A_COMPILER = """
import numpy as np
from convcli import Model, conv, max_pool

assert (conv(np.ones((4, 32, 60, 60), "f4"), np.ones((32, 32, 3, 3), "f4")) == 288).all()
assert np.allclose(conv(np.ones((300, 400), "f4"), "gaussian(2)"), 1)
assert (max_pool(np.ones((8, 16, 200, 200), "f4"), 3) == 1).all()
model = Model("{models}/tiny.tflite", runtime="xnnpack", until=3)
assert np.array_equal(model(np.load("{models}/x.npy")), np.load("{models}/litert/3.out.npy"))
"""


def python(code):
    done = subprocess.run([sys.executable, "-c", code], timeout=100, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("program", [FORKING, FORKING_BESIDE_THE_POOL], ids=["small calls", "calls on the pool"])
def test_a_child_forked_beside_running_calls_works(cli, program):
    python(program)


def test_blas_is_restored_however_ctrl_c_arrives(cli):
    python(INTERRUPTING)


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
def test_calls_work_after_many_were_interrupted(cli):
    python(STORM_OF_SIGNALS)


def test_numpy_does_the_work_without_llvmlite(cli, samples):
    python("import sys; sys.modules['llvmlite'] = None" + WITHOUT_A_COMPILER.format(models=samples / "models"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_numpy_does_the_work_where_executable_memory_is_denied(cli, samples):
    deny = "import ctypes; assert ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) == 0"  # PR_SET_MDWE, as systemd sets it
    if subprocess.run([sys.executable, "-c", deny], capture_output=True).returncode:
        pytest.skip("this kernel cannot deny executable memory")
    python(deny + WITHOUT_A_COMPILER.format(models=samples / "models"))


def test_blas_is_restored_when_the_last_call_out_is_not_the_first_in():
    entered, may_leave = threading.Event(), threading.Event()

    def second_call():
        entered.set()
        may_leave.wait()

    def first_call():
        second.start()
        entered.wait()

    def counts():
        return {library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"]}

    with threadpool_limits(3, "blas"):
        second = threading.Thread(target=with_single_threaded_blas, args=[second_call])
        with_single_threaded_blas(first_call)
        during = counts()
        may_leave.set()
        second.join()
        assert (during, counts()) == ({1}, {3})

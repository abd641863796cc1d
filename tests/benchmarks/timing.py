"""Timing functions and whole commands in turn, so that a noisy machine affects all alike."""

import importlib.util
import shutil
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

from convcli.engine import workers
from convcli.native import threads

_NEEDS = {
    "PyTorch": "torch",
    "OpenCV": "cv2",
    "SciPy": "scipy",
    "LiteRT": "ai_edge_litert",
    "ONNX Runtime": "onnxruntime",
    "vips": "vips",
    "ImageMagick": "convert",
}
# A small parent, because a child's peak memory starts at its parent's.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawn("/bin/sh", ["sh", "-c", sys.argv[1]], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


class Case(NamedTuple):
    name: str
    ours: Callable | str
    """A function, or a shell command."""
    peers: dict
    agree: Callable
    """Given a peer's name, our result and the peer's (None for commands), it asserts that they agree."""
    macs: int = 0


class Timing(NamedTuple):
    seconds: float
    megabytes: float = 0


def is_installed(peer):
    needed = _NEEDS.get(peer.split()[0].rstrip(","))
    return needed is None or bool(
        shutil.which(needed) if needed in ("vips", "convert") else importlib.util.find_spec(needed)
    )


def measure(case):
    runs = {"ours": case.ours, **case.peers}
    is_command = isinstance(case.ours, str)
    results = {} if is_command else {name: run() for name, run in runs.items()}
    samples = {name: [] for name in runs}
    for _ in range(5 if is_command else 3):
        for name, run in runs.items():
            if sum(timing.seconds for timing in samples[name]) < 6:
                samples[name].append(_time_command(run) if is_command else time_function(run))
    for name in case.peers:
        case.agree(name, results.get("ours"), results.get(name))
    timings = {name: min(each) for name, each in samples.items()}  # Noise only ever adds time.
    ours = timings.pop("ours")
    return ours if is_command else ours._replace(megabytes=_working_megabytes(case.ours)), timings


def _time_command(command):
    done = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, command], stdout=subprocess.PIPE, check=True)
    return Timing(*map(float, done.stdout.split()))


def time_function(function):
    time.sleep(0.15)  # The last library's threads go on spinning for a while.
    times = []
    while sum(times) < 0.25:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return Timing(statistics.median(times))


def _working_megabytes(function):
    workers._idle_scratch.clear()  # Buffers kept from earlier calls count too.
    threads._idle_workspaces.clear()
    tracemalloc.start()
    result = function()
    workers._idle_scratch.clear()
    threads._idle_workspaces.clear()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result
    return (peak - held) / 2**20

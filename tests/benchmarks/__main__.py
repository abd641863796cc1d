"""convcli beside its peers: python -m tests.benchmarks [WORD ...] [--other-shapes] [--photo FILE] [--models FILE ...]

Each case runs convcli and its peers in turn on the same work, checks that the results agree, and prints the peer's
time over ours. WORDs pick groups by name. A peer that is not installed is skipped by name.
"""

import argparse
import compileall
import os
import platform
import re
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

import convcli
from convcli.engine.workers import available_threads
from tests.benchmarks import commands, functions, models
from tests.benchmarks.timing import is_installed, measure


def describe_machine():
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else []
    blas = next(each for each in threadpool_info() if each["user_api"] == "blas" and "numpy" in each["filepath"])
    print(f"{names[0] if names else platform.processor()}, {available_threads()} cores, NumPy {np.__version__}")
    print(f"BLAS: {blas['internal_api']}, kernel {blas.get('architecture')}")


def run_group(title, cases, peak_rate):
    print(f"\n{title}")
    ratios = {}
    for case in cases:
        for name in [name for name in case.peers if not is_installed(name)]:
            print(f"  skipped: {name} is not installed")
            del case.peers[name]
        ours, peers = measure(case)
        line = f"  {case.name:44}{ours.seconds * 1e3:9.3f} ms {ours.megabytes:4.0f} MB"
        if case.macs:
            line += f" {2 * case.macs / ours.seconds / peak_rate:4.0%} of peak"
        for name, timing in peers.items():
            ratios.setdefault(name, []).append(timing.seconds / ours.seconds)
            line += f" | {name} {ratios[name][-1]:.2f}x" + (f" {timing.megabytes:.0f} MB" if timing.megabytes else "")
        print(line, flush=True)
    for name, values in ratios.items():
        print(f"  => {name}: {statistics.geometric_mean(values):.2f}x, from {min(values):.2f} to {max(values):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--other-shapes", action="store_true", help="a second set of sizes, kept apart from tuning")
    parser.add_argument("--photo", type=Path, help="a real photo to use instead of the drawn one")
    parser.add_argument("--models", type=Path, nargs="+", help=".tflite and .onnx files to use instead of the sample")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(convcli.__file__).parent, quiet=1)  # as pip does when it installs
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Commands keep their kernels beside the bytecode.
    describe_machine()
    peak_rate = functions.matrix_product_rate()
    print(f"matrix product peak: {peak_rate / 1e9:.0f} GFLOP/s")
    print("MB is peak memory; for a function, beyond its input and output.")
    with tempfile.TemporaryDirectory() as folder:
        other = arguments.other_shapes
        groups = functions.groups(other) | models.groups(Path(folder), other, arguments.models)
        groups |= commands.groups(Path(folder), other, arguments.photo)
        for title, cases in groups.items():
            if not arguments.words or any(word in title for word in arguments.words):
                run_group(title, cases, peak_rate)


main()

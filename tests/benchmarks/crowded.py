"""How much a model slows down when eight copies run at once: python -m tests.benchmarks.crowded"""

import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

from tests.benchmarks import models
from tests.benchmarks.functions import floats

SECONDS = 4


def seconds_per_call(path, tool, barrier):
    case = models.onnx_case("", path)
    call = case.peers.get(tool, case.ours)
    call()
    barrier.wait()
    calls, start = 0, time.perf_counter()
    while time.perf_counter() < start + SECONDS:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def with_copies(count, path, tool):
    with multiprocessing.Manager() as manager, multiprocessing.Pool(count) as pool:
        return statistics.mean(pool.starmap(seconds_per_call, [(path, tool, manager.Barrier(count))] * count, 1))


def main():
    with tempfile.TemporaryDirectory() as folder:
        for width, side in ((0.25, 96), (1, 224)):
            path = models.mobilenet_v1(floats(1, 3, side, side), width).save(Path(folder, "mobilenet.onnx"))
            for tool in ("convcli", "ONNX Runtime"):
                alone, crowded = (1e3 * with_copies(count, path, tool) for count in (1, 8))
                print(f"MobileNet {width}, {tool}: {alone:.2f} ms alone, {crowded:.2f} ms, {crowded / alone:.1f}x")


if __name__ == "__main__":
    main()

"""How often the true cause comes first: python -m tests.benchmarks.diagnosis [--seed N] [--trials N]"""

import argparse
import statistics
import time
from functools import partial

import numpy as np

from tests import faults
from tests.diagnosis import verdict_on

RESNET_LAYERS = [
    ((1, 3, 224, 224), (64, 3, 7, 7), 2, 3),
    ((1, 64, 56, 56), (64, 64, 3, 3), 1, 1),
    ((1, 128, 28, 28), (256, 128, 3, 3), 2, 1),
    ((1, 512, 7, 7), (512, 512, 3, 3), 1, 1),
]
RESNET = [
    partial(make, sizes=sizes)
    for sizes in RESNET_LAYERS
    for make in (faults.float_layer, faults.int8_layer, faults.conv_gradient)
]


def planted(random, make, count):
    layer, chosen, actual = faults.with_faults(random, count, make)
    return (
        layer,
        actual,
        sorted(chosen),
        lambda verdict: bool(verdict.causes) and layer.is_named(chosen, verdict.causes[0]),
    )


def noise(random, make):
    layer = make(random)
    while not faults.differ(actual := faults.with_noise(random, layer.compute(set())), layer.compute(set())):
        layer = make(random)
    return layer, actual, "noise", lambda verdict: not verdict.match and not verdict.causes


def correct(random, make):
    layer = make(random)
    return layer, layer.compute(set()), "nothing", lambda verdict: verdict.match


TRIALS = {
    "one fault: its cause is first": partial(planted, count=1),
    "two faults: both are first": partial(planted, count=2),
    "noise: no cause": noise,
    "a correct result: no alarm": correct,
}


def run(title, trial, makers, seed, count):
    times, right, others = [], 0, 0
    for number in range(count):
        layer, actual, what, is_right = trial(np.random.default_rng([seed, number]), makers[number % len(makers)])
        start = time.perf_counter()
        verdict = verdict_on(layer, actual)
        times.append(time.perf_counter() - start)
        right += is_right(verdict)
        if not is_right(verdict):
            others += bool(verdict.causes)
            print(
                f"  {number}: {layer.stage} of {layer.x.shape} {layer.x.dtype} with {what}: {list(verdict.causes[:1])}"
            )
    seconds = f"median {statistics.median(times):.2f} s, at most {max(times):.2f} s (trial {np.argmax(times)})"
    print(f"{title}: {right} of {count}, {right / count:.1%}; another cause in {others}; {seconds}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=400)
    arguments = parser.parse_args()
    for title, trial in TRIALS.items():
        run(title, trial, faults.LAYERS, arguments.seed, arguments.trials)
    for title, trial in TRIALS.items():
        run(f"ResNet-18's layers, {title}", trial, RESNET, arguments.seed, max(len(RESNET), arguments.trials // 10))


if __name__ == "__main__":
    main()

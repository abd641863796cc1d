"""A wrong file never passes, and a correct one does: both sides of the default tolerance."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from convcli import Mismatch, conv
from convcli.layers.activations import activation
from tests import reference
from tests.cases import ACTIVATION_NAMES

LAYER = "conv x.npy --layout nchw --kernel w.npy --kernel-layout oihw"
FORMULAS = {
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "tanh": np.tanh,
    "relu6": lambda z: z.clip(0, 6),
    "softmax": lambda z: (powers := np.exp(z - z.max(1, keepdims=True))) / powers.sum(1, keepdims=True),
    "softplus": lambda z: np.where(z > 50, z, np.log(1 + np.exp(z))),
    "elu": lambda z: np.where(z > 0, z, np.exp(z) - 1),
}


def plain_loop(x, w, pad=0):
    """One float32 accumulator for each output."""
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]), w.shape[2:], (2, 3))
    terms = windows.transpose(0, 2, 3, 1, 4, 5)[:, None] * w[:, None, None]
    return terms.reshape(*terms.shape[:4], -1).cumsum(-1, dtype=np.float32)[..., -1]


def verdict(cli, line, actual):
    np.save("theirs.npy", actual)
    status, out, err = cli.run(f"{line} --check theirs.npy --json")
    report = json.loads(out)["check"]
    assert (status, err) == (not report["match"], "")
    return report


def saved(**arrays):
    for name, array in arrays.items():
        np.save(name, np.float32(array))
    return map(np.float32, arrays.values())


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("size", [255, 1e-2, 1e-8])
def test_behind_an_activation(cli, random, name, size):
    x, w = saved(x=random.random((1, 256, 6, 6)) * size, w=random.normal(size=(8, 256, 3, 3)))
    with np.errstate(over="ignore"):
        right = FORMULAS[name](plain_loop(x, w))
    line = f"{LAYER} --activation {name}"
    assert verdict(cli, line, right)["match"]
    assert not any(verdict(cli, line, right * np.float32(factor))["match"] for factor in (0, 0.999))


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_an_activation_stays_within_its_reach(random, name):
    z, radius = random.normal(size=(2, 5, 4, 4)) * 3, random.random((2, 5, 4, 4)) / 1000
    low, high = activation(name).reach(z - radius, z + radius)
    for _ in range(20):
        moved = activation(name).forward(z + radius * random.choice([-1, 1], z.shape))
        assert (low - 1e-12 <= moved).all() and (moved <= high + 1e-12).all()
    assert (high - low <= 5e-3 * np.maximum(1, high)).all()


@pytest.mark.parametrize(("name", "spread", "depth"), [("tanh", 1, 5), ("tanh", 0.1, 25), ("relu6", 0.17, 25)])
def test_a_deep_chain(cli, random, name, spread, depth):
    (x,) = saved(x=random.normal(size=(1, 8, 10, 10)))
    for index in range(depth):
        (w,) = saved(**{f"w{index}": random.normal(size=(8, 8, 3, 3)) * spread})
        x = FORMULAS[name](plain_loop(x, w, pad=1))
    Path("net.txt").write_text("".join(f"conv -k w{index}.npy --pad 1 --activation {name}\n" for index in range(depth)))
    line = "run x.npy --layout nchw --layer-file net.txt"
    assert verdict(cli, line, x)["match"]
    assert not verdict(cli, line, x * np.float32(0.98))["match"]


def test_layers_that_magnify_rounding_do_not_open_the_door(cli, random):
    saved(x=random.normal(size=(1, 8, 10, 10)), w=random.normal(size=(8, 8, 3, 3)))
    line = "run x.npy --layout nchw" + " --layer 'conv -k w.npy --pad 1 --activation tanh'" * 30
    expected = cli.array(line)
    assert "errors grow" in verdict(cli, line, expected)["causes"][0]["explanation"]
    for wrong in (np.zeros_like(expected), expected[..., ::-1]):
        assert verdict(cli, line, wrong)["causes"] == []


def test_what_is_left_of_sums_that_cancel_is_uncertain_in_later_layers_too(cli):
    x, edge = saved(x=np.full((1, 1, 9, 9), 0.7), edge=[[[[0.1, 0.2, 0.3], [0.4, -2, 0.4], [0.3, 0.2, 0.1]]]])
    line = "run x.npy --layout nchw --layer 'conv -k edge.npy' --layer 'conv -k ones2x2'"
    assert verdict(cli, line, plain_loop(plain_loop(x, edge), np.ones((1, 1, 2, 2), np.float32)))["match"]
    assert verdict(cli, line, np.zeros((6, 6), np.float32))["match"]
    assert not verdict(cli, line, np.full((6, 6), 1e-4, np.float32))["match"]


@pytest.mark.parametrize("halves", [(0.1, -0.1), (0.7, -0.3), (1 / 3, -1 / 3)])
@pytest.mark.parametrize("side", ["x", "w"])
def test_a_plain_loop_over_terms_that_cancel(cli, halves, side):
    ordered, flat = np.repeat(halves, 2304).reshape(1, 512, 3, 3), np.full((1, 512, 3, 3), 1.1)
    x, w = saved(x=ordered, w=flat) if side == "x" else saved(x=flat, w=ordered)
    assert verdict(cli, LAYER, plain_loop(x, w))["match"]
    assert not verdict(cli, LAYER, plain_loop(x, w) + np.float32(0.25))["match"]


@pytest.mark.parametrize("mean", [0.5, 0])
def test_a_large_average(cli, random, mean):
    (x,) = saved(x=random.random((1000, 1500)) - 0.5 + mean)
    line, right = "pool x.npy --mode avg --size 1000,1500", x.mean(dtype=np.float64)
    assert verdict(cli, line, [[x.mean()]])["match"]
    assert verdict(cli, line, [[x.cumsum()[-1] / np.float32(x.size)]])["match"]
    assert not verdict(cli, line, np.float32([[right * (1.001 if mean else 1.02)]]))["match"]


def test_a_running_sum_that_strays_is_named(cli):
    (x,) = saved(x=np.full((1000, 1000), 0.1))
    strayed = x.cumsum()[-1] / np.float32(x.size)
    report = verdict(cli, "pool x.npy --mode avg --size 1000", [[strayed]])
    assert "float32 running sum" in report["causes"][0]["explanation"]
    assert report["largest_difference"] == pytest.approx(strayed - 0.1, 1e-4) and report["tolerance"] < 2e-5
    assert verdict(cli, "pool x.npy --mode avg --size 1000", [[strayed * np.float32(1.01)]])["causes"] == []


@pytest.mark.parametrize("flags", ["", "--atol 0.5", "--rtol 1e-19"])
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_large_integers_are_compared_exactly(cli, flags, dtype):
    x = np.array([[2**60 + 1, 2**60 + 3]])
    np.save("x.npy", x)
    report = verdict(cli, f"conv x.npy -k 1 {flags}", (x + [0, 1]).astype(dtype))
    assert (report["differing"], report["largest_difference"], report["causes"]) == (1, 1, [])
    assert verdict(cli, f"conv x.npy -k 1 {flags}", x.astype(dtype))["match"]
    assert verdict(cli, "conv x.npy -k 1 --atol 1", (x + 1).astype(dtype))["match"]


def test_whole_sums_that_a_float_holds_may_not_be_one_off(cli, random):
    x = random.integers(0, 256, (1, 64, 4, 4))
    np.save("x.npy", x)
    w = random.integers(0, 128, (2, 64, 3, 3))
    np.save("w.npy", w)
    right = plain_loop(x, w)
    assert verdict(cli, LAYER, right)["match"] and not verdict(cli, LAYER, right + 1)["match"]


def test_rounding_to_whole_numbers(cli):
    line = "conv 1,3,5,7 -k 0.5 --dtype int16"
    assert verdict(cli, line, [0, 2, 2, 4])["match"] and not verdict(cli, line, [1, 2, 3, 4])["match"]
    near_a_half = "conv 5,15 -k 0.1 --dtype int16"
    assert verdict(cli, near_a_half, [1, 1])["match"] and not verdict(cli, near_a_half, [1, 3])["match"]


def test_every_check_counts_and_the_verdict_has_its_numbers(cli):
    line = "conv 1,2,3 -k 1,1 --check 3,5 --check 3,7 --check 4,5"
    status, out, _ = cli.run(f"{line} --json")
    report = json.loads(out)["check"]
    assert (status, report["match"], report["file"], report["largest_difference"]) == (1, False, "3,7", 2)
    assert cli.run(line)[1].count("largest difference") == 3
    assert cli.json("conv 1,2,3 -k 1,1 --check 3,5 --check 3,6 --atol 1")["check"]["tolerance"] == 1


@pytest.mark.parametrize("offset", [30_000, 130_000])
def test_a_large_offset_that_cancels_hides_nothing(cli, random, offset):
    w = random.normal(size=(4, 64, 3, 3))
    x, w = saved(x=offset + random.normal(size=(1, 64, 8, 8)), w=w - w.mean((1, 2, 3), keepdims=True))
    right = plain_loop(x, w)
    assert verdict(cli, LAYER, right)["match"]
    assert not verdict(cli, LAYER, right * np.float32(1.25 if offset < 10**5 else 0))["match"]


def test_sums_may_be_stored_as_float16_before_their_activation(cli, random):
    x, w = saved(x=random.normal(size=(1, 16, 9, 9)), w=random.normal(size=(4, 16, 3, 3)) / 4)
    actual = np.float16(FORMULAS["sigmoid"](np.float32(np.float16(plain_loop(x, w)))))
    assert verdict(cli, f"{LAYER} --activation sigmoid --dtype float16", actual)["match"]


def test_a_cause_does_more_than_widen_the_tolerance(cli, random):
    x = random.integers(0, 2**16, (1, 8, 6, 6))
    np.save("x.npy", x)
    w = random.integers(0, 2**12, (2, 8, 3, 3))
    np.save("w.npy", w)
    causes = verdict(cli, LAYER, reference.conv(x, w) + 100)["causes"]
    assert all("increased by 100" in cause["explanation"] for cause in causes)
    saved(x=random.normal(size=(1, 4, 6, 6)), w=random.normal(size=(2, 4, 3, 3)))
    assert verdict(cli, f"{LAYER} --bias -25 --activation silu", np.zeros((2, 4, 4), np.float32))["causes"] == []


def test_a_sigmoid_may_be_off_by_a_last_bit_of_1(cli):
    """As ONNX Runtime's is, which adds 1/2 to a polynomial. Later layers inherit that."""
    x = np.linspace(-18, -10, 64, dtype=np.float32).reshape(8, 8)
    actual = np.float32(0.5) + np.float32(np.tanh(x.astype(float) / 2) / 2)
    np.savez("a", x=x, y=actual, doubled=2 * actual, wrong=actual + np.float32(1e-6))
    line = "run a.npz:x --layer 'activation --activation sigmoid'"
    cli.ok(f"{line} --check a.npz:y")
    cli.ok(f"{line} --layer 'conv -k 2.0' --check a.npz:doubled")
    assert cli.run(f"{line} --check a.npz:wrong")[0] == 1


@pytest.mark.parametrize("second", ["conv -k 3", "conv -k 3 --right-shift 0", "pool --size 1 --input-zero 0"])
def test_a_value_that_may_round_either_way_stays_uncertain_in_integer_layers(cli, second):
    line = f"run 25.0,31.0 --layer 'conv -k 0.1 --dtype int8' --layer '{second}'"
    gain = 3 if "conv" in second else 1
    for first, status in ((2, 0), (3, 0), (6, 1)):
        assert cli.run(f"{line} --check {gain * first},{gain * 3}")[0] == status
    assert cli.run(f"{line} --check {gain * 2},{gain * 3 + 1}")[0] == 1


def test_a_bfloat16_result_of_a_bfloat16_input_matches(random):
    x, w = (random.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in ((1, 4, 9, 9), (3, 4, 3, 3)))
    actual = reference.conv(x.astype(float), w.astype(float))
    conv(x, w, check=actual.astype(ml_dtypes.bfloat16))
    with pytest.raises(Mismatch):
        conv(x, w, check=(1.05 * actual).astype(ml_dtypes.bfloat16))

"""Each fault is planted with the plain-loop reference, and must be named."""

import json
import shlex
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests import reference

RANDOM = np.random.default_rng(3)
X, W, B = RANDOM.normal(size=(1, 3, 7, 6)), RANDOM.normal(size=(4, 3, 2, 2)), RANDOM.normal(size=4)
WHOLE_X, WHOLE_W = RANDOM.integers(0, 256, (1, 3, 9, 8), np.uint8), RANDOM.integers(-5, 6, (4, 3, 3, 3))
SAME, ONE = ((0, 1), (0, 1)), ((1, 1), (1, 1))
CONV = "conv x.npy --layout nchw --kernel w.npy --bias b.npy --pad same"
WHOLE = "conv whole_x.npy --layout nchw --kernel whole_w.npy"
FILTER = "conv whole_x.npy --layout nchw --kernel '1,2,1;3,4,2;0,1,1'"
POOL = "pool x.npy --layout nchw --size 3 --stride 2 --pad 1"
KERNEL = np.array([[[[1, 2, 1], [3, 4, 2], [0, 1, 1]]]])


def conv(x=X, w=W, b=B, pad=SAME, **settings):
    return reference.conv(x, w, b, pad=pad, **settings)


def pool(x=X, **settings):
    return reference.pool(x, (3, 3), stride=(2, 2), pad=ONE, **settings)[0]


def filtered():
    return reference.conv_by_taps(WHOLE_X.astype(int), KERNEL)


def cut_gaussian():
    bell = np.exp(-0.5 * np.arange(-2, 3) ** 2)
    return reference.conv_by_taps(X, np.outer(bell, bell)[None, None] / bell.sum() ** 2, pad=((2, 2), (2, 2)))


@pytest.fixture(autouse=True)
def files(cli):
    for name, array in {"x": X, "w": W, "b": B, "whole_x": WHOLE_X, "whole_w": WHOLE_W, "low": X - 3}.items():
        np.save(name, array)


def check(cli, line, actual="theirs.npy"):
    status, out, err = cli.run(f"{line} --check {actual} --json")
    assert not err
    report = json.loads(out)["check"]
    assert status == (not report["match"])
    return report


FAULTS = {
    "180 degrees": (CONV, lambda: conv(w=W[:, :, ::-1, ::-1])),
    "top to bottom": (CONV, lambda: conv(w=W[:, :, ::-1])),
    "left to right": (CONV, lambda: conv(w=W[..., ::-1])),
    "not flipped": (f"{CONV} --flip", conv),
    "transposed": (CONV, lambda: conv(w=W.swapaxes(2, 3))),
    "flattened|(FH, FW, C, FN)": (CONV, lambda: conv(w=W.transpose(2, 3, 1, 0).reshape(W.shape))),
    "flattened as (FN, FH, FW, C)": (CONV, lambda: conv(w=W.transpose(0, 2, 3, 1).reshape(W.shape))),
    "top and left": (CONV, lambda: conv(pad=((1, 0), (1, 0)))),
    "no padding": (CONV, lambda: conv(pad=((0, 0), (0, 0)))),
    "padding is 2": (CONV, lambda: conv(pad=((2, 2), (2, 2)))),
    "skips the edge": (CONV, lambda: conv(mode="reflect")),
    "opposite side": (CONV, lambda: conv(mode="wrap")),
    "larger than the negative values": (POOL.replace("x.npy", "low.npy"), lambda: pool(X - 3, value=0)),
    "rounded up": (POOL, lambda: pool(ceil=True)),
    "counts in the average": (f"{POOL} --mode avg", lambda: pool(average=True, value=0)),
    "channels last": (CONV, lambda: conv().transpose(0, 2, 3, 1)),
    "channels last|axes": (CONV, lambda: conv().transpose(0, 2, 3, 1).ravel()),
    "BGR": (CONV, lambda: conv(x=X[:, ::-1])),
    "summed into one": (FILTER, lambda: filtered().sum(1)),
    "not summed": (f"{FILTER} --filters 3", filtered),
    "bias is missing": (CONV, lambda: conv(b=None)),
    "relu is missing": (f"{CONV} --activation relu", conv),
    "relu is added": (CONV, lambda: np.maximum(conv(), 0)),
    "tanh is added": (CONV, lambda: np.tanh(conv())),
    "normalized": (FILTER, lambda: filtered() / 15),
    "divided by 255": (WHOLE, lambda: reference.conv(WHOLE_X / 255, WHOLE_W)),
    "multiplied by 0.37": (WHOLE, lambda: reference.conv(WHOLE_X, WHOLE_W) * 0.37),
    "increased by 128": (WHOLE, lambda: reference.conv(WHOLE_X, WHOLE_W) + 128),
    "the stride is 2": (CONV, lambda: conv(stride=(2, 2), pad=((0, 1), (0, 0)))),
    "cut to a smaller window, 5x5": ("conv x.npy --layout nchw -k 'gaussian(1)' --pad same", cut_gaussian),
    "rounded to integers": (CONV, lambda: np.rint(conv())),
    "180 degrees|top and left|copies of the edge|bias": (
        CONV,
        lambda: conv(w=W[:, :, ::-1, ::-1], b=None, pad=((1, 0), (1, 0)), mode="edge"),
    ),
    "BGR|channels last|relu": (CONV, lambda: np.maximum(conv(x=X[:, ::-1]), 0).transpose(0, 2, 3, 1)),
    "wrap around in uint8": (WHOLE, lambda: reference.conv(WHOLE_X, WHOLE_W).astype(np.uint8)),
    "wrap around in int8": (WHOLE, lambda: reference.conv(WHOLE_X, WHOLE_W).astype(np.int8).astype(int)),
    "saturated": (WHOLE, lambda: reference.conv(WHOLE_X, WHOLE_W).clip(0, 255)),
    "cut off": (CONV, lambda: conv().astype(int)),
    "normalized|cut off": (FILTER, lambda: filtered() // 15),
    "divided by 16|rounded down": (WHOLE, lambda: reference.conv(WHOLE_X, WHOLE_W) >> 4),
    "180 degrees|wrap": (WHOLE, lambda: reference.conv(WHOLE_X, WHOLE_W[:, :, ::-1, ::-1]) % 256),
    "divided by 8|rounded down|saturated": (WHOLE, lambda: (reference.conv(WHOLE_X, WHOLE_W) >> 3).clip(-128, 127)),
    "divided by 2|rounded down|wrap": (WHOLE, lambda: (reference.conv(WHOLE_X, WHOLE_W) >> 1).astype(np.int8)),
}
WITHOUT_FLAGS = {
    "differs by a constant": (CONV, lambda: conv(b=2 * B)),
    "bfloat16": (CONV, lambda: conv().astype(ml_dtypes.bfloat16).astype(np.float32)),
    "width before height": (CONV, lambda: conv().swapaxes(2, 3)),
    "output's channels": (CONV, lambda: conv()[:, ::-1]),
    "multiplied by 2": (CONV, lambda: 2 * conv()),
}


@pytest.mark.parametrize("words", [*FAULTS, *WITHOUT_FLAGS])
def test_a_planted_fault_is_named_and_its_flags_reproduce_it(cli, words):
    line, actual = (FAULTS | WITHOUT_FLAGS)[words]
    np.save("theirs.npy", actual())
    cause = check(cli, line)["causes"][0]
    assert all(part in cause["explanation"] for part in words.split("|")), cause
    assert bool(cause["flags"]) == (words in FAULTS)
    assert not cause["flags"] or check(cli, f"{line} {shlex.join(cause['flags'])}")["match"]


def test_half_precision_is_named(cli):
    np.save("theirs.npy", conv(X.astype(np.float16), W.astype(np.float16)).astype(np.float16))
    assert "float16" in check(cli, CONV)["causes"][0]["explanation"]


def one_cell_off():
    out = conv()
    out[0, 2, 3, 3] += 0.01
    return out


@pytest.mark.parametrize(
    ("line", "noise"),
    [
        (CONV, lambda: RANDOM.normal(size=(1, 4, 7, 6))),
        (CONV, lambda: conv() + RANDOM.normal(0, 1e-3, (1, 4, 7, 6))),
        (CONV, one_cell_off),
        (CONV, lambda: conv() + RANDOM.normal(size=(1, 4, 7, 6)) * 1e-13),
        (WHOLE, lambda: reference.conv(WHOLE_X, WHOLE_W) - RANDOM.integers(0, 2, (1, 4, 7, 6))),
        (f"{WHOLE} --dtype float32", lambda: reference.conv(WHOLE_X, WHOLE_W) - RANDOM.integers(0, 2, (1, 4, 7, 6))),
        ("conv 1,2,3,5,8 --kernel 1", lambda: [[10, 17, 24, 38, 59]]),
        (WHOLE, lambda: RANDOM.integers(0, 256, (1, 4, 7, 6), np.uint8)),
        (WHOLE, lambda: np.zeros((1, 4, 7, 6), np.uint8)),
        ("conv 1,2,3 --kernel 4,5", lambda: [[3, 77]]),
        ("conv 1,2 --kernel 4,5", lambda: [[3.5]]),
        (POOL, lambda: np.ones((5, 5))),
        ("conv 0.01,0.02,0.03,0.04 --kernel 1,1", lambda: [[0, 0, 0]]),
    ],
)
def test_no_cause_is_named_for_noise(cli, line, noise):
    np.save("theirs.npy", noise())
    status, out, _ = cli.run(f"{line} --check theirs.npy")
    assert status == 1 and "no cause" in out


@pytest.mark.parametrize(
    ("actual", "where", "count"),
    [
        (lambda: conv(mode="edge"), "only at the border", 48),
        (one_cell_off, "only in channel 2", 1),
        (lambda: conv(b=None), "everywhere", 168),
    ],
)
def test_it_says_where(cli, actual, where, count):
    np.save("theirs.npy", actual())
    report = check(cli, CONV)
    assert (report["where"], report["differing"]) == (where, count)
    sizes = np.abs(actual() - conv())
    assert sizes[tuple(report["worst"][0]["index"])] == pytest.approx(sizes.max())
    assert report["largest_difference"] == pytest.approx(sizes.max())


@pytest.mark.parametrize("values", [lambda shape: RANDOM.normal(size=shape), lambda shape: np.full(shape, 0.1)])
def test_a_plain_float32_loop_matches_and_a_missing_term_does_not(cli, values):
    x, w = values((1, 512, 3, 3)).astype(np.float32), values((8, 512, 3, 3)).astype(np.float32)
    np.save("x.npy", x)
    np.save("w.npy", w)
    sums = np.cumsum((x * w).reshape(8, -1), axis=1)
    for actual, matches in ((sums[:, -1], True), (sums[:, -3], False)):
        np.save("theirs.npy", actual)
        assert check(cli, "conv x.npy --layout nchw --kernel w.npy")["match"] is matches


def test_rounding_in_earlier_layers_and_in_scaling_is_allowed_for(cli):
    x, kernel = RANDOM.integers(120, 128, (1, 1, 200, 200), np.uint8), RANDOM.normal(size=(1, 1, 3, 3))
    np.save("x.npy", x)
    np.save("k.npy", kernel[0, 0])
    scaled = (x / 255 - 0.485) / 0.229
    np.save("theirs.npy", 3 * reference.conv_by_taps(scaled, kernel).astype(np.float32))
    assert check(cli, "run x.npy --scale 1/255 --mean 0.485 --std 0.229 --layer 'conv -k k.npy' --layer 'conv -k 3'")[
        "match"
    ]


def test_integers_must_be_equal_unless_a_tolerance_is_given(cli):
    assert not check(cli, "conv 4611686018427387904,1 --kernel 1", "4611686018427387905,1")["match"]
    assert check(cli, "conv 100,200 --kernel 1 --atol 1", "101,199")["match"]
    assert check(cli, "conv 100,200 --kernel 1 --rtol 0.01", "101,198")["match"]
    assert check(cli, "conv nan,inf,1 --kernel 2", "nan,inf,2")["match"]
    assert not check(cli, "conv nan,inf,1 --kernel 2", "0,inf,2")["match"]


def test_flat_raw_and_hex_dumps(cli):
    out = reference.conv(WHOLE_X, WHOLE_W).astype(np.int32)
    out.tofile("y.bin")
    np.savetxt("y.txt", out.ravel(), "%d")
    Path("y.hex").write_text("@0\n" + " ".join(f"{value & 0xFFFFFFFF:X}" for value in out.ravel().tolist()))
    assert all(check(cli, WHOLE, name)["match"] for name in ("y.bin", "y.txt", "y.hex"))
    out.astype(np.int16).tofile("short.bin")
    assert check(cli, f"{WHOLE} --check-type int16", "short.bin")["match"]
    np.savetxt("digits.txt", conv().ravel(), "%.4e")
    assert "5 significant digits" in check(cli, CONV, "digits.txt")["causes"][0]["explanation"]
    np.savetxt("rounded.txt", conv().ravel(), "%.3f")
    assert "3 decimals" in check(cli, CONV, "rounded.txt")["causes"][0]["explanation"]


@pytest.mark.parametrize("ending", ["png", "jpg", "tif"])
@pytest.mark.parametrize("flags", ["--kernel gaussian5", "--kernel sobel-x", "--filters 5 --kernel-size 2"])
def test_a_picture_is_compared_with_the_one_that_we_write(cli, samples, ending, flags):
    line = f"conv {samples}/image.png {flags}"
    cli.ok(f"{line} -o y.{ending}")
    assert check(cli, line, f"y.{ending}")["match"]
    assert not check(cli, f"{line} --bias 9 --bgr", f"y.{ending}")["match"]


def test_an_image_tools_picture(cli, samples):
    x = np.asarray(Image.open(samples / "image.png"), int).transpose(2, 0, 1)[None]
    edges = reference.conv_by_taps(x, np.array([[[[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]]]), pad=ONE, mode="reflect")[
        0
    ].transpose(1, 2, 0)
    stretched = np.rint((edges - edges.min()) * 255 / np.ptp(edges))
    for pixels, rule in ((edges.clip(0, 255), "clip"), (stretched, "stretch")):
        Image.fromarray(pixels.astype(np.uint8)).save("y.png")
        flags = check(cli, f"conv {samples}/image.png --kernel sobel-x", "y.png")["causes"][0]["flags"]
        assert dict(zip(flags[::2], flags[1::2], strict=True)) == {
            "--pad": "same",
            "--pad-mode": "reflect",
            "--range": rule,
        }


def test_a_fault_in_one_layer_of_a_chain(cli):
    layers = "--layer 'conv --kernel w.npy --bias b.npy --pad same' --layer 'pool --size 3 --stride 2 --pad 1'"
    line = f"run x.npy --layout nchw {layers}"
    np.save("theirs.npy", pool(conv(w=W[:, :, ::-1, ::-1]), ceil=True))
    cause = check(cli, line)["causes"][0]
    assert "in layer 1, the kernel is flipped" in cause["explanation"] and "in layer 2" in cause["explanation"]
    assert check(cli, f"{line} {shlex.join(cause['flags'])}")["match"]


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e308])
@pytest.mark.parametrize(
    ("command", "holder"),
    [
        ("pool x.npy --global", "x"),
        ("pool x.npy --global", "y"),
        ("conv x.npy -k w.npy --kernel-layout oihw", "x"),
        ("conv x.npy -k w.npy --kernel-layout oihw", "w"),
        ("conv x.npy -k w.npy --kernel-layout oihw", "y"),
    ],
)
def test_a_wrong_value_is_reported_beside_one_that_is_huge_or_not_finite(cli, command, holder, value):
    arrays = {"x": np.arange(1.0, 13).reshape(1, 3, 2, 2), "w": np.ones((3, 3, 2, 2))}
    if holder in arrays:
        arrays[holder].flat[0] = value
    x, w = arrays["x"], arrays["w"]
    y = x.max((0, 2, 3)) if command.startswith("pool") else (x * w).sum((1, 2, 3))
    y[-1] = 7
    if holder == "y":
        y[0] = value
    for name, array in (arrays | {"y": y}).items():
        np.save(name, array)
    status, out, err = cli.run(f"{command} --layout nchw --check y.npy --json")
    assert (status, err) == (1, "")
    assert json.loads(out)["check"]["differing"] == (2 if holder == "y" else 1)


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (np.full((3, 3), 1 / 9), np.float32),
        (np.full((3, 3), 1 / 9), np.float64),
        (np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]]), np.float32),
        (np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]]), np.int32),
    ],
)
def test_a_tiff_of_exact_values_is_not_compared_with_pixels(cli, random, kernel, dtype):
    x = random.integers(0, 256, (12, 14), np.uint8)
    Image.fromarray(x).save("x.png")
    np.save("k.npy", kernel)
    y = reference.conv_by_taps(x[None, None].astype(float), kernel[None, None])[0, 0].astype(dtype)
    line = "conv x.png -k k.npy --check y.tif"
    tifffile.imwrite("y.tif", y)
    assert cli.json(line)["check"]["match"]
    y[3, 4] += 1
    tifffile.imwrite("y.tif", y)
    assert json.loads(cli.run(f"{line} --json")[1])["check"]["differing"] == 1


def test_a_float_tiff_of_pixels_matches_if_the_range_is_given(cli, random):
    x = random.integers(0, 256, (12, 14), np.uint8)
    Image.fromarray(x).save("x.png")
    y = reference.conv_by_taps(x[None, None].astype(float), np.full((1, 1, 3, 3), 1 / 9))[0, 0]
    tifffile.imwrite("y.tif", np.rint(y).astype(np.float32))
    assert cli.json("conv x.png -k box3 --range clip --check y.tif")["check"]["match"]

"""Layers on a picture with alpha: their explanations, tables, gradients and checks."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests import reference

SOBEL_X = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
BOX = np.full((3, 3), 1 / 9)
UNIT_WINDOW = {"groups": 1, "stride": (1, 1), "dilation": (1, 1), "pad": ((0, 0), (0, 0)), "output_padding": (0, 0)}


@pytest.fixture
def pixels(cli, random):
    """The pixels of a.png, as (H, W, RGBA)."""
    values = random.integers(1, 256, (6, 7, 4), np.uint8)
    Image.fromarray(values).save("a.png")
    return values.astype(float)


@pytest.fixture
def weights(cli, random):
    """The contents of w.npy: two filters that read the three colours."""
    values = random.integers(-3, 4, (2, 3, 2, 2))
    np.save("w.npy", values)
    return values


def as_nchw(picture):
    return picture.transpose(2, 0, 1)[None]


def as_hwc(batch):
    return batch[0].transpose(1, 2, 0).astype(float)


def filtered(picture, kernel):
    """Apply a 2-D kernel to each channel."""
    return (sliding_window_view(picture, kernel.shape, (0, 1)) * kernel).sum((-2, -1))


def premultiplied(pixels):
    return np.dstack([pixels[..., :3] * pixels[..., 3:] / 255, pixels[..., 3]])


def blurred(pixels):
    sums = filtered(premultiplied(pixels), BOX)
    return np.dstack([sums[..., :3] * 255 / sums[..., 3:], sums[..., 3]])


def edges(pixels):
    strength = np.hypot(filtered(pixels, SOBEL_X), filtered(pixels, SOBEL_X.T))
    return np.dstack([strength[..., :3], pixels[1:-1, 1:-1, 3]])


def product_table(cli, command, title="col @ col_W"):
    """The rows that the table `col @ col_W` shows, by their output positions."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "50")  # The matrices then stand one below another.
        text = re.sub(r"[][│]", " ", cli.ok(command))
    table = text.partition(f"\n{title}")[2].partition("\n\n")[0]
    rows = re.findall(r"^ *(\d+),(\d+) +(.+)$", table, re.MULTILINE)
    assert rows
    return {(int(row), int(column)): [float(cell) for cell in cells.split()] for row, column, cells in rows}


def verdict(cli, command, actual):
    np.save("actual.npy", actual.astype(np.float32))
    status, out, err = cli.run(f"{command} --check actual.npy --json")
    check = json.loads(out)["check"]
    assert (status, err) == (0 if check["match"] else 1, "")
    return check


def test_the_explanation_of_a_layer_on_the_colours_leaves_alpha_out(cli, pixels, weights):
    explanation = cli.json("conv a.png --kernel w.npy --explain 1,2,1")["explain"]
    window = as_nchw(pixels)[0, :3, 1:3, 2:4]
    assert_array_equal(explanation["window"], window)
    assert explanation["value"] == (window * weights[1]).sum()


def test_a_later_layer_is_explained_and_shown_from_the_colours(cli, pixels, weights, random):
    np.save("second.npy", second := random.integers(-3, 4, (3, 2, 2, 2)))
    maps = reference.conv(as_nchw(pixels)[:, :3], weights)
    expected = as_hwc(reference.conv(maps, second))
    command = "run a.png --layer 'conv --kernel w.npy' --layer 'conv --kernel second.npy'"

    explanation = cli.json(f"{command} --explain 2,3,1")["explain"]
    assert_array_equal(explanation["window"], maps[0, :, 2:4, 3:5])
    assert explanation["value"] == expected[2, 3, 1]

    for position, sums in product_table(cli, f"{command} --steps", "2.col @ col_W").items():
        assert_array_equal(sums, expected[position])


def test_a_layer_on_the_colours_of_a_blur_is_explained_with_the_blur_s_alpha(cli, pixels, weights):
    """The blur has to compute alpha too, though the layer after it reads only the colours."""
    command = "run a.png --layer 'conv --kernel box3' --layer 'conv --kernel w.npy'"
    explanation = cli.json(f"{command} --explain 1,2,0")["explain"]
    window = as_nchw(blurred(pixels))[0, :3, 1:3, 2:4]
    assert_allclose(explanation["window"], window, rtol=1e-5)
    assert explanation["value"] == pytest.approx((window * weights[0]).sum(), abs=1e-2)


def test_alpha_has_zero_gradient_in_a_layer_on_the_colours(cli, pixels, weights, random):
    np.save("dout.npy", dout := random.integers(-3, 4, (5, 6, 2)))
    cli.ok("conv a.png --kernel w.npy --dout dout.npy --dump d")
    dx, dw, db = reference.conv_gradients(as_nchw(pixels)[:, :3], weights, as_nchw(dout))
    assert_array_equal(np.load("d/dx.npy"), np.dstack([as_hwc(dx), np.zeros((6, 7))]))
    assert_array_equal(np.load("d/dW.npy"), dw)
    assert_array_equal(np.load("d/db.npy"), db)


def test_alpha_has_zero_gradient_in_a_transposed_layer_on_the_colours(cli, pixels, random):
    np.save("w.npy", weights := random.integers(-3, 4, (3, 2, 2, 2)))
    np.save("dout.npy", dout := random.integers(-3, 4, (7, 8, 2)))
    cli.ok("conv a.png --transposed --kernel w.npy --dout dout.npy --dump d")
    out, dx, dw = reference.conv_transpose(as_nchw(pixels)[:, :3], weights, as_nchw(dout), **UNIT_WINDOW)
    assert_array_equal(np.load("d/out.npy"), as_hwc(out))
    assert_array_equal(np.load("d/dx.npy"), np.dstack([as_hwc(dx), np.zeros((6, 7))]))
    assert_array_equal(np.load("d/dW.npy"), dw)


@pytest.mark.parametrize(
    "command",
    ["run a.png --layer 'activation relu'", "conv a.png --transposed --kernel box3", "conv a.png -k 2 --right-shift 1"],
)
def test_a_layer_without_a_rule_for_alpha_says_how_to_go_on(cli, pixels, command):
    message = cli.error(command)
    assert "does not support" in message and "--alpha channel" in message
    cli.ok(f"{command} --alpha channel")


def test_a_blur_has_a_gradient_only_if_alpha_is_plain_data(cli, pixels, random):
    np.save("dout.npy", dout := random.standard_normal((4, 5, 4)))
    command = "conv a.png --kernel box3 --dout dout.npy --dump d"
    message = cli.error(command)
    assert "(transparency), which has no gradient" in message and "--alpha channel" in message
    cli.ok(f"{command} --alpha channel")
    assert_allclose(np.load("d/dx.npy"), filtered(np.pad(dout, ((2, 2), (2, 2), (0, 0))), BOX), atol=1e-5)


def test_the_product_table_of_a_blur_comes_before_the_division_by_alpha(cli, pixels):
    expected = filtered(premultiplied(pixels), BOX)
    for position, sums in product_table(cli, "conv a.png --kernel box3 --steps").items():
        assert sums == pytest.approx([expected[position][0]], abs=0.051)


def test_the_figure_of_a_blur_has_the_sum_and_the_divided_value(cli, pixels):
    cli.ok("conv a.png --kernel box3 --figure f.svg")
    figure = Path("f.svg").read_text(encoding="utf-8")
    total, value = re.search(r"sum: [^≈]+≈ (\d+\.\d).*?output\[0, 0, 0\] ≈ (\d+\.\d)", figure).groups()
    assert float(total) == pytest.approx(filtered(premultiplied(pixels), BOX)[0, 0, 0], abs=0.1)
    assert float(value) == pytest.approx(blurred(pixels)[0, 0, 0], abs=0.1)


@pytest.mark.parametrize(
    ("command", "function"),
    [
        ("conv a.png --kernel box3", blurred),
        ("pool a.png --mode avg --size 3 --stride 1", blurred),
        ("conv a.png --kernel sobel", edges),
    ],
)
def test_a_check_accepts_the_right_result_and_finds_one_wrong_value(cli, pixels, command, function):
    expected = function(pixels)
    assert_allclose(cli.array(command), expected, rtol=1e-5)
    assert verdict(cli, command, expected)["match"]
    for channel in (1, 3):
        wrong = expected.copy()
        wrong[2, 3, channel] += 0.05
        assert not verdict(cli, command, wrong)["match"]


def test_a_check_of_a_blur_notices_that_alpha_was_taken_for_data(cli, pixels):
    unweighted = filtered(pixels, BOX)
    assert not verdict(cli, "conv a.png --kernel box3", unweighted)["match"]
    assert verdict(cli, "conv a.png --kernel box3 --alpha channel", unweighted)["match"]


def test_an_activation_and_its_check_leave_alpha_alone(cli, pixels):
    expected = blurred(pixels)
    expected[..., :3] = expected[..., :3].clip(0, 100)
    command = "conv a.png --kernel box3 --activation 'clip(0, 100)'"
    assert_allclose(cli.array(command), expected, rtol=1e-5)
    assert verdict(cli, command, expected)["match"]
    assert not verdict(cli, command, expected.clip(0, 100))["match"]

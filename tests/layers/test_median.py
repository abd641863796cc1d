"""Median pooling, against plain loops."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image


def plain_median(x, size, stride, pad):
    """Give the medians, and the gradient for a dout of ones. Padding takes no part."""
    positions = [range(-pad, side + pad - size + 1, stride) for side in x.shape]
    out, dx = np.zeros([len(starts) for starts in positions], x.dtype), np.zeros(x.shape)
    for row, column in np.ndindex(out.shape):
        top, left = positions[0][row], positions[1][column]
        places = [(top + down, left + across) for down, across in np.ndindex(size, size)]
        places = [place for place in places if 0 <= place[0] < x.shape[0] and 0 <= place[1] < x.shape[1]]
        values = [x[place] for place in places]
        out[row, column] = sorted(values)[len(values) // 2]
        dx[places[values.index(out[row, column])]] += 1
    return out, dx


@pytest.mark.parametrize("dtype", ["u1", "i8", "f2", "f4"])
@pytest.mark.parametrize(("size", "stride", "pad"), [(2, 2, 0), (3, 1, 1), (4, 3, 2), (5, 1, 0)])
def test_the_median_and_its_gradient(cli, random, dtype, size, stride, pad):
    np.save("x", x := random.integers(246, 256, (7, 9)).astype(dtype))
    expected, dx = plain_median(x, size, stride, pad)
    command = f"pool x.npy --mode median --size {size} --stride {stride} --pad {pad}"
    out = cli.array(f"{command} --dout ones --grads g.npz")
    assert out.dtype == x.dtype
    assert_array_equal(out, expected)
    assert_array_equal(np.load("g.npz")["dx"], dx)
    cli.ok(f"{command} --check result.npy")


def test_nan_spreads_through_a_median(cli):
    assert_array_equal(
        cli.array("pool 1,nan,3,4,5,6 --mode median --size 3 --stride 1 --pad 1"), [[np.nan] * 3 + [4, 5, 6]]
    )


def test_a_median_is_explained_drawn_and_diagnosed(cli, random):
    command = "pool '1,9,2,2;4,3,7,5' --mode median"
    assert "1, 3, [4], 9" in cli.ok(f"{command} --explain 0,0 --figure a.svg")
    assert "median(" in Path("a.svg").read_text()
    np.save("x", random.random((8, 8)))
    cli.array("pool x.npy --mode median")
    assert "median, not the maximum" in cli.run("pool x.npy --check result.npy")[1]
    assert "no weights" in cli.error("kernels 'median(3)'")


def test_an_even_median_filter_lies_where_scipy_puts_it(cli):
    Image.fromarray(np.array([[1, 5, 2, 9]], np.uint8)).save("a.png")
    cli.ok("filter a.png -k 'median(1x2)' -o b.png")
    assert np.asarray(Image.open("b.png")).tolist() == [[1, 5, 5, 9]]

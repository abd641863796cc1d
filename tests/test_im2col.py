"""The plain 2-D functions of im2col.py agree with the reference loops, and the public API agrees with them.

The arrays hold small integers, so every result is exact and pooling windows have ties.
"""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import convcli
from convcli.im2col import (
    col2im_2d,
    conv_backward_2d,
    conv_forward_2d,
    im2col_2d,
    max_pool_backward_2d,
    max_pool_forward_2d,
)
from tests import reference
from tests.cases import randoms


class Case(NamedTuple):
    x: np.ndarray
    weights: np.ndarray
    bias: np.ndarray
    size: tuple[int, int]
    stride: int
    pad: int

    @property
    def window(self):
        """The stride and padding as the reference takes them."""
        return {"stride": [self.stride] * 2, "pad": [(self.pad, self.pad)] * 2}


def small_integers(random, shape):
    return random.integers(-4, 5, shape).astype(np.float64)


@st.composite
def cases(draw, max_pad=2):
    random = draw(randoms)
    N, C, FN, FH, FW, stride = (draw(st.integers(1, 3)) for _ in range(6))
    pad = draw(st.integers(0, max_pad))
    H = draw(st.integers(max(1, FH - 2 * pad), 7))
    W = draw(st.integers(max(1, FW - 2 * pad), 7))
    x = small_integers(random, (N, C, H, W))
    weights = small_integers(random, (FN, C, FH, FW))
    return Case(x, weights, small_integers(random, FN), (FH, FW), stride, pad)


def assert_same(actual, expected):
    assert_array_equal(actual, expected, strict=True)


@given(cases(), randoms)
def test_plain_im2col_matches_the_loops_and_col2im_is_its_adjoint(case, random):
    x, _, _, size, stride, pad = case
    col = im2col_2d(x, *size, stride, pad)
    assert_same(col, reference.im2col(x, size, value=0.0, **case.window))
    dcol = small_integers(random, col.shape)
    dx = col2im_2d(dcol, x.shape, *size, stride, pad)
    assert dx.shape == x.shape
    assert (col * dcol).sum() == (x * dx).sum()


@given(cases(), randoms)
def test_plain_convolution_matches_the_loops(case, random):
    x, weights, bias, _, stride, pad = case
    out = conv_forward_2d(x, weights, bias, stride, pad)
    assert_same(out, reference.conv(x, weights, bias, **case.window))
    dout = small_integers(random, out.shape)
    gradients = conv_backward_2d(x, weights, dout, stride, pad)
    for actual, expected in zip(gradients, reference.conv_gradients(x, weights, dout, **case.window), strict=True):
        assert_same(actual, expected)


@given(cases(max_pad=0), randoms)
def test_plain_max_pooling_matches_the_loops(case, random):
    x, _, _, size, stride, _ = case
    out = max_pool_forward_2d(x, *size, stride)
    dout = small_integers(random, out.shape)
    expected_out, expected_dx = reference.pool(x, size, dout=dout, **case.window)
    assert_same(out, expected_out)
    assert_same(max_pool_backward_2d(x, dout, *size, stride), expected_dx)


@given(cases(), randoms)
def test_public_im2col_and_col2im_match_the_plain_versions(case, random):
    x, _, _, size, stride, pad = case
    col = im2col_2d(x, *size, stride, pad)
    assert_same(convcli.im2col(x, *size, stride, pad), col)
    dcol = small_integers(random, col.shape)
    assert_same(convcli.col2im(dcol, x.shape, *size, stride, pad), col2im_2d(dcol, x.shape, *size, stride, pad))


@given(cases(), randoms)
def test_public_convolution_matches_the_plain_version(case, random):
    x, weights, bias, _, stride, pad = case
    out = conv_forward_2d(x, weights, bias, stride, pad)
    assert_same(convcli.conv2d(x, weights, bias, stride=stride, pad=pad), out)

    layer = convcli.Convolution(weights, bias, stride, pad)
    assert_same(layer.forward(x), out)
    dout = small_integers(random, out.shape)
    dx, dW, db = conv_backward_2d(x, weights, dout, stride, pad)
    assert_same(layer.backward(dout), dx)
    assert_same(layer.dW, dW)
    assert_same(layer.db, db)


@given(cases(max_pad=0), randoms)
def test_public_max_pooling_matches_the_plain_version(case, random):
    x, _, _, size, stride, _ = case
    out = max_pool_forward_2d(x, *size, stride)
    assert_same(convcli.max_pool2d(x, size, stride=stride), out)

    layer = convcli.Pooling(*size, stride=stride)
    assert_same(layer.forward(x), out)
    dout = small_integers(random, out.shape)
    assert_same(layer.backward(dout), max_pool_backward_2d(x, dout, *size, stride))


@pytest.mark.parametrize(
    "imports",
    [
        "from convcli.im2col import im2col_2d; from convcli import im2col",
        "from convcli import im2col; from convcli.im2col import im2col_2d",
    ],
)
def test_the_module_never_hides_the_public_function(imports):
    """`convcli.im2col` names both. Only the first import in a process could mix them up, so this starts a new one."""
    script = f"""
{imports}
import convcli
from convcli.api import functions
assert im2col is convcli.im2col is functions.im2col
assert callable(im2col_2d)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parent.parent)

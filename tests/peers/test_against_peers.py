"""Differential tests: pytest -m peers"""

import os

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from convcli import Conv2D, notation
from convcli.api.call import Call
from convcli.layers.activations import ACTIVATIONS
from convcli.layers.constraints import constraint
from convcli.layers.convolution import Conv
from convcli.layers.initializers import INITIALIZERS, initializer
from convcli.layers.pooling import Pool
from tests.cases import our_window, pairs, randoms, windows

pytestmark = pytest.mark.peers
TORCH_MODES = {"zeros": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    return keras


def assert_same(call, out, tensors, random):
    assert_allclose(call.forward(), out.detach().numpy(), atol=1e-10)
    dout = random.normal(size=out.shape)
    out.backward(out.new_tensor(dout))
    for ours, tensor in zip(call.backward(dout), tensors, strict=False):
        assert_allclose(ours, tensor.grad.numpy(), atol=1e-10)


@given(case=windows(most_pad=2), random=randoms, groups=st.integers(1, 3))
def test_convolution_against_pytorch(torch, case, random, groups):
    lengths, size, window = case
    assume(window["mode"] in TORCH_MODES and min(lengths) > 2)
    arrays = [random.normal(size=shape) for shape in ((2, 2 * groups, *lengths), (3 * groups, 2, *size), 3 * groups)]
    x, w, b = tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    padded = torch.nn.functional.pad(x, window["pad"][1] + window["pad"][0], TORCH_MODES[window["mode"]])
    out = torch.nn.functional.conv2d(padded, w, b, window["stride"], 0, window["dilation"], groups)
    layer = Conv(*arrays[1:], our_window(window), groups=groups, kernel_layout="oihw")
    assert_same(Call(layer, arrays[0], "nchw"), out, tensors, random)


@given(
    lengths=pairs(4, 9),
    size=pairs(2, 4),
    stride=pairs(1, 4),
    pad=pairs(0, 1),
    switches=st.tuples(*[st.booleans()] * 3),
    random=randoms,
)
def test_pooling_against_pytorch(torch, lengths, size, stride, pad, switches, random):
    (average, ceil, count_pad), array = switches, random.integers(-3, 3, (2, 2, *lengths)).astype(float)
    if not average:
        array[random.random(array.shape) < 0.1] = np.nan
    x, functional = torch.tensor(array, requires_grad=True), torch.nn.functional
    out = (
        functional.avg_pool2d(x, size, stride, pad, ceil, count_pad)
        if average
        else functional.max_pool2d(x, size, stride, pad, 1, ceil)
    )
    assert_same(
        Call(Pool(size, notation.window(stride, pad, ceil=ceil), average, count_pad), array, "nchw"), out, [x], random
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("window", [{"strides": (2, 1), "padding": "same"}, {"dilation_rate": 2, "groups": 2}])
def test_conv2d_against_keras(keras, torch, random, activation, window):
    # Whole numbers put many sums exactly on the activations' corners.
    x, weights = (
        random.integers(-1, 2, (2, 6, 7, 2)).astype("f4"),
        [random.integers(-1, 2, shape).astype("f4") for shape in ((2, 3, 2 // window.get("groups", 1), 4), 4)],
    )
    settings = {"activation": activation, "bias_regularizer": "l1", "activity_regularizer": "l2", **window}
    ours = Conv2D(4, (2, 3), kernel_regularizer="l1_l2(0.1, 0.2)", **settings)
    theirs = keras.layers.Conv2D(4, (2, 3), kernel_regularizer=keras.regularizers.L1L2(0.1, 0.2), **settings)
    theirs.build(x.shape)
    for layer in (ours, theirs):
        layer.set_weights(weights)
    out = theirs(tensor := torch.tensor(x, requires_grad=True))
    dout, penalty = random.normal(size=out.shape).astype("f4"), sum(theirs.losses)
    ((out * torch.tensor(dout)).sum() + penalty).backward()
    found = [ours(x), ours.penalty, ours.backward(dout), ours.dW, ours.db]
    for own, other in zip(
        found, [out, penalty, tensor.grad, theirs.kernel.value.grad, theirs.bias.value.grad], strict=True
    ):
        assert_allclose(own, other.detach().numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", INITIALIZERS)
def test_initializers_against_keras(keras, random, name):
    keras.utils.set_random_seed(0)
    shape, levels = (3, 3, 60, 100), [0.01, 0.1, 0.5, 0.9, 0.99]
    theirs = keras.ops.convert_to_numpy(keras.initializers.get(name)(shape))
    assert_allclose(
        np.quantile(initializer(name)(random, shape), levels), np.quantile(theirs, levels), atol=0.08 * theirs.std()
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("MaxNorm", (1, [0, 1, 2])), ("MinMaxNorm", (1.5, 2, 0.7)), ("UnitNorm", ()), ("NonNeg", ())],
)
def test_constraints_against_keras(keras, random, name, arguments):
    w = random.normal(size=(3, 2, 4, 5)).astype("f4")
    assert_allclose(
        constraint(f"{name}{arguments}")(w),
        keras.ops.convert_to_numpy(getattr(keras.constraints, name)(*arguments)(w)),
        rtol=1e-5,
    )


def test_the_conventions_in_the_manual(cli, random):
    import cv2
    from scipy import ndimage, signal

    np.save("x.npy", x := random.normal(size=(9, 8)))
    np.save("k.npy", k := random.normal(size=(4, 2)))
    calls = {
        "--pad same": signal.correlate2d(x, k, "same"),
        "--pad same-lower": signal.correlate(x, k, "same"),
        "--pad same-lower --flip": signal.convolve2d(x, k, "same"),
        "--pad full --flip": signal.convolve2d(x, k),
        "--pad same-lower --pad-mode symmetric": ndimage.correlate(x, k),
        "--pad same --pad-mode symmetric --flip": ndimage.convolve(x, k),
        "--pad same-lower --pad-mode reflect": cv2.filter2D(x, -1, k),
        "--kernel 'gaussian(1.2)' --pad same --pad-mode symmetric": ndimage.gaussian_filter(x, 1.2),
        "--kernel gaussian11 --pad same --pad-mode reflect": cv2.GaussianBlur(x, (11, 11), 0),
    }
    for flags, theirs in calls.items():
        assert_allclose(cli.array(f"conv x.npy --kernel k.npy {flags}"), theirs, atol=1e-12, err_msg=flags)

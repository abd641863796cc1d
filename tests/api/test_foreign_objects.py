"""Arrays as other programs hold them, and our objects as other programs copy them."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from convcli import Conv2D, Convolution, Model, conv
from tests import reference


def unaligned(array):
    moved = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    assert not moved.flags.aligned
    return moved


LAYERS = {
    "a long signal": ((1, 1, 200_000), (2, 1, 3), {}),
    "a layer": ((2, 16, 40, 40), (16, 16, 3, 2), {}),
    "winograd": ((2, 48, 30, 30), (48, 48, 3, 3), {}),
    "depthwise": ((2, 8, 90, 90), (8, 1, 3, 3), {"groups": 8}),
    "transposed": ((2, 16, 40, 40), (16, 16, 3, 2), {"transposed": True, "stride": 2}),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
@pytest.mark.parametrize("name", LAYERS)
def test_unaligned_arrays_give_what_aligned_ones_give(random, name, dtype):
    x_shape, w_shape, settings = LAYERS[name]
    x, w, b = (random.integers(-9, 9, shape).astype(dtype) for shape in (x_shape, w_shape, w_shape[:1]))
    aligned_layer, layer = Convolution(w, b, **settings), Convolution(unaligned(w), unaligned(b), **settings)
    out = aligned_layer.forward(x)
    assert_array_equal(layer.forward(unaligned(x)), out)
    dout = random.integers(-2, 3, out.shape).astype(out.dtype)
    assert_array_equal(layer.backward(unaligned(dout)), aligned_layer.backward(dout))
    assert_array_equal(layer.dW, aligned_layer.dW)


@pytest.mark.parametrize("size", [3, 7, 45])
def test_an_unaligned_kernel_for_a_plane(random, size):
    x, kernel = random.random((300, 400), np.float32), random.random((size, size), np.float32)
    assert_array_equal(conv(unaligned(x), unaligned(kernel)), conv(x, kernel))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_narrow_floats_are_widened(random, dtype):
    x, w = (random.standard_normal(shape).astype(dtype) for shape in ((1, 2, 5, 5), (3, 2, 2, 2)))
    out = conv(x, w)
    assert out.dtype == np.float32
    assert_allclose(out, reference.conv(x.astype(float), w.astype(float)), atol=1e-5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_objects_that_were_called_can_be_copied(random, samples, duplicate):
    models = samples / "models"
    for layer, x in (
        (Model(models / "tiny.tflite"), np.load(models / "x.npy")),
        (Model(models / "tiny.onnx"), random.random((2, 3, 48, 64), np.float32)),
        (Conv2D(4, 3, activation="gelu", kernel_regularizer="l2"), random.random((1, 8, 8, 3), np.float32)),
    ):
        out = layer(x)
        assert_array_equal(duplicate(layer)(x), out)

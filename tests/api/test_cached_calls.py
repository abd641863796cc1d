import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from convcli import ConvError, Model, conv, conv2d, max_pool2d
from tests import reference


@pytest.mark.parametrize("side", [6, 70])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pad": 2, "stride": (2, 1), "flip": True},
        {"pad": "same", "pad_mode": "reflect", "dilation": 2, "activation": "relu"},
        {"layout": "nhwc", "kernel_layout": "oihw", "pad": 1},
        {"transposed": True},
    ],
)
def test_each_call_uses_its_own_arrays(settings, side, random):
    for _ in range(3):
        shape = (2, side, side, 3) if "layout" in settings else (2, 3, side, side)
        x, w, b = (random.integers(-9, 9, size) for size in (shape, (3, 3, 2, 3), 3))
        floats = [np.asfortranarray(array, np.float32) for array in (x, w, b)]
        out = conv2d(*floats, **settings)
        assert_array_equal(out, conv2d(x, w, b, **settings))
        assert out.dtype == np.float32 and out.flags.c_contiguous


def test_a_tiny_call_gives_the_same_bits_each_time(random):
    x, w = random.standard_normal((1, 5, 23), np.float32), random.standard_normal((7, 5, 3), np.float32)
    first = conv(x, w)
    assert first.tobytes() == conv(x, w).tobytes()
    assert_allclose(first, reference.conv(x, w, stride=(1,), dilation=(1,), pad=((0, 0),)), atol=1e-5)


def test_a_tiny_call_avoids_an_overflow_too():
    x, w = np.full((1, 1, 3), 3e38, np.float32), np.float32([[[1, 1, -1]]])
    assert [conv(x, w).item() for _ in range(2)] == [x[0, 0, 0]] * 2


def test_settings_that_are_equal_but_not_alike_are_not_confused():
    x = np.zeros((1, 1, 4, 4), np.float32)
    assert max_pool2d(x, 2, stride=1).shape == (1, 1, 3, 3)
    with pytest.raises(ConvError):
        max_pool2d(x, 2, stride=1, threads=0)
    assert max_pool2d(x, 2, stride=2).shape == (1, 1, 2, 2)


def test_no_array_is_kept_alive():
    arrays = [np.ones(shape, np.float32) for shape in ((1, 2, 9, 7), (4, 2, 3, 3), 4)]
    conv2d(*arrays)
    references = [weakref.ref(array) for array in arrays]
    del arrays
    assert [weak() for weak in references] == [None] * 3


def test_arrays_inside_a_tuple_are_told_apart_by_every_digit():
    for weight in (1.0000000001, 1.0000000002):
        assert_array_equal(conv(np.ones(4), (np.array([weight]),)), weight)


def test_scaling_that_is_given_as_an_array_is_done_in_the_wanted_type():
    x, std = np.full((1, 2, 3), 200, np.uint8), np.array([3.0, 7.0])
    out = conv(x, np.ones((1, 2, 1)), std=std, dtype="float64")
    assert_allclose(out, 200 / 3 + 200 / 7, rtol=1e-15)


def test_a_model_follows_its_attributes(samples):
    path, x = samples / "models/tiny.tflite", np.load(samples / "models/x.npy")
    model = Model(path)
    model(x)
    model.until = 1
    assert_array_equal(model(x), Model(path, until=1)(x))
    model.runtime = "no such runtime"
    with pytest.raises(ConvError, match="runtime"):
        model(x)

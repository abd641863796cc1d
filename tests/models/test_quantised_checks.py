"""What `check=` allows in a quantised model: values near a tie may round either way, and nothing else may differ."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convcli import Mismatch, Model
from tests.runtimes import Onnx

STEPS = np.arange(8).reshape(1, 1, 2, 4)
"""The values that each model reads. Halving an odd one gives a tie."""


def dequantized(model, source, scale, dtype):
    return model.add("DequantizeLinear", source, np.float32(scale), dtype(0))


def quantized(model, source, scale, dtype):
    return model.add("QuantizeLinear", source, np.float32(scale), dtype(0))


def conv(model, source, weight, dtype):
    """A 1x1 convolution in integers, whose input and output have the scale 1."""
    kernel = dequantized(model, np.ones((1, 1, 1, 1), np.int8), weight, np.int8)
    return quantized(model, model.add("Conv", dequantized(model, source, 1, dtype), kernel), 1, dtype)


def halved_in_floats(model, dtype):
    """The float layer's rounding error makes a tie of the QuantizeLinear uncertain."""
    return quantized(model, model.add("Mul", "x", np.float32(0.5)), 1, dtype)


def changed(array, flat_index, step):
    result = array.astype(int)
    result.flat[flat_index] += step
    return result.astype(array.dtype)


def assert_only_ties_may_move(model, expected, step):
    """The value at flat index 3 is 1.5 rounded up, and may be `step` lower. The one at index 4 is exactly 2."""
    function = Model(model.save("m.onnx"))
    assert_array_equal(function(model.x, check=expected), expected, strict=True)
    function(model.x, check=changed(expected, 3, -step))
    for index, wrong_step in ((3, 2 * step), (3, -2 * step), (4, step), (4, -step)):
        with pytest.raises(Mismatch):
            function(model.x, check=changed(expected, index, wrong_step))


def test_a_tie_of_an_int8_conv_may_round_either_way(cli):
    """ONNX Runtime may compute an int8 layer in floats."""
    model = Onnx(np.float32(STEPS))
    conv(model, quantized(model, "x", 1, np.int8), 0.5, np.int8)
    assert_only_ties_may_move(model, np.int8(np.rint(STEPS / 2)), step=1)


def test_a_tie_of_an_int8_conv_may_round_either_way_in_a_model_that_takes_int8(cli):
    model = Onnx(np.int8(STEPS))
    conv(model, "x", 0.5, np.int8)
    assert_only_ties_may_move(model, np.int8(np.rint(STEPS / 2)), step=1)


def test_a_tie_of_a_uint8_conv_has_to_round_to_even(cli):
    model = Onnx(np.float32(STEPS))
    conv(model, quantized(model, "x", 1, np.uint8), 0.5, np.uint8)
    function, expected = Model(model.save("m.onnx")), np.uint8(np.rint(STEPS / 2))
    function(model.x, check=expected)
    with pytest.raises(Mismatch):
        function(model.x, check=changed(expected, 3, -1))


def test_a_tie_after_a_float_layer_may_round_either_way(cli):
    model = Onnx(np.float32(STEPS))
    halved_in_floats(model, np.uint8)
    assert_only_ties_may_move(model, np.uint8(np.rint(STEPS / 2)), step=1)


def test_an_integer_conv_multiplies_what_is_uncertain_in_its_input(cli):
    model = Onnx(np.float32(STEPS))
    conv(model, halved_in_floats(model, np.uint8), 3, np.uint8)
    assert_only_ties_may_move(model, np.uint8(3 * np.rint(STEPS / 2)), step=3)

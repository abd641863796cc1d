"""Quantised and fixed-point layers against Python's own integers."""

from contextlib import nullcontext
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from convcli import ConvError, Convolution, avg_pool, conv, conv2d, max_pool
from convcli.layers.settings import Description
from convcli.network.binding import bind
from convcli.network.inputs import Input
from convcli.network.run import Run
from tests import integer_reference as exact
from tests import reference
from tests.cases import (
    always_compiled,
    forward,
    layouts,
    network_of,
    our_settings,
    randoms,
    tiny_tiles,
    torch_order,
    windows,
)
from tests.integer_reference import Factor

rules = st.sampled_from(exact.RULES)
words = st.builds("{}int{}".format, st.sampled_from(["", "u"]), st.sampled_from([2, 8, 8, 12, 16, 31, 32, 33, 63, 64]))
overflows = st.sampled_from(["saturate", "wrap"])


def values(random, dtype, shape):
    low, high = exact.limits(dtype)
    return random.integers(low, high, shape, dtype, endpoint=True)


def some_factor(random, channels, has_kernel=True):
    """Our settings, and the reference's factor for each channel."""
    count, form = random.choice([1, channels]), random.integers(3)
    if form == 0:
        input, kernel, output = (
            2 ** random.uniform(-8, 0),
            2 ** random.uniform(-9, 0, count),
            2 ** random.uniform(-4, 0),
        )
        ours = {"input_scale": input, "output_scale": output} | ({"kernel_scale": kernel} if has_kernel else {})
        factors = [Factor.factor_of_scales(input, each if has_kernel else 1, output) for each in kernel]
    elif form == 1:
        ours = {"multiplier": random.choice([2**30, 3 * 2**29, 2**31 - 1, 1518500250], count)}
        ours["shift"] = random.integers(-12, 3, count)
        factors = list(map(Factor, ours["multiplier"], ours["shift"], strict=False))
    else:
        ours = {"right_shift": random.integers(0, 9, count)}
        factors = [Factor(2**30, 1 - bits) for bits in ours["right_shift"]]
    return ours, factors * (channels // count)


def some_storing(random, rounding, dtype, overflow):
    low, high = exact.limits(dtype)
    zero = int(random.integers(max(low, -99), min(high, 99), endpoint=True))
    return {"rounding": rounding, "dtype": dtype, "overflow": overflow, "output_zero": zero}


@settings(max_examples=300)
@given(rules, words, overflows, st.sampled_from([4, 20, 31, 40, 62]), st.integers(-70, 31), randoms)
def test_every_rule_at_every_size(rounding, dtype, overflow, bits, shift, random):
    x = random.integers(-(2**bits), 2**bits, (1, 1, 40)) >> random.integers(0, bits, 40) << random.integers(2)
    x = x.clip(-(2**62), 2**62)
    multiplier = int(random.choice([0, 1, 2**30, 2**31 - 1, random.integers(2**31)]))
    storing = some_storing(random, rounding, dtype, overflow)
    out = conv(x, [1], multiplier=multiplier, shift=shift, **storing)
    assert out.tolist() == exact.finish(x, [Factor(multiplier, shift)], **storing)


@settings(max_examples=120)
@given(windows(most_pad=2), layouts, rules, words, overflows, st.integers(1, 2), st.booleans(), randoms)
def test_convolutions(case, layout, rounding, dtype, overflow, groups, tiny, random):
    lengths, size, window = case
    own, channels = random.choice(["int8", "uint8", "int16"]), random.integers(1, 3)
    x, w = values(random, own, (2, channels * groups, *lengths)), values(random, own, (2 * groups, channels, *size))
    bias, zero, zeros = random.integers(-999, 999, len(w)), values(random, own, ()).item(), values(random, own, len(w))
    factor, factors = some_factor(random, len(w))
    storing = some_storing(random, rounding, dtype, overflow) | {"activation": random.choice([None, "relu"])}
    value = 7 if window["mode"] == "zeros" and random.integers(2) else None
    centred = x.astype(int) - zero, w.astype(int) - zeros.reshape(-1, *[1] * (w.ndim - 1))
    totals = reference.conv(*centred, bias, groups, 7 - zero if value else 0, **window)
    ours = {"kernel": w, "bias": bias, "groups": groups, "kernel_layout": torch_order(len(size))} | factor | storing
    with tiny_tiles(tiny):
        network = network_of(
            "conv", x, layout, input_zero=zero, kernel_zero=zeros, **ours, **our_settings(window, value)
        )
        assert forward(network).tolist() == exact.finish(totals, factors, **storing)
    low, high = network.layers[0].accumulator_range()
    assert low <= totals.min() and totals.max() <= high


@settings(max_examples=60)
@given(windows(most_pad=1), layouts, rules, st.integers(1, 2), st.booleans(), randoms)
def test_transposed_layers(case, layout, rounding, groups, compiled, random):
    lengths, size, window = case
    window = {name: value for name, value in window.items() if name != "mode"} | {"output_padding": [0] * len(size)}
    x = values(random, "int8", (1, 2 * groups, *np.minimum(lengths, 3)))
    w = values(random, "int8", (2 * groups, 3, *size))
    assume(min(reference.stamps(x, w, groups, **window)[0]) > 0)
    totals = reference.conv_transpose(x.astype(int) + 9, w.astype(int), groups=groups, **window)[0]
    factor, factors = some_factor(random, 3 * groups)
    storing = some_storing(random, "double" if compiled else rounding, "int8", "saturate")
    ours = {"kernel": w, "groups": groups, "kernel_layout": torch_order(len(size), "io"), "transposed": True}
    with always_compiled() if compiled else nullcontext():
        network = network_of("conv", x, layout, input_zero=-9, **ours, **window, **factor, **storing)
        assert forward(network).tolist() == exact.finish(totals, factors, **storing)
    low, high = network.layers[0].accumulator_range()
    assert low <= totals.min() and totals.max() <= high


@settings(max_examples=40)
@given(rules, randoms)
def test_dense_layers(rounding, random):
    x, w, bias = values(random, "int8", (3, 20)), values(random, "int8", (5, 20)), random.integers(-999, 999, 5)
    factor, factors = some_factor(random, 5)
    storing = some_storing(random, rounding, "int8", "saturate")
    dense = Description("dense", kernel=w, kernel_layout="oi", bias=bias, input_zero=4, **factor, **storing)
    totals = (x.astype(int) - 4) @ w.T.astype(int) + bias
    assert Run(bind(Input(x), [dense])).compute().tolist() == exact.finish(totals, factors, **storing)


@settings(max_examples=100)
@given(windows(most_pad=1), layouts, rules, st.booleans(), st.booleans(), st.booleans(), randoms)
def test_averages(case, layout, rounding, count_pad, has_factor, tiny, random):
    lengths, size, window = case
    window = window | {"mode": "zeros", "ceil": bool(random.integers(2))}
    x = values(random, "int8", (1, 3, *lengths))
    taps = reference.Windows(x.shape, size, **window)
    totals, counts = np.zeros((2, 1, 3, *taps.outputs), int)
    for position in np.ndindex(*taps.outputs):
        cells = [cell for _, cell in taps.taps(position) if cell is not None or count_pad]
        totals[0, :, *position] = sum(x[0, :, *cell].astype(int) - 5 for cell in cells if cell is not None)
        counts[0, :, *position] = len(cells)
    assume(counts.all())
    factor, factors = some_factor(random, 3, has_kernel=False) if has_factor else ({}, [Factor(2**30, 1)] * 3)
    storing = some_storing(random, rounding if has_factor else random.choice(list(exact.PLAIN)), "int8", "saturate")
    ours = {"mode": "avg", "size": size, "count_pad": count_pad, "input_zero": 5} | our_settings(window)
    with tiny_tiles(tiny):
        out = forward(network_of("pool", x, layout, **ours, **factor, **storing))
    assert out.tolist() == exact.finish(totals, factors, counts=counts, **storing)


def test_averages_keep_the_input_type_and_every_bit():
    out = avg_pool(np.int8([[[-1, -2, 3, 2, 0, 1]]]), rounding="half-away")
    assert out.dtype == np.int8 and out.tolist() == [[[-2, 3, 1]]]
    assert avg_pool(np.array([[[2**60 + 1, 2**60 + 5]]]), dtype="int64").item() == 2**60 + 3


def test_a_maximum_is_requantised_too():
    out = max_pool(np.uint8([[[0, 3, 200, 255]]]), input_zero=9, output_zero=1, input_scale=1, output_scale=0.5, pad=1)
    assert out.dtype == np.uint8 and out.tolist() == [[[0, 255, 255]]]


@settings(max_examples=60)
@given(rules, st.sampled_from(["int8", "uint8", "int16"]), randoms)
def test_add(rounding, dtype, random):
    x, zeros = values(random, dtype, (1, 2, 30)), values(random, dtype, 3).tolist()
    scales = (2 ** random.uniform(-6, 0, 3)).tolist()
    reverse = Description("conv", kernel=np.eye(2, dtype=int)[::-1, :, None], dtype=dtype, kernel_layout="oiw")
    quantized = {"input_zero": zeros[:2], "input_scale": scales[:2], "output_zero": zeros[2], "output_scale": scales[2]}
    out = Run(
        bind(Input(x, "ncw"), [reverse, Description("add", with_=(0,), rounding=rounding, **quantized)])
    ).compute()
    spare_bits = 15 if dtype == "int16" else 20
    pairs = zip(x[:, ::-1].flat, x.flat, strict=True)
    sums = [exact.added(pair, zeros[:2], scales[:2], scales[2], rounding, spare_bits) for pair in pairs]
    assert out.dtype == dtype
    assert out.ravel().tolist() == [exact.store(total + zeros[2], dtype, "saturate") for total in sums]


@given(st.sampled_from(list(exact.PLAIN)), words, overflows, st.sampled_from(["float32", "float64"]), randoms)
def test_floats_that_become_integers(rounding, dtype, overflow, floats, random):
    x = random.integers(-40, 40, 30) / 4 * 2.0 ** random.choice([0, 0, 0, 21, 29, 61, 70], 30)
    x = np.concatenate([x, np.nextafter(np.array([0.5, -0.5, 1], floats), 0)]).astype(floats)
    expected = [exact.store(exact.PLAIN[rounding](Fraction(value)), dtype, overflow) for value in x.tolist()]
    assert conv(x, [1], rounding=rounding, dtype=dtype, overflow=overflow).tolist() == expected


def test_infinity_saturates_and_nan_is_refused():
    assert conv([np.inf, -np.inf], [1], dtype="int5", overflow="saturate", rounding="half-away").tolist() == [15, -16]
    for value, overflow in [(np.nan, "saturate"), (np.inf, "wrap")]:
        with pytest.raises(ConvError, match="int8 cannot hold NaN|does not fit in int8"):
            conv([value], [1], dtype="int8", overflow=overflow)


@pytest.mark.parametrize(
    ("ours", "dtype", "expected"),
    [
        ({"multiplier": 2**30, "shift": -2}, "int8", [127, 2, -1]),
        ({"input_scale": 1, "kernel_scale": 0.25, "output_scale": 2}, "int8", [127, 2, -1]),
        ({"right_shift": 3}, "int32", [137, 1, -2]),
        ({"input_zero": 1, "kernel_zero": 1}, "int32", [990, 0, -20]),
    ],
)
def test_defaults(ours, dtype, expected):
    out = conv2d(np.int8([[100, 1, -1]]), [[11]], **ours)
    assert out.dtype == dtype and out.tolist() == [expected]


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("relu6", [-5, -5, 15, 55]), ("hard_tanh", [-15, -5, 5, 5]), ("relu(max_value=2.56)", [-5, -5, 15, 21])],
)
def test_activations_clamp_at_real_values(activation, expected):
    scales = {"input_scale": 0.1, "kernel_scale": 1, "output_scale": 0.1, "output_zero": -5}
    assert conv(np.int8([-90, 0, 20, 100]), [1], activation=activation, **scales).tolist() == expected


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        ({"right_shift": 1, "multiplier": 5, "shift": 0}, "multiplier and right_shift both"),
        ({"input_scale": 1, "shift": 0}, "input_scale and shift both"),
        ({"multiplier": 5}, "Add shift"),
        ({"input_scale": 1}, "Add kernel_scale and output_scale"),
        ({"input_scale": 0, "kernel_scale": 1, "output_scale": 1}, "input_scale must be above 0"),
        ({"input_scale": 1, "kernel_scale": [1, -1], "output_scale": 1}, "kernel_scale must be above 0"),
        ({"input_scale": 1, "kernel_scale": 1, "output_scale": 1e-50}, "output_scale must be above 0 and fit"),
        ({"input_scale": 1e30, "kernel_scale": 1e30, "output_scale": 1}, "a factor of 1e\\+60"),
        (
            {"input_scale": 1, "kernel_scale": [1, 1, 1], "output_scale": 1},
            "3 values, but the layer has 2 output channels",
        ),
        ({"input_zero": 128}, "input_zero=128 does not fit in the input's type, int8"),
        ({"input_zero": [1, 2]}, "2 values, but the layer has 1 input"),
        ({"input_zero": 0.5}, "must be an integer"),
        ({"kernel_zero": -1}, "does not fit in the kernel's type, uint8"),
        ({"output_zero": 8, "dtype": "int4"}, "does not fit in the result's type, int4"),
        ({"multiplier": 2**31, "shift": 0}, "multiplier must be from 0"),
        ({"right_shift": -1}, "right_shift must be from 0"),
        ({"right_shift": 1, "dtype": "float32"}, "needs a result of integers"),
        ({"right_shift": 1, "bias": 0.5}, "pad values that are integers"),
        ({"right_shift": 1, "scale": 0.5}, "the input is float32"),
        ({"right_shift": 1, "activation": "tanh"}, "cannot use the activation tanh"),
        ({"right_shift": 1, "activation": "relu6"}, "without output_scale"),
        ({"right_shift": 1, "dtype": "int4"}, "does not fit in int4"),
        ({"bias": 0.5, "rounding": "floor"}, "Give an integer type"),
        ({"bias": 0.5, "rounding": "double", "dtype": "int8"}, "computes in floats"),
        ({"rounding": "nearest"}, "unknown rounding"),
        ({"dtype": "int65"}, "2 to 64 bits"),
    ],
)
def test_refusals(ours, words):
    with pytest.raises(ConvError, match=words):
        conv(np.int8([[[100, 2, 3]]]), np.ones((2, 1, 2), np.uint8), **ours)


@pytest.mark.parametrize("ours", [{"right_shift": 1}, {"input_zero": 1}, {"dtype": "int8", "overflow": "wrap"}])
def test_a_quantised_layer_has_no_gradient(ours):
    layer = Convolution(np.ones((1, 1, 2), int), None, **ours)
    out = layer.forward(np.int8([[[1, 2, 3]]]))
    with pytest.raises(ConvError, match="has no gradient"):
        layer.backward(out)

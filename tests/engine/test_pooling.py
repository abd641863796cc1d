import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from convcli import ConvError, Pooling, avg_pool2d, max_pool2d
from tests import reference
from tests.cases import backward, forward, layouts, network_of, our_settings, randoms, tiny_tiles, windows


@settings(max_examples=400)
@given(
    case=windows(most_pad=2),
    layout=layouts,
    random=randoms,
    dtype=st.sampled_from(["int8", "int64", "float16", "float32", "float64"]),
    switches=st.tuples(*[st.booleans()] * 3),
    value=st.sampled_from([None, None, 0, -2]),
)
def test_forward_and_backward_match_the_loops(case, layout, random, dtype, switches, value):
    lengths, size, window = case
    average, window["ceil"], tiny = switches
    assume(value is None or window["mode"] == "zeros")
    x = random.integers(-4, 3, (2, 3, *lengths)).astype(dtype)  # few values, so there are ties
    options = our_settings(window, value) | {"size": size, "mode": "avg" if average else "max"}
    try:
        expected, _ = reference.pool(x, size, average, value, **window)
    except ValueError, ZeroDivisionError:
        with pytest.raises(ConvError, match="only padding"):
            network_of("pool", x, **options)
        return
    dout = random.integers(-9, 9, expected.shape)
    with tiny_tiles(tiny):
        network = network_of("pool", x, layout, **options)
        out = forward(network)
        dx = backward(network, dout)[0]
    assert_allclose(out, expected, atol=1e-6)
    assert_allclose(dx, reference.pool(x, size, average, value, dout, **window)[1], atol=1e-4)
    assert average or out.dtype == dtype


def test_nan_propagates_and_the_last_one_takes_the_gradient():
    layer = Pooling(1, 3, stride=3)
    assert_array_equal(layer.forward([[[[np.nan, 9, np.nan, 1, 2, 3]]]]), [[[[np.nan, 3]]]])
    assert_array_equal(layer.backward([[[[5, np.inf]]]]), [[[[0, 0, 5, 0, 0, np.inf]]]])


@pytest.mark.parametrize("x", [np.zeros((1, 1, 2, 2), np.uint8), np.full((1, 1, 2, 2), -np.inf)])
def test_padding_does_not_win_a_tie_with_the_lowest_value(x):
    layer = Pooling(2, 2, stride=2, pad=1)
    assert_array_equal(layer.forward(x), x)
    assert layer.backward([[[[1, 2], [3, 4]]]]).ravel().tolist() == [1, 2, 3, 4]


def test_padding_counts_only_when_asked():
    assert avg_pool2d([[3, 6, 9]], (1, 3), stride=1, pad=(0, 1)).tolist() == [[4.5, 6, 7.5]]
    assert avg_pool2d([[3, 6, 9]], (1, 3), stride=1, pad=(0, 1), count_pad=True).tolist() == [[3, 6, 5]]


def test_a_window_as_large_as_the_picture():
    x = np.random.default_rng(0).integers(0, 65536, (1100, 1300)).astype(np.uint16)
    assert max_pool2d(x, x.shape).tolist() == [[x.max()]]
    assert_allclose(avg_pool2d(x, x.shape), [[x.mean()]], rtol=1e-7)


@pytest.mark.parametrize("sides", [(5,), (1100, 1000), (3, 4, 5)])
def test_global_pooling_forward_and_backward(random, sides):
    x = random.permutation(2 * np.prod(sides)).reshape(1, 2, *sides).astype(float)
    axes = tuple(range(2, x.ndim))
    dout = np.reshape([3.0, 5.0], (1, 2, *[1] * len(sides)))
    for mode, out, dx in (
        ("max", x.max(axes, keepdims=True), dout * (x == x.max(axes, keepdims=True))),
        ("avg", x.mean(axes, keepdims=True), np.broadcast_to(dout / np.prod(sides), x.shape)),
    ):
        network = network_of("pool", x, mode=mode, global_=True)
        assert_allclose(forward(network), out, strict=True)
        assert_allclose(backward(network, dout)[0], dx)

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from convcli import ConvError, conv, conv2d, conv_transpose
from convcli.engine import workers
from convcli.engine.tiles import Tile
from convcli.network.run import Run
from tests import reference
from tests.cases import (
    MODES,
    always_compiled,
    backend_name_of,
    backward,
    forward,
    from_layout,
    layouts,
    network_of,
    our_settings,
    pairs,
    randoms,
    tiny_tiles,
    to_layout,
    torch_order,
    windows,
)

TYPES = ["uint8", "int16", "int64", "float16", "float32", "float64", ">f4", ">i4"]


@st.composite
def layers(draw, types=TYPES):
    lengths, size, window = draw(windows())
    random = draw(randoms)
    groups = draw(st.integers(1, 3))
    dtype = np.dtype(draw(st.sampled_from(types)))
    images, channels, filters = (draw(st.integers(1, 3)) for _ in range(3))
    x = random.integers(0 if dtype.kind == "u" else -99, 99, (images, channels * groups, *lengths)).astype(dtype)
    w = random.integers(-9, 9, (filters * groups, channels, *size))
    b = random.integers(-9, 9, filters * groups)
    value = draw(st.sampled_from([None, -3])) if window["mode"] == "zeros" else None
    options = {"kernel": w, "bias": b, "groups": groups, "kernel_layout": torch_order(len(size))}
    return x, options | our_settings(window, value), {"groups": groups, "value": value or 0, **window}


@given(layers(), layouts, st.booleans())
def test_forward_matches_the_loops(case, layout, tiny):
    x, options, arguments = case
    with tiny_tiles(tiny):
        out = Run(network_of("conv", x, layout, **options)).compute()
    assert_array_equal(from_layout(out, layout), reference.conv(x, options["kernel"], options["bias"], **arguments))
    assert out.dtype == {"u": "int32", "i": "int32"}.get(x.dtype.kind, "float64" if x.itemsize == 8 else "float32")
    assert out.flags.c_contiguous


@given(layers(), layouts, st.booleans(), st.booleans(), st.sampled_from([None, "relu"]), randoms)
def test_backward_matches_the_loops(case, layout, tiny, flip, activation, random):
    x, options, arguments = case
    flipped = (slice(None), slice(None), *[slice(None, None, -1 if flip else 1)] * (x.ndim - 2))
    network = network_of("conv", x, layout, flip=flip, activation=activation, **options)
    dout = dsums = random.integers(-5, 5, network.output.shape)
    with tiny_tiles(tiny):
        results = backward(network, dout)
    if activation:
        dsums = dout * (reference.conv(x, options["kernel"][flipped], options["bias"], **arguments) > 0)
    dx, dw, db = reference.conv_gradients(x, options["kernel"][flipped], dsums, **arguments)
    for actual, expected in zip(results, (dx, dw[flipped], db), strict=True):
        assert_array_equal(actual, expected)


@given(layers(), st.data())
def test_any_part_of_the_output_can_be_computed_alone(case, data):
    x, options, arguments = case
    expected = reference.conv(x, options["kernel"], options["bias"], **arguments)
    *starts, last = (data.draw(st.integers(0, size - 1)) for size in expected.shape)
    index = (*(slice(start, None) for start in starts), slice(last, None, data.draw(st.sampled_from([1, 2, -2]))))
    assert_array_equal(network_of("conv", x, **options).lazily()[-1][index], expected[index])


@given(windows(most_pad=2), layouts, st.integers(1, 2), st.sampled_from(["int8", "float32"]), st.booleans(), randoms)
def test_transposed_matches_the_loops_both_ways(case, layout, groups, dtype, tiny, random):
    lengths, size, window = case
    rank = len(lengths)
    del window["mode"]
    window["output_padding"] = [
        random.integers(max(pair)) for pair in zip(window["stride"], window["dilation"], strict=True)
    ]
    x = random.integers(-99, 99, (2, 2 * groups, *np.minimum(lengths, 3))).astype(dtype)
    w = random.integers(-9, 9, (2 * groups, 3, *size))
    b = random.integers(-9, 9, 3 * groups)
    shape = reference.stamps(x, w, groups, **window)[0]
    assume(min(shape) > 0)
    dout = random.integers(-5, 5, shape)
    options = {"kernel": w, "bias": b, "kernel_layout": torch_order(rank, "io")}
    out, dx, dw = reference.conv_transpose(x, w, dout, groups=groups, **window)
    network = network_of("conv", x, layout, transposed=True, groups=groups, **options, **window)
    with tiny_tiles(tiny):
        results = forward(network), *backward(network, dout)
    out += b.reshape(-1, *[1] * rank)
    for actual, expected in zip(results, (out, dx, dw, dout.sum((0, *range(2, 2 + rank)))), strict=True):
        assert_array_equal(actual, expected)
        assert actual.dtype.kind == np.dtype(dtype).kind
    corner = Tile(range(random.integers(length) if axis != 1 else 0, length) for axis, length in enumerate(shape))
    assert_array_equal(network.part(1, corner), out[corner.slices])


def test_a_transposed_layer_of_many_tiles(random):
    x = random.integers(-9, 9, (1, 2, 700, 800), np.int8)
    w = random.integers(-9, 9, (2, 1, 3, 4))
    expected = np.zeros((1401, 1602), int)
    for channel, row, column in np.ndindex(2, 3, 4):
        expected[row::2, column::2][:700, :800] += x[0, channel] * w[channel, 0, row, column]
    assert_array_equal(conv_transpose(x, w, stride=2)[0, 0], expected)


@pytest.mark.parametrize(("taps", "backend_name"), [(5, "compiled lines"), (2000, "fft")])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_long_signals_take_the_fast_backends(random, taps, backend_name, layout):
    x = random.integers(-99, 99, (1, 2, 40000), np.int16)
    w = random.integers(-9, 9, taps)
    assert backend_name_of(x, layout, kernel=w) == backend_name
    out = from_layout(conv(to_layout(x, layout), w, pad="causal", layout=layout), layout)
    assert_array_equal(out[0], [np.convolve(signal, w[::-1])[:40000] for signal in x[0]])


def kernel_for(backend_name, random, channels):
    if backend_name == "separable":
        return np.outer(random.integers(1, 9, 5), random.integers(-9, -1, 7))[None, None].repeat(channels, 0)
    size = (63, 66) if backend_name == "fft" else random.integers(3, 6, 2)
    return random.integers(-9, 9, (channels, 1, *size))


@pytest.mark.parametrize("backend_name", ["compiled lines", "separable", "fft"])
@settings(max_examples=20)
@given(
    random=randoms,
    layout=layouts,
    dtype=st.sampled_from(["uint8", "uint16", "int64", "float32", "float64"]),
    stride=st.sampled_from([(1, 1), (1, 1), (1, 2), (2, 1)]),
    pad=st.tuples(pairs(0, 20), pairs(0, 20)),
    mode=st.sampled_from(MODES),
    channels=st.integers(1, 3),
    shared=st.booleans(),
    tiny=st.booleans(),
)
def test_fast_backends_match_the_loops(backend_name, random, layout, dtype, stride, pad, mode, channels, shared, tiny):
    stride = (1, 1) if backend_name == "fft" else stride
    w = kernel_for(backend_name, random, channels)
    w = w[:1].repeat(channels, 0) if shared else w
    x = random.integers(0, 65536 if dtype != "uint8" else 256, (1, channels, 120, 290)).astype(dtype)
    if x.dtype.kind == "f":
        x, w = x / 7, w / 3
        x[0, 0, 50, 100], x[0, -1, 0, 0] = random.choice([np.nan, np.inf, 1e30, 1.0], 2)
    options = {"kernel": w, "stride": stride, "pad": pad, "pad_mode": mode, "groups": channels, "kernel_layout": "oihw"}
    with tiny_tiles(tiny), always_compiled():
        assert backend_name_of(x, layout, **options) in (backend_name, "compiled pixels")
        out = forward(network_of("conv", x, layout, **options))
    expected = reference.conv_by_taps(x.astype(np.result_type(x, w)), w, stride, pad, mode)
    if x.dtype.kind != "f":
        assert_array_equal(out, expected)
        return
    finite = np.isfinite(expected)
    assert_array_equal(out[~finite], expected[~finite])
    size = reference.conv_by_taps(np.abs(x, dtype=float), np.abs(w), stride, pad, mode)
    assert (abs(out[finite] - expected[finite]) <= 30 * np.finfo(dtype).eps * size[finite]).all()


@settings(max_examples=30)
@given(randoms, layouts, pairs(1, 4), pairs(1, 3), st.booleans())
def test_dilated_filters_and_batches_of_narrow_images(random, layout, dilation, stride, shared):
    x = random.integers(-99, 99, (5, 3, 40, random.choice([40, 140])), np.int16)
    w = random.integers(-9, 9, (1 if shared else 3, 1, 3, 4)).repeat(3 if shared else 1, axis=0)
    spread = np.zeros((3, 1, 2 * dilation[0] + 1, 3 * dilation[1] + 1), int)
    spread[:, :, :: dilation[0], :: dilation[1]] = w
    settings = {"stride": stride, "dilation": dilation, "pad": 2, "groups": 3, "kernel_layout": "oihw"}
    out = from_layout(conv2d(to_layout(x, layout), w, layout=layout, **settings), layout)
    assert_array_equal(out, reference.conv_by_taps(x, spread, stride, ((2, 2), (2, 2))))


@pytest.mark.parametrize("kernel", [np.ones((5, 5)), np.ones((9, 9)), np.tri(40)])
@pytest.mark.parametrize("channels", [3, 6])
def test_a_tile_with_a_nan_is_redone_directly_in_interleaved_channels(kernel, channels, random):
    x = random.normal(size=(1, channels, 420, 400))
    x[0, 1, 200, 200] = np.nan
    out = from_layout(conv2d(to_layout(x, "channels_last"), kernel, layout="channels_last"), "channels_last")
    assert_allclose(
        out[..., 150:260, :], reference.conv_by_taps(x[..., 150 : 259 + len(kernel), :], kernel[None, None]), atol=1e-9
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fft_leaves_empty_areas_exactly_zero_and_faint_ones_accurate(dtype):
    w = np.random.default_rng(0).random((51, 51)) + 0.1
    for faint in (0, 1e-25):
        x = np.zeros((200, 200), dtype)
        x[20, 20], x[110, 110] = 1000, faint
        assert backend_name_of(x, kernel=w) == "fft"
        assert_allclose(conv2d(x, w), reference.conv_by_taps(x[None, None], w[None, None])[0, 0], rtol=1e-6)


@pytest.mark.parametrize(("top", "dtype"), [(2**24, "int32"), (2**31, "int64"), (2**53, "int64"), (2**60, "int64")])
def test_integers_stay_exact_past_each_float_type(top, dtype):
    x = top - np.random.default_rng(1).integers(0, 9, (1, 1, 3, 4))
    w = np.array([[[[3, -1], [1, 2]]]])
    out = conv2d(x, w)
    assert out.dtype == dtype and out.tolist() == reference.conv(x, w).tolist()


def test_sums_past_int64_are_refused_unless_floats_are_asked_for():
    with pytest.raises(ConvError, match="too large for int64"):
        conv2d([[2**62, 2**62]], [[1, 1]])
    assert conv2d([[2**62, 2**62]], [[1, 1]], dtype="float64").tolist() == [[2.0**63]]


@pytest.mark.parametrize(
    ("x", "dtype"), [(128, "int8"), (-1, "uint64"), (np.nan, "int32"), (2.0**63, "int64"), (7e4, "float16")]
)
def test_a_result_that_does_not_fit_its_type_is_an_error(x, dtype):
    with pytest.raises(ConvError, match=f"does not fit in {dtype}|{dtype} cannot hold NaN"):
        conv2d([[x]], [[1]], dtype=dtype)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups"),
    [((6, 16, 40, 40), (24, 16, 3, 3), 1), ((1, 256, 7, 7), (256, 256, 3, 3), 1), ((1, 2, 500, 600), (2, 1, 5, 5), 2)],
)
def test_results_do_not_depend_on_the_threads(x_shape, w_shape, groups):
    random = np.random.default_rng(2)
    x = random.standard_normal(x_shape, np.float32)
    w = random.standard_normal(w_shape, np.float32)
    results = []
    for threads in (1, 2, 5):
        with workers.using(threads):
            network = network_of("conv", x, kernel=w, groups=groups)
            out = forward(network)
            results.append([array.tobytes() for array in (out, *backward(network, out))])
    assert results[0] == results[1] == results[2]
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), w_shape[2:], (2, 3))
    expected = (
        np.einsum("nchwij,cij->nchw", windows, w[:, 0])
        if groups > 1
        else np.einsum("nchwij,fcij->nfhw", windows, w, optimize=True)
    )
    assert_allclose(out, expected, atol=1e-3)


@pytest.mark.parametrize("view", [np.s_[:, :, ::-1], np.s_[:, ::2, :, ::2], np.s_[..., ::-1]])
@pytest.mark.parametrize("w_shape", [(3, 3), (1, 1), (4, 1)])
def test_strided_and_fortran_inputs(view, w_shape):
    random = np.random.default_rng(3)
    x = random.integers(0, 9, (2, 3, 90, 300)).astype(np.float32)
    w = random.integers(-3, 4, w_shape)
    for variant in (x[view], np.asfortranarray(x)[view], np.broadcast_to(x[:, :, :1, :1], x.shape)):
        assert_array_equal(conv2d(variant, w), reference.conv_by_taps(variant, w[None, None]))

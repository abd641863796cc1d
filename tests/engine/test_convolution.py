import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from convcli import ConvError, conv2d
from convcli.api.call import Call
from convcli.engine import workers
from convcli.engine.tiles import Tile
from convcli.layers.convolution import Conv
from convcli.layers.weights import Turn
from tests import reference
from tests.cases import MODES, from_layout, layouts, our_window, pairs, randoms, tiny_tiles, to_layout, windows

TYPES = ["uint8", "int16", "int64", "float16", "float32", "float64", ">f4", ">i4"]


@st.composite
def layers(draw, types=TYPES):
    lengths, size, window = draw(windows())
    random, groups, dtype = draw(randoms), draw(st.integers(1, 3)), np.dtype(draw(st.sampled_from(types)))
    images, channels, filters = (draw(st.integers(1, 3)) for _ in range(3))
    x = random.integers(0 if dtype.kind == "u" else -99, 99, (images, channels * groups, *lengths)).astype(dtype)
    w, b = random.integers(-9, 9, (filters * groups, channels, *size)), random.integers(-9, 9, filters * groups)
    value = draw(st.sampled_from([None, -3])) if window["mode"] == "zeros" else None
    layer = Conv(w, b, our_window(window, value), groups=groups, kernel_layout="oihw")
    return x, layer, {"groups": groups, "value": value or 0, **window}


@given(layers(), layouts, st.booleans())
def test_forward_matches_the_loops(case, layout, tiny):
    x, layer, arguments = case
    with tiny_tiles(tiny):
        out = Call(layer, to_layout(x, layout), layout).forward()
    assert_array_equal(from_layout(out, layout), reference.conv(x, layer.kernel, layer.bias, **arguments))
    assert out.dtype == {"u": "int32", "i": "int32"}.get(x.dtype.kind, "float64" if x.itemsize == 8 else "float32")
    assert out.flags.c_contiguous


@given(layers(), layouts, st.booleans(), st.booleans(), randoms)
def test_backward_matches_the_loops(case, layout, tiny, flip, random):
    x, layer, arguments = case
    turn = np.s_[:, :, :: -1 if flip else 1, :: -1 if flip else 1]
    call = Call(layer._replace(turn=Turn(flip_rows=flip, flip_columns=flip)), to_layout(x, layout), layout)
    dout = random.integers(-5, 5, call.step.output.shape)
    with tiny_tiles(tiny):
        found = call.backward(to_layout(dout, layout))
    dx, dw, db = reference.conv_gradients(x, layer.kernel[turn], dout, **arguments)
    assert_array_equal(from_layout(found.dx, layout), dx)
    assert_array_equal(found.dW, dw[turn])
    assert_array_equal(found.db, db)


@given(layers(), st.data())
def test_any_part_of_the_output_can_be_computed_alone(case, data):
    x, layer, arguments = case
    step = Call(layer, x, "nchw").step
    starts = [data.draw(st.integers(0, size - 1)) for size in step.output.shape]
    index = (
        *(slice(start, None) for start in starts[:3]),
        slice(starts[3], None, data.draw(st.sampled_from([1, 2, -2]))),
    )
    assert_array_equal(step.lazily(x)[index], reference.conv(x, layer.kernel, layer.bias, **arguments)[index])


def path_of(x, layer, layout="nchw"):
    call = Call(layer, x, layout)
    return call.step.path(call.nchw, Tile.whole(call.step.output.shape)).name


def kernel_for(path, random, channels):
    if path == "separable":
        return np.outer(random.integers(1, 9, 5), random.integers(-9, -1, 7))[None, None].repeat(channels, 0)
    size = {"fft": (41, 44), "columns": (9, 8)}.get(path, random.integers(3, 6, 2))
    return random.integers(-9, 9, (channels, 1, *size))


@pytest.mark.parametrize("path", ["rows", "columns", "lanes", "separable", "fft"])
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
def test_fast_paths_match_the_loops(path, random, layout, dtype, stride, pad, mode, channels, shared, tiny):
    if path == "lanes":
        layout, channels, shared = "nhwc", channels + 16, False
    stride = (stride[0], 1) if path == "columns" else stride
    w = kernel_for(path, random, channels)
    w = w[:1].repeat(channels, 0) if shared else w
    x = random.integers(0, 65536 if dtype != "uint8" else 256, (1, channels, 120 if channels < 4 else 55, 290)).astype(
        dtype
    )
    if x.dtype.kind == "f":
        x, w = x / 7, w / 3
        x[0, 0, 50, 100], x[0, -1, 0, 0] = random.choice([np.nan, np.inf, 1e30, 1.0], 2)
    window = our_window({"stride": stride, "pad": pad, "dilation": 1, "mode": mode})
    layer = Conv(w, None, window, groups=channels, kernel_layout="oihw")
    assert path_of(to_layout(x, layout), layer, layout) == path
    with tiny_tiles(tiny):
        out = from_layout(Call(layer, to_layout(x, layout), layout).forward(), layout)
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


@pytest.mark.parametrize("kernel", [np.ones((5, 5)), np.ones((9, 9)), np.tri(25)])
@pytest.mark.parametrize("channels", [3, 6])
def test_a_tile_with_a_nan_is_redone_directly_in_interleaved_channels(kernel, channels, random):
    x = random.normal(size=(1, channels, 420, 400))
    x[0, 1, 200, 200] = np.nan
    out = from_layout(conv2d(to_layout(x, "nhwc"), kernel, layout="nhwc"), "nhwc")
    assert_allclose(
        out[..., 150:260, :], reference.conv_by_taps(x[..., 150 : 259 + len(kernel), :], kernel[None, None]), atol=1e-9
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fft_leaves_empty_areas_exactly_zero_and_faint_ones_accurate(dtype):
    w = np.random.default_rng(0).random((25, 25)) + 0.1
    for faint in (0, 1e-25):
        x = np.zeros((150, 150), dtype)
        x[30, 30], x[110, 110] = 1000, faint
        assert path_of(x, Conv(w)) == "fft"
        assert_allclose(conv2d(x, w), reference.conv_by_taps(x[None, None], w[None, None])[0, 0], rtol=1e-6)


@pytest.mark.parametrize(("top", "dtype"), [(2**24, "int32"), (2**31, "int64"), (2**53, "int64"), (2**60, "int64")])
def test_integers_stay_exact_past_each_float_type(top, dtype):
    x = top - np.random.default_rng(1).integers(0, 9, (1, 1, 3, 4))
    w = np.array([[[[3, -1], [1, 2]]]])
    out = conv2d(x, w)
    assert out.dtype == dtype and out.tolist() == reference.conv(x, w).tolist()


def test_sums_past_int64_are_refused_unless_floats_are_asked_for():
    with pytest.raises(ConvError, match="past int64"):
        conv2d([[2**62, 2**62]], [[1, 1]])
    assert conv2d([[2**62, 2**62]], [[1, 1]], dtype="float64").tolist() == [[2.0**63]]


@pytest.mark.parametrize(
    ("x", "dtype"), [(128, "int8"), (-1, "uint64"), (np.nan, "int32"), (2.0**63, "int64"), (7e4, "float16")]
)
def test_a_result_that_does_not_fit_its_type_is_an_error(x, dtype):
    with pytest.raises(ConvError, match=f"does not fit {dtype}"):
        conv2d([[x]], [[1]], dtype=dtype)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups"),
    [((6, 16, 40, 40), (24, 16, 3, 3), 1), ((1, 256, 7, 7), (256, 256, 3, 3), 1), ((1, 2, 500, 600), (2, 1, 5, 5), 2)],
)
def test_results_do_not_depend_on_the_threads(x_shape, w_shape, groups):
    random = np.random.default_rng(2)
    x, w = random.standard_normal(x_shape, np.float32), random.standard_normal(w_shape, np.float32)
    results = []
    for threads in (1, 2, 5):
        with workers.using(threads):
            call = Call(Conv(w, groups=groups, kernel_layout="oihw"), x, "nchw")
            out = call.forward()
            results.append([array.tobytes() for array in (out, *call.backward(out))])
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
    x, w = random.integers(0, 9, (2, 3, 90, 300)).astype(np.float32), random.integers(-3, 4, w_shape)
    for each in (x[view], np.asfortranarray(x)[view], np.broadcast_to(x[:, :, :1, :1], x.shape)):
        assert_array_equal(conv2d(each, w), reference.conv_by_taps(each, w[None, None]))

"""The compiled kernels, on every vector width, with each array ending where memory does."""

import ctypes
import mmap
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import prod
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from llvmlite import binding
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from convcli import ConvError, conv, conv2d
from convcli.engine import policy, workers
from convcli.engine.arrays import Scratch, empty_in_order
from convcli.geometry import ceil_div
from convcli.layers.kernels import named
from convcli.native import elementwise, llvm
from convcli.native.tables import check_bounds, reach_of
from convcli.network.run import Run
from tests import integer_reference, reference
from tests.cases import (
    always_compiled,
    backend_name_of,
    backward,
    forward,
    fresh_programs,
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

HOST = llvm.host()
PROCESSORS = {"host": HOST, "128 bits": HOST._replace(vector_bytes=16)}
if platform.machine() in ("x86_64", "AMD64"):
    PROCESSORS["128 bits"] = llvm.Processor("x86-64", "", 16, 16)
    if HOST.vector_bytes == 64:
        PROCESSORS["AVX2"] = llvm.Processor("x86-64-v3", "", 32, 16)
if not (HOST.vector_bytes == 64 and HOST.has_dot4):  # LLVM splits the vectors, and `emulated_dot4` does the rest.
    PROCESSORS["like AVX-512 with VNNI"] = HOST._replace(vector_bytes=64, registers=32, has_dot4=True)

every_processor = pytest.mark.parametrize("processor", PROCESSORS)
few_examples = settings(max_examples=25)


def guarded(shape, dtype):
    """An array followed by a page that may not be touched."""
    size = prod(shape) * np.dtype(dtype).itemsize
    room = ceil_div(size, mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    if sys.platform != "win32":
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + room), mmap.PAGESIZE, 0) == 0
    return np.ndarray(shape, dtype, memory, room - size)


def at_a_guard(array):
    copy = guarded(array.shape, array.dtype)
    copy[...] = array
    return copy


def emulated_dot4(sums, unsigned, signed):
    products = unsigned.view(np.int8).astype(np.int32, is_signed=False) * signed.view(np.int8).astype(np.int32)
    for place in range(4):
        sums += products.pick(range(place, 4 * sums.code.lanes, 4))
    return sums


@contextmanager
def running_on(processor, tiny=False):
    def buffer(scratch, name, shape, dtype, order=None):
        array = empty_in_order(shape, dtype, order or tuple(range(len(shape))), guarded)
        array[...] = np.nan if array.dtype.kind in "fc" else 99
        return array

    with (
        mock.patch.object(llvm, "host", lambda: PROCESSORS[processor]),
        mock.patch.object(llvm.Value, "plus_dot4", emulated_dot4 if "like" in processor else llvm.Value.plus_dot4),
        mock.patch.object(Scratch, "array", buffer),
        mock.patch("convcli.native.program.aligned", guarded),
        fresh_programs(),
        always_compiled(),
        tiny_tiles(tiny),
    ):
        yield


def guarded_result(kind, x, layout, **options):
    """The network, and its result as (N, C, ...)."""
    x = from_layout(at_a_guard(to_layout(x, layout)), layout)
    network = network_of(kind, x, layout, **options)
    return network, network.output_layout.to_engine(Run(network, allocate=guarded).compute())


@every_processor
@few_examples
@given(windows(), layouts, st.sampled_from([(1, 2), (3, 5), (2, 19)]), st.integers(1, 2), st.booleans(), randoms)
def test_layers_match_the_loops_both_ways(processor, case, layout, sizes, groups, tiny, random):
    lengths, size, window = case
    channels, filters = random.permutation(sizes)
    x = random.integers(-99, 99, (2, channels * groups, *lengths)).astype(random.choice(["int8", "float32"]))
    w = at_a_guard(random.integers(-9, 9, (filters * groups, channels, *size)).astype(np.float32))
    options = {"kernel": w, "groups": groups, "kernel_layout": torch_order(len(size))} | our_settings(window)
    with running_on(processor, tiny):
        network, out = guarded_result("conv", x, layout, **options)
        dout = at_a_guard(random.integers(-5, 5, out.shape).astype(np.float32))
        gradients = backward(network, dout)
    assert_array_equal(out, reference.conv(x, w, groups=groups, **window))
    for actual, expected in zip(gradients, reference.conv_gradients(x, w, dout, groups=groups, **window), strict=True):
        assert_array_equal(actual, expected)


@every_processor
@few_examples
@given(windows(most_pad=2), layouts, st.sampled_from([3, 17]), st.integers(1, 2), st.booleans(), randoms)
def test_transposed_layers_match_the_loops(processor, case, layout, filters, groups, tiny, random):
    lengths, size, window = case
    window = {name: value for name, value in window.items() if name != "mode"} | {"output_padding": [0] * len(size)}
    x = random.integers(-99, 99, (2, 2 * groups, *np.minimum(lengths, 3))).astype(np.float64)
    w = random.integers(-9, 9, (2 * groups, filters, *size))
    shape = reference.stamps(x, w, groups, **window)[0]
    assume(min(shape) > 0)
    options = {"kernel": w, "groups": groups, "kernel_layout": torch_order(len(size), "io"), "transposed": True}
    with running_on(processor, tiny):
        out = guarded_result("conv", x, layout, **options, **window)[1]
    assert_array_equal(out, reference.conv_transpose(x, w, np.zeros(shape), groups=groups, **window)[0])


@every_processor
@few_examples
@given(windows(), layouts, st.sampled_from([1, 3, 9, 20]), st.booleans(), st.booleans(), randoms)
def test_filters_per_channel_match_the_loops(processor, case, layout, channels, shared, tiny, random):
    lengths, size, window = case
    assume(len(size) < 3)
    shape = (1, channels, *lengths[:-1], lengths[-1] + random.integers(70 // channels))
    x = random.integers(0, 99, shape).astype(random.choice(["uint8", "int16", "float32", "float64"]))
    w = random.integers(-9, 9, (1 if shared else channels, 1, *size)).repeat(channels if shared else 1, 0)
    options = {"kernel": w, "groups": channels, "kernel_layout": torch_order(len(size))} | our_settings(window)
    with running_on(processor, tiny):
        out = guarded_result("conv", x, layout, **options)[1]
    assert_array_equal(out, reference.conv(x, w, groups=channels, **window))


@every_processor
@few_examples
@given(layouts, st.sampled_from([1, 3, 20]), pairs(1, 4), st.sampled_from(["max", "avg"]), st.booleans(), randoms)
def test_pooling_matches_numpy(processor, layout, channels, window, mode, tiny, random):
    size, stride = window
    assume(stride <= size)
    x = random.normal(size=(2, channels, *random.integers(7, 40, 2))).astype(np.float32)
    x.flat[random.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
    with running_on(processor, tiny):
        assert backend_name_of(x, layout, "pool", size=size, stride=stride, mode=mode).startswith("compiled")
        out = guarded_result("pool", x, layout, size=size, stride=stride, mode=mode)[1]
    cells = np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]
    with np.errstate(invalid="ignore"):
        assert_allclose(
            out, cells.max((4, 5)) if mode == "max" else cells.mean((4, 5)), atol=1e-6 if mode == "avg" else 0
        )


@every_processor
@few_examples
@given(layouts, st.sampled_from([(3, 3), (2, 5), (4,), (3, 1, 2)]), st.sampled_from("bBHifd"), st.booleans(), randoms)
def test_a_sorting_network_matches_numpy(processor, layout, size, dtype, tiny, random):
    x = random.integers(-(2**31), 2**31, (2, 3, *random.integers(5, 30, len(size)))).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[random.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
    stride = (*[1] * (len(size) - 1), int(random.integers(1, 3)))
    options = {"size": size, "stride": stride, "mode": "median", "pad": 1, "pad_mode": "reflect"}
    with running_on(processor, tiny):
        assert backend_name_of(x, layout, "pool", **options) == "sorting network"
        out = guarded_result("pool", x, layout, **options)[1]
    padded = np.pad(x, [(0, 0)] * 2 + [(1, 1)] * len(size), "reflect")
    cells = np.lib.stride_tricks.sliding_window_view(padded, size, tuple(range(2, x.ndim)))
    cells = np.sort(cells.reshape(*cells.shape[: x.ndim], -1)[..., :: stride[-1], :])
    assert_array_equal(out, np.where(np.isnan(cells[..., -1]), np.nan, cells[..., prod(size) // 2]))


@every_processor
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(
    ("backend_name", "size"), [("separable", (21, 6)), ("compiled lines", (19, 4)), ("fft", (61, 64))]
)
def test_high_kernels(processor, layout, backend_name, size, random):
    x = random.integers(0, 256, (1, 2, 190, 203), np.uint8)
    w = np.outer(*(random.integers(1, 4, side) for side in size))
    if backend_name != "separable":
        w[0, 0] += 1
    with running_on(processor):
        assert backend_name_of(x, layout, kernel=w) == backend_name
        out = guarded_result("conv", x, layout, kernel=w)[1]
    assert_array_equal(out, reference.conv_by_taps(x.astype(int), w[None, None]))


@every_processor
@settings(max_examples=40)
@given(st.lists(st.integers(1, 21), min_size=2, max_size=4), st.sampled_from(["float32", "float64"]), randoms)
def test_copies_between_any_two_orders(processor, shape, dtype, random):
    values, target = (empty_in_order(shape, dtype, tuple(random.permutation(len(shape))), guarded) for _ in range(2))
    values[...] = random.normal(size=shape)
    with running_on(processor):
        elementwise.copy(target, values)
    assert_array_equal(target, values)


@every_processor
@few_examples
@given(windows(most_pad=2), layouts, st.sampled_from([(1, 3), (1, 4), (2, 2)]), st.booleans(), randoms)
def test_packed_int16_layers_match_the_loops(processor, case, layout, split, tiny, random):
    lengths, size, window = case
    groups, channels = split
    x = random.integers(-(2**15), 2**15, (1, channels * groups, *lengths), np.int16)
    w = random.integers(-128, 128, (groups * random.choice([5, 17]), channels, *size), np.int8)
    value = -3 if window["mode"] == "zeros" else None
    options = {"kernel": w, "groups": groups, "kernel_layout": torch_order(len(size))} | our_settings(window, value)
    with running_on(processor, tiny):
        assert backend_name_of(x, layout, **options) == "compiled im2col in pairs"
        out = guarded_result("conv", x, layout, **options)[1]
    assert_array_equal(out, reference.conv(x, w, groups=groups, value=-3, **window))


@every_processor
@few_examples
@given(windows(most_pad=2), layouts, st.sampled_from([(1, 3), (1, 8), (2, 5)]), st.booleans(), randoms)
def test_layers_of_bytes_match_the_loops(processor, case, layout, split, tiny, random):
    lengths, size, window = case
    groups, channels = split
    x = random.integers(0, 256, (1, channels * groups, *lengths)).astype(random.choice(["int8", "uint8"]))
    w = random.integers(-128, 128, (groups * random.choice([5, 17]), channels, *size), np.int8)
    zero = int(random.choice([0, 7]))
    options = {"kernel": w, "groups": groups, "kernel_layout": torch_order(len(size))} | our_settings(window)
    options |= {"input_zero": zero, "dtype": "int32"}
    with running_on(processor, tiny):
        packing = "quads" if PROCESSORS[processor].has_dot4 else "pairs"
        assert backend_name_of(x, layout, **options) == f"compiled im2col in {packing}"
        out = guarded_result("conv", x, layout, **options)[1]
    assert_array_equal(out, reference.conv(x.astype(int) - zero, w, groups=groups, **window))


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the instruction is x86's")
@pytest.mark.parametrize(("name", "vector_bytes"), [("alderlake", 32), ("icelake-server", 64)])
def test_the_dot_product_of_bytes_compiles_to_its_instruction(name, vector_bytes):
    def emit(code, address):
        cells = code.memory_at(address, np.int32)
        cells.store(0, cells.vector(0).plus_dot4(cells.vector(16), cells.vector(32)))

    with (
        mock.patch.object(llvm, "host", lambda: llvm.Processor(name, "", vector_bytes, 16, True)),
        mock.patch.object(llvm, "cached_machine_code", wraps=llvm.cached_machine_code) as compiling,
    ):
        llvm.compiled(emit, emit, 1, np.dtype(np.int32))
    module = binding.parse_assembly(compiling.call_args.args[0].split("\n", 1)[1])
    assembly = binding.Target.from_default_triple().create_target_machine(name).emit_assembly(module)
    assert re.search(r"vpdpbusd\s+128\(", assembly)  # Only the signed operand can come from memory.


@every_processor
@pytest.mark.parametrize("rounding", integer_reference.RULES)
@pytest.mark.parametrize(
    ("layout", "dtype", "overflow"), [("channels_first", "int12", "wrap"), ("channels_last", "uint8", "saturate")]
)
def test_requantising_matches_python_s_integers(processor, rounding, layout, dtype, overflow, random):
    x = random.integers(-(2**20), 2**20, (2, 5, 67), np.int32) >> random.integers(0, 20, 67, np.int32)
    multipliers = [2**30, 2**31 - 1, 1518500250, 3 * 2**29, 2**30]
    shifts = [-2, -9, 2, 0, -70]
    bias = [0, 9, -99, 1, 0]
    storing = {"rounding": rounding, "dtype": dtype, "overflow": overflow, "output_zero": 70}
    totals = x + np.reshape(bias, (-1, 1))
    factors = list(map(integer_reference.Factor, multipliers, shifts, strict=False))
    with (
        running_on(processor),
        mock.patch("convcli.engine.rounding.Requantization.activated", side_effect=AssertionError),
    ):
        network, out = guarded_result(
            "conv", x, layout, kernel=[1], bias=bias, multiplier=multipliers, shift=shifts, **storing
        )
        seen = network.forward(np.empty_like(out)).seen[1]
    assert out.tolist() == integer_reference.finish(totals, factors, **storing)
    unclamped = integer_reference.finish(totals, factors, **storing | {"dtype": "int64"})
    assert sum(tile_seen.misfits for tile_seen in seen) == (out != unclamped).sum()
    assert (min(tile_seen.sums[0] for tile_seen in seen), max(tile_seen.sums[1] for tile_seen in seen)) == (
        totals.min(),
        totals.max(),
    )


@every_processor
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(("top", "backend_name"), [(8191, "winograd in pairs"), (8192, "compiled im2col in pairs")])
def test_winograd_is_exact_on_packed_int16(processor, layout, top, backend_name, random):
    x = random.choice([-top, top, 5], (2, 37, 9, 11))
    w = random.choice([-128, 127], (33, 37, 3, 3)).astype(np.int8)
    with running_on(processor, tiny=layout == "channels_last"):
        assert backend_name_of(x, layout, kernel=w, pad=1, kernel_layout="oihw") == backend_name
        assert_array_equal(
            guarded_result("conv", x, layout, kernel=w, pad=1, kernel_layout="oihw")[1], exact_layer(x, w)
        )


def test_a_compiled_overflow_is_an_error():
    with always_compiled(), pytest.raises(ConvError, match="holds 150, which does not fit in int8"):
        conv(np.int8([1, 100] * 50), [3], right_shift=1, dtype="int8")


def test_a_call_that_would_leave_its_array_is_refused():
    array = np.zeros((4, 5))
    assert check_bounds(array, reach_of(4, 5), reach_of(5)) is array
    for view, reaches in [
        (array, [reach_of(4, 5), reach_of(6)]),
        (array, [reach_of(2, -1)]),
        (array[::-1], [reach_of(2, 5)]),
    ]:
        with pytest.raises(IndexError):
            check_bounds(view, *reaches)


def exact_layer(x, w):
    cells = np.lib.stride_tricks.sliding_window_view(
        np.pad(x.astype(float), [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3)
    )
    return np.einsum("nchwij,fcij->nfhw", cells, w.astype(float), optimize=True)


@every_processor
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(("shape", "filters", "tiny"), [((2, 37, 11, 13), 50, True), ((1, 130, 16, 18), 33, False)])
def test_winograd_keeps_nan_and_infinity_in_their_windows(processor, layout, shape, filters, tiny, random):
    x = random.standard_normal(shape, np.float32)
    w = random.standard_normal((filters, shape[1], 3, 3), np.float32)
    expected = exact_layer(x, w)
    x[0, 3, 5, 4], x[-1, -1, -1, -1] = np.nan, np.inf
    expected[0, :, 4:7, 3:6], expected[-1, :, -2:, -2:] = np.nan, np.inf * w[:, -1, :0:-1, :0:-1]
    options = {"kernel": at_a_guard(w), "pad": 1, "kernel_layout": "oihw"}
    with running_on(processor, tiny):
        assert backend_name_of(x, layout, **options) == "winograd"
        assert_allclose(guarded_result("conv", x, layout, **options)[1], expected, atol=1e-4)


def with_spikes(values, random):
    return values * np.where(random.random(values.shape) < 2e-4, 1e9, 1)


INPUTS = {
    "normal": lambda x, random: x,
    "positive": lambda x, random: np.maximum(x, 0),
    "offset": lambda x, random: x + 1000,
    "spikes": with_spikes,
    "sparse": lambda x, random: x * (random.random(x.shape) < 0.03),
    "a fifth": lambda x, random: x * (random.random(x.shape) < 0.2),
    "eight decades": lambda x, random: x * 10 ** random.uniform(-4, 4, x.shape),
    "loud pixels": lambda x, random: x * 10 ** random.uniform(-6, 6, (len(x), 1, *x.shape[2:])),
    "loud channels": lambda x, random: x * 10 ** random.uniform(-6, 6, (1, x.shape[1], 1, 1)),
}
WEIGHTS = {
    "normal": lambda w, random: w,
    "pruned": lambda w, random: w * (random.random(w.shape) < 0.3),
    "strong centre": lambda w, random: w * np.pad([[1]], 1, constant_values=0.01),
    "mild centre": lambda w, random: w * np.pad([[1]], 1, constant_values=0.6),
    "eight decades": lambda w, random: w * 10 ** random.uniform(-4, 4, w.shape),
    "four decades": lambda w, random: w * 10 ** random.uniform(-2, 2, w.shape),
}


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("channels", [32, 300])
def test_the_error_stays_within_twice_that_of_im2col(inputs, weights, channels, random):
    x = INPUTS[inputs](random.normal(size=(2, channels, 20, 20)), random).astype(np.float32)
    w = WEIGHTS[weights](random.normal(size=(48, channels, 3, 3)), random).astype(np.float32)
    exact = exact_layer(x, w)
    size = exact_layer(np.abs(x), np.abs(w)) + 1e-300

    def error(**options):
        """Each error is measured against the size of its terms, so that the large outputs do not hide the small."""
        return np.sqrt(np.mean(((conv2d(x, w, pad=1, **options) - exact) / size) ** 2))

    assert error() <= 2 * error(algorithm="im2col")


@pytest.mark.parametrize("share", [0.01, 0.03, 0.06, 0.1])
def test_winograd_on_sparse_inputs_passes_our_own_check(cli, share, random):
    x = random.standard_normal((8, 32, 41, 41), np.float32)
    np.save("x.npy", x * (random.random(x.shape) < share))
    np.save("w.npy", random.standard_normal((64, 32, 3, 3), np.float32))
    with always_compiled():
        assert cli.json("conv x.npy -k w.npy --layout nchw --pad 1 -o y.npy")["path"] == "winograd"
    assert cli.json("conv x.npy -k w.npy --layout nchw --pad 1 --check y.npy")["check"]["match"]


def test_check_never_takes_winograd(cli, random):
    np.save("x.npy", random.standard_normal((2, 40, 20, 20), np.float32))
    np.save("w.npy", random.standard_normal((40, 40, 3, 3), np.float32))
    with always_compiled():
        assert cli.json("conv x.npy -k w.npy --layout nchw -o y.npy")["path"] == "winograd"
        assert cli.json("conv x.npy -k w.npy --layout nchw --check y.npy -o z.npy")["path"] == "compiled im2col"


@pytest.mark.parametrize("w_shape", [(1, 1, 1, 3), (20, 1, 1, 3)])
def test_a_sum_that_overflows_on_the_way_is_redone(w_shape):
    x = np.full((1, 1, 40, 50), 3e38, np.float32)
    w = np.ones(w_shape, np.float32) * np.float32([1, 1, -1])
    with always_compiled():
        assert_array_equal(conv2d(x, w), x[0, 0, 0, 0])


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("conv", (3, 40, 33, 31), {"filters": 40, "size": 3, "seed": 1}),
        ("conv", (3, 20, 33, 31), {"filters": 40, "size": 4, "stride": 2, "transposed": True, "seed": 1}),
        ("conv", (1, 3, 301, 400), {"kernel": "gaussian(3)"}),
        ("pool", (3, 20, 101, 100), {"size": 3, "mode": "avg"}),
    ],
)
def test_results_depend_on_neither_threads_nor_callers(kind, shape, options, random):
    x = random.standard_normal(shape, np.float32)

    def result(threads):
        with workers.using(threads):
            return forward(network_of(kind, x, **options)).tobytes()

    with ThreadPoolExecutor(4) as callers:
        assert len(set(callers.map(result, [1, 2, 3, 7] * 2))) == 1


def test_unaligned_arrays(random):
    x = random.integers(-9, 9, (2, 33, 30, 31))
    w = random.integers(1, 9, (34, 33, 3, 3))
    odd_x, odd_w = (np.frombuffer(b"." + a.astype("f4").tobytes(), "f4", offset=1).reshape(a.shape) for a in (x, w))
    with always_compiled():
        for kernel in (np.s_[:], np.s_[..., :2], np.s_[0, 0]):
            assert_array_equal(conv(odd_x, odd_w[kernel]), conv(x, w[kernel], algorithm="im2col"))


def test_a_batch_shares_the_cost_of_compiling():
    assert [policy.Policy(files).compiles(10**7, 10**7) for files in (0, 1, 150)] == [True, False, True]


@pytest.mark.parametrize(("size", "loads"), [((480, 640), False), ((2000, 2200), True)])
def test_only_large_commands_load_the_compiler(cli, random, size, loads):
    pixels = random.integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).save("in.bmp")
    script = "import sys; from convcli.cli.main import run; run(sys.argv[1:]); print('llvmlite' in sys.modules)"
    arguments = ["conv", "in.bmp", "-k", "sobel-x", "-q", "-o", "out.npy"]
    assert subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).strip() == str(loads)
    across = pixels[:, 2:].astype(int) - pixels[:, :-2]
    assert_array_equal(np.load("out.npy"), across[:-2] + 2 * across[1:-1] + across[2:])


@pytest.mark.parametrize("window", [{"mode": "edge"}, {"mode": "zeros", "stride": (2, 3)}])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_an_unsharp_mask_takes_two_passes_and_its_centre(random, window, layout):
    x = random.integers(0, 256, (1, 3, 50, 41), np.uint8)
    kernel = named("unsharp(1.5, 0.8)")
    window = window | {"pad": ((6, 7), (8, 5))}
    with always_compiled(), tiny_tiles():
        assert backend_name_of(x, layout, kernel=kernel, **our_settings(window)) == "separable"
        out = forward(network_of("conv", x, layout, kernel=kernel, **our_settings(window)))
    assert_allclose(out, reference.conv_by_taps(x.astype(float), kernel[None, None], **window), atol=1e-4)

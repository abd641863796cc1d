"""Layers and networks that are planned once and then run natively."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from convcli import ConvError, Model, avg_pool, conv, conv2d
from convcli.engine import workers
from convcli.engine.policy import Unplannable
from convcli.layers.activations import ACTIVATIONS
from convcli.layers.settings import Description
from convcli.native import gemm, threads
from convcli.network.binding import bind
from convcli.network.inputs import Input
from convcli.network.planning import plan
from convcli.network.run import Run
from tests import reference
from tests.cases import layouts, network_of, randoms, to_layout, without_programs


def random_layers(random, channels):
    """Layers that all keep the shape of the maps, so that any two can be added, and perhaps a classifier."""

    def convolution(groups):
        size = int(random.choice([1, 3]))
        weights = random.standard_normal((channels, channels // groups, size, size), np.float32) / (size * channels)
        options = {"kernel_layout": "oihw", "groups": groups, "pad": "same"}
        return Description("conv", kernel=weights, bias=random.standard_normal(channels, np.float32), **options)

    makers = [
        lambda number: convolution(1),
        lambda number: convolution(channels),
        lambda number: Description("batchnorm"),
        lambda number: Description("activation", activation=random.choice(["relu", "silu", "tanh", "leaky_relu"])),
        lambda number: Description("pool", size=3, stride=1, pad=1, mode=random.choice(["max", "avg"])),
        lambda number: Description("add", with_=[int(random.integers(number + 1))], activation="relu6"),
    ]
    layers = [makers[random.integers(len(makers))](number) for number in range(random.integers(2, 9))]
    if random.random() < 0.5:
        return layers
    weights = random.standard_normal((5, channels), np.float32)
    return [
        *layers,
        Description("pool", global_=True, mode="avg"),
        Description("dense", kernel=weights, kernel_layout="oi"),
        Description("activation", activation="softmax"),
    ]


@settings(max_examples=40)
@given(layouts, st.sampled_from([3, 12, 33]), st.sampled_from([1, 2**21]), randoms)
def test_a_network_s_program_agrees_with_numpy_in_float64(layout, channels, chunk_bytes, random):
    x = to_layout(random.standard_normal((2, channels, 9, 11), np.float32), layout)
    layers = random_layers(random, channels)
    with mock.patch("convcli.network.planning._CHUNK_BYTES", chunk_bytes):
        planned = plan(bind(Input(np.zeros_like(x), layout), layers), x)
    expected = Run(bind(Input(x.astype(float), layout), layers)).compute()
    outputs = [planned.output(x, (), count) for count in (1, 2, 2)]
    assert_allclose(outputs[0], expected, atol=1e-5 * np.abs(expected).max())
    assert len({out.tobytes() for out in outputs}) == 1


@pytest.mark.parametrize("runtime", ["tflite", "xnnpack"])
def test_no_python_runs_between_the_layers_of_a_classifier(samples, runtime):
    model, x = Model(samples / "models/tiny.tflite", runtime=runtime), np.load(samples / "models/x.npy")
    with without_programs():
        expected = Model(samples / "models/tiny.tflite", runtime=runtime)(x)
    model(np.zeros_like(x))
    with mock.patch.object(workers, "run", side_effect=AssertionError):
        assert_array_equal(model(x), expected)


@pytest.mark.parametrize(
    "name", [name for name, make in ACTIVATIONS.items() if name != "threshold" and make().is_arithmetic]
)
def test_fused_activations_are_accurate_on_every_size(name):
    sizes = np.geomspace(1e-30, 3e38, 4001, dtype=np.float32)
    x = np.concatenate([-sizes, sizes, np.linspace(-110, 110, 4001, dtype=np.float32), [np.nan, np.inf, -np.inf, 0]])
    x = x.astype(np.float32)
    with np.errstate(all="ignore"):
        expected = ACTIVATIONS[name]().forward(x.astype(float))
    for part in (np.abs(x) < 1e30, np.abs(x) != 1):  # The largest values are handed back to NumPy.
        actual = conv(x[part], np.float32([1]), activation=name)
        assert_allclose(actual, expected[part], rtol=4e-7, atol=2e-7 if "hard" in name else 1e-36)


def test_each_result_is_a_new_array(samples, random):
    model, x = Model(samples / "models/tiny.tflite", until=3), np.load(samples / "models/x.npy")
    first = model(x)
    kept = first.copy()
    second = model(~x)
    assert_array_equal(first, kept)
    assert not np.shares_memory(first, second) and not np.array_equal(first, second)


@pytest.mark.parametrize("w_shape", [(1, 1, 3, 3), (40, 1, 3, 3), (40, 40, 3, 3)])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_missing_values_stay_in_their_windows_and_cost_no_second_pass(w_shape, layout, random):
    groups = w_shape[0] // w_shape[1]
    x = random.integers(-9, 9, (1, w_shape[0], 12, 14)).astype(np.float32)
    x[0, 0, 5, 5], x[0, -1, 0, 13] = np.nan, np.inf
    w = random.integers(1, 9, w_shape).astype(np.float32)
    with mock.patch("convcli.network.network.Network.forward", side_effect=AssertionError):
        out = conv(to_layout(x, layout), w, groups=groups, layout=layout, kernel_layout="oihw", pad=1)
    with np.errstate(invalid="ignore"):
        expected = reference.conv(x, w, groups=groups, stride=(1, 1), dilation=(1, 1), pad=((1, 1),) * 2)
    assert_array_equal(out, to_layout(expected, layout))


def test_an_edge_strength_that_overflows_on_the_way_is_redone():
    assert_array_equal(conv2d(np.full((5, 40), 1.8e37, np.float32), "scharr") < 1e33, True)


def test_a_value_that_does_not_fit_is_refused_in_any_call():
    for value, fits in ((1, True), (100, False), (2, True)):
        x = np.full(70, value, np.int8)
        if fits:
            assert_array_equal(conv(x, np.int8([6]), right_shift=1, dtype="int8"), 3 * value)
        else:
            with pytest.raises(ConvError, match="300"):
                conv(x, np.int8([6]), right_shift=1, dtype="int8")


@pytest.mark.parametrize("shape", [(1, 1, 15, 15), (1, 1, 9, 9, 9)])
def test_a_large_kernel_that_is_given_as_a_layer_is_still_separated(shape):
    x = np.ones((1, 1, *[60 if len(shape) == 5 else 300] * (len(shape) - 2)), np.float32)
    run = Run(network_of("conv", x, kernel=np.ones(shape, np.float32)))
    assert_allclose(run.compute(), np.prod(shape), rtol=1e-6)
    assert run.forward.backends == {1: "separable"}


def test_long_work_returns_to_python_often(random):
    x, w = np.ones((2, 64, 100, 100), np.float32), np.ones((64, 64, 7, 7), np.float32)
    planned = plan(bind(Input(x, "nchw"), [Description("conv", kernel=w, kernel_layout="oihw")]), x)
    reports = []
    with workers.using(progress=lambda done, total: reports.append((done, total))):
        assert_array_equal(planned.output(x, (), 2), 64 * 49)
    assert len(reports) > 1 and reports == [(done + 1, len(reports)) for done in range(len(reports))]


def test_many_callers_share_one_model(samples, random):
    model = Model(samples / "models/tiny.onnx")
    batches = [random.random((4, 3, 48, 64), np.float32) for _ in range(6)]
    expected = [model(batch) for batch in batches]
    with ThreadPoolExecutor(6) as callers:
        assert_array_equal(list(callers.map(model, batches * 20)), expected * 20)


def test_helpers_go_back_to_sleep():
    conv(np.ones((2, 48, 30, 30), np.float32), np.ones((48, 48, 3, 3), np.float32), threads=2)
    deadline = time.monotonic() + 30
    while threads._awake and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not threads._awake


@pytest.mark.parametrize(("source", "dtype"), [("int8", "float32"), ("int8", "float64"), ("float32", "float64")])
@pytest.mark.parametrize("first", [{"kind": "conv", "kernel": np.ones((16, 16, 1, 1), np.int8)}, {"kind": "pool"}])
def test_a_fused_layer_works_in_its_own_type(source, dtype, first):
    x = np.full((1, 16, 4, 4), 5, source)
    layers = [Description(**first, dtype=dtype), Description("batchnorm", epsilon=8)]
    out = plan(bind(Input(x, "nchw"), layers), x).output(x, (), 1)
    assert_allclose(out, (80 if "kernel" in first else 5) / 3, rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("x", "options"),
    [(np.full((4, 4), 1e300), {"dtype": "float32"}), (np.ones((4, 4), np.float32), {"pad": 1, "pad_value": 1e300})],
)
def test_an_average_that_does_not_fit_is_refused(x, options):
    with pytest.raises(ConvError, match="does not fit in float32"):
        avg_pool(x, **options)


def test_later_layers_still_run_if_a_fallback_cannot_be_planned():
    x, w = np.ones((1, 64, 30, 30), np.float32), np.ones((64, 64, 3, 3), np.float32)
    layers = [Description("conv", kernel=w, kernel_layout="oihw"), Description("pool")]
    with mock.patch.object(gemm, "forward", side_effect=Unplannable):
        planned = plan(bind(Input(x, "nchw"), layers), x)
    assert planned.backends[1] == "NumPy"
    assert_array_equal(planned.output(x, (), 1), 64 * 9)


def test_a_stage_in_python_keeps_to_the_number_of_threads():
    x = np.ones((1, 2, 4, 4), np.float32)
    planned = plan(bind(Input(x, "nchw"), [Description("pool"), Description("activation", activation="mish")]), x)
    limits = []
    with mock.patch.object(workers, "run", lambda *_, **__: limits.append(workers.available_threads())):
        planned.output(x, (), 1)
    assert limits == [1]


def test_a_batch_that_is_cut_into_chunks_reports_its_progress():
    x = np.ones((3, 2, 4, 4), np.float32)
    with mock.patch("convcli.network.planning._CHUNK_BYTES", 1):
        planned = plan(bind(Input(x, "nchw"), [Description("pool"), Description("pool")]), x)
    reports = []
    with workers.using(progress=lambda done, total: reports.append((done, total))):
        planned.output(x, (), 1)
    assert reports == [(1, 3), (2, 3), (3, 3)]

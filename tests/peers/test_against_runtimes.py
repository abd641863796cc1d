"""Quantised layers against LiteRT and ONNX Runtime: no value may differ."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convcli import avg_pool, conv, conv_transpose
from convcli.engine.rounding import RUNTIMES
from convcli.layers.settings import Description
from convcli.network.binding import bind
from convcli.network.inputs import Input
from convcli.network.run import Run
from tests.runtimes import RESOLVERS, Quantized, litert, onnx_runtime

pytestmark = pytest.mark.peers
every_resolver = pytest.mark.parametrize("runtime", RESOLVERS)
seeds = pytest.mark.parametrize("seed", range(6))
ACTIVATIONS = [None, "relu", "hard_tanh", "relu6"]  # in the order of TFLite's numbers


def some(random, shape, dtype="int8"):
    limits = np.iinfo(dtype)
    zero = int(random.integers(limits.min, limits.max))
    return Quantized(random.integers(limits.min, limits.max + 1, shape, dtype), random.uniform(0.01, 0.1), zero)


def weights(random, shape, axis=0):
    return Quantized(random.integers(-127, 128, shape, np.int8), random.uniform(0.001, 0.004, shape[axis]), 0, axis)


def bias_for(random, x, w):
    return Quantized(random.integers(-9999, 9999, len(w.scale), np.int32), np.float32(x.scale) * np.float32(w.scale))


def quantization(x, w, y):
    sides = {"input": x, "kernel": w, "output": y}
    return {f"{side}_{name}": getattr(each, name) for side, each in sides.items() for name in ("scale", "zero")}


@every_resolver
@seeds
@pytest.mark.parametrize("depthwise", [False, True])
def test_convolutions(runtime, seed, depthwise):
    random = np.random.default_rng(seed)
    (stride, dilation), activation = [(1, 1), (2, 1), (1, 2)][seed % 3], seed % 4
    x = some(random, (2, 41, 38, 32))
    w = weights(random, (1, 3, 3, 64), 3) if depthwise else weights(random, (64, 3, 3, 32))
    b, y = bias_for(random, x, w), some(random, (2, -(-41 // stride), -(-38 // stride), 64))
    y = y._replace(scale=y.scale / (4 if depthwise else 1))
    options = {"strideH": stride, "strideW": stride, "dilationHFactor": dilation, "dilationWFactor": dilation}
    options |= {"fusedActivationFunction": activation} | ({"depthMultiplier": 2} if depthwise else {})
    names = ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions") if depthwise else ("CONV_2D", "Conv2DOptions")
    theirs = litert(runtime, names[0], (names[1], options), [x], [w, b], y)()
    window = {"stride": stride, "dilation": dilation, "pad": "same", "layout": "nhwc", "depthwise": depthwise}
    window |= {} if depthwise else {"kernel_layout": "ohwi"}
    rules = {"rounding": RUNTIMES[runtime]["conv"], "activation": ACTIVATIONS[activation]}
    assert_array_equal(conv(x.values, w.values, b.values, **window, **rules, **quantization(x, w, y)), theirs)


@every_resolver
@seeds
def test_dense_layers(runtime, seed):
    random = np.random.default_rng(seed)
    x, w, y = some(random, (900, 70)), weights(random, (50, 70)), some(random, (900, 50))
    b = bias_for(random, x, w)
    w, b = w._replace(scale=w.scale[:1]), b._replace(scale=b.scale[:1])
    theirs = litert(runtime, "FULLY_CONNECTED", ("FullyConnectedOptions", {}), [x], [w, b], y)()
    ours = {"kernel": w.values, "bias": b.values, "kernel_layout": "oi", "rounding": RUNTIMES[runtime]["dense"]}
    assert_array_equal(
        Run(bind(Input(x.values), [Description("dense", **ours, **quantization(x, w, y))])).compute(), theirs
    )


@seeds
def test_add(seed):
    random = np.random.default_rng(seed)
    a, b, y = (some(random, (1, 200, 200, 2)) for _ in range(3))
    b = b._replace(values=np.ascontiguousarray(a.values[..., ::-1]))
    theirs = litert("tflite", "ADD", ("AddOptions", {}), [a, b], [], y)()
    reverse = Description("conv", kernel=[[[[0, 1], [1, 0]]]], dtype="int8", kernel_layout="hwio")
    inputs = {"input_scale": [b.scale, a.scale], "input_zero": [b.zero, a.zero]}
    add = Description("add", with_=(0,), output_scale=y.scale, output_zero=y.zero, **inputs)
    assert_array_equal(Run(bind(Input(a.values, "nhwc"), [reverse, add])).compute(), theirs)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_average_pooling(size, random):
    x = some(random, (1, 31, 30, 8))
    options = {"strideH": 2, "strideW": 2, "filterHeight": size, "filterWidth": size}
    y = x._replace(values=x.values[:, ::2, ::2])
    theirs = litert("tflite", "AVERAGE_POOL_2D", ("Pool2DOptions", options), [x], [], y)()
    assert_array_equal(avg_pool(x.values, size, stride=2, pad="same", layout="nhwc", rounding="half-away"), theirs)


@seeds
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_onnx_runtime_s_convolution(seed, rank):
    random, groups = np.random.default_rng(seed), 1 + seed % 2
    x, y = some(random, (2, 8, *[round(3000 ** (1 / rank))] * rank), "uint8"), some(random, (), "uint8")
    w = some(random, (12, 8 // groups, *[3] * rank), "uint8")._replace(scale=random.uniform(0.001, 0.004, 12))
    b, arrays = bias_for(random, x, w).values, []
    for each in (x, w, y):
        arrays += [each.values, np.float32(each.scale), np.uint8(each.zero)]
    del arrays[6]
    theirs = onnx_runtime("QLinearConv", [*arrays, b], pads=[1] * 2 * rank, group=groups)
    ours = {"pad": 1, "groups": groups, "rounding": RUNTIMES["onnxruntime"]["conv"]}
    assert_array_equal(conv(x.values, w.values, b, **ours, **quantization(x, w, y)), theirs)


def test_onnx_runtime_s_bare_accumulators(random):
    x, w = some(random, (1, 4, 20, 20), "uint8"), some(random, (6, 4, 3, 3), "uint8")
    arrays = [x.values, w.values, np.uint8(x.zero), np.uint8(w.zero)]
    theirs = onnx_runtime("ConvInteger", arrays, pads=[1] * 4)
    assert_array_equal(conv(x.values, w.values, pad=1, input_zero=x.zero, kernel_zero=w.zero), theirs, strict=True)


@seeds
def test_transposed_convolution(seed):
    random = np.random.default_rng(seed)
    x, w, y = some(random, (1, 20, 21, 16)), weights(random, (24, 3, 3, 16)), some(random, (1, 40, 42, 24))
    b, shape = bias_for(random, x, w), Quantized(np.int32(y.values.shape), [])
    options = ("TransposeConvOptions", {"strideH": 2, "strideW": 2})
    theirs = litert("tflite", "TRANSPOSE_CONV", options, [], [shape, w, x, b], y)()
    ours = {"stride": 2, "pad": "same", "layout": "nhwc", "kernel_layout": "ohwi"}
    assert_array_equal(conv_transpose(x.values, w.values, b.values, **ours, **quantization(x, w, y)), theirs)

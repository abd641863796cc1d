"""`check=` on random models: a runtime's own output always passes, and the same output with an error never does."""

import numpy as np
import pytest

from convcli import Mismatch, Model
from tests.onnx_cases import floats
from tests.runtimes import RESOLVERS, Onnx, Quantized, Tflite

pytestmark = pytest.mark.peers
ACTIVATIONS = ["Relu", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Elu", "Softplus", "Softsign", "Mish", "Gelu"]
SHAPE = (1, 3, 20, 18)


def random_onnx(random):
    """Blocks as in ResNet, MobileNet and EfficientNet, with or without a classifier at the end."""
    model = Onnx(floats(random, *SHAPE) * np.float32(random.choice([1, 4])), opset=20)
    maps, channels, side = "x", SHAPE[1], min(SHAPE[2:])

    def conv(source, inputs, filters, size, groups=1):
        weights = floats(random, filters, inputs // groups, size, size) * np.float32(
            1.5 / size / (inputs / groups) ** 0.5
        )
        return model.add("Conv", source, weights, floats(random, filters), pads=[size // 2] * 4, group=groups)

    def activated(source):
        if random.random() < 0.3:
            return model.add("Mul", source, model.add("Sigmoid", source))
        return model.add(str(random.choice(ACTIVATIONS)), source)

    for block in [
        "conv",
        *random.choice(["conv", "depthwise", "residual", "excite", "pool", "concat"], random.integers(7)),
    ]:
        if block == "conv":
            filters = int(random.choice([4, 8, 24]))
            maps, channels = activated(conv(maps, channels, filters, int(random.choice([1, 3])))), filters
        elif block == "depthwise":
            maps = activated(conv(maps, channels, channels, 3, groups=channels))
        elif block == "residual":
            maps = model.add("Add", maps, activated(conv(maps, channels, channels, 3)))
        elif block == "excite":
            gate = conv(model.add("GlobalAveragePool", maps), channels, channels, 1)
            maps = model.add("Mul", maps, model.add("Sigmoid", gate))
        elif block == "concat":
            maps, channels = model.add("Concat", maps, conv(maps, channels, 4, 1), axis=1), channels + 4
        elif side >= 4:
            maps, side = model.add("MaxPool", maps, kernel_shape=[2, 2], strides=[2, 2]), side // 2
    if random.random() < 0.5:
        features = model.add("Flatten", model.add("GlobalAveragePool", maps))
        scores = model.add("Gemm", features, floats(random, 10, channels), floats(random, 10), transB=1)
        model.add(str(random.choice(["Softmax", "Sigmoid", "Relu"])), scores)
    return model


def quantize(model, dtype):
    """With ONNX Runtime's own quantiser. Weights get seven bits, as its kernels for AVX2 saturate on eight."""
    from onnxruntime import quantization

    batches = iter([{"x": model.x}])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(batches, None)})()
    kind = getattr(quantization.QuantType, dtype)
    source = model.save("floats.onnx")
    quantization.quantize_static(source, "m.onnx", reader, per_channel=True, reduce_range=True, activation_type=kind)


def random_tflite(random):
    def steps(values=0):
        return Quantized(np.int8(values), random.uniform(0.03, 0.06), int(random.integers(-40, 40)))

    model, channels = Tflite(), 8
    state = steps(random.integers(-128, 128, (1, 12, 10, channels)))
    maps = model.input(state)
    for block in ["conv", *random.choice(["conv", "residual", "gate", "tanh"], random.integers(6))]:
        scales, output = random.uniform(0.001, 0.002, channels), steps()
        if block == "tanh":
            output = Quantized(np.int8(0), 1 / 128)
            maps = model.add("TANH", None, [maps], output)
        elif block == "gate":
            gate = model.add("LOGISTIC", None, [maps], Quantized(np.int8(0), 1 / 256, -128))
            maps = model.add("MUL", ("MulOptions", {}), [maps, gate], output)
        else:
            weights = Quantized(random.integers(-127, 128, (channels, 3, 3, channels), np.int8), scales)
            bias = Quantized(random.integers(-999, 999, channels, np.int32), np.float32(scales * state.scale))
            options = ("Conv2DOptions", {"strideH": 1, "strideW": 1})
            branch = model.add("CONV_2D", options, [maps, weights, bias], output if block == "conv" else steps())
            maps = branch if block == "conv" else model.add("ADD", ("AddOptions", {}), [maps, branch], output)
        state = output
    if random.random() < 0.5:
        maps = model.add("SOFTMAX", ("SoftmaxOptions", {"beta": 1}), [maps], Quantized(np.int8(0), 1 / 256, -128))
    model.add("DEQUANTIZE", None, [maps], np.float32(0))
    return model


def require_right_verdicts(random, function, x, theirs, error):
    """The planted `error` is in one value, as a share of the largest."""
    function(x, check=theirs)
    wrong = theirs.copy()
    wrong.flat[random.integers(wrong.size)] += error * max(abs(theirs).max(), 0.5) * random.choice([-1, 1])
    with pytest.raises(Mismatch):
        function(x, check=wrong)


@pytest.mark.parametrize("seed", [*range(20), 579])
@pytest.mark.parametrize("dtype", ["float32", "QUInt8", "QInt8"])
def test_onnx_runtime(cli, seed, dtype):
    import onnxruntime

    random = np.random.default_rng(seed)
    model = random_onnx(random)
    if dtype == "float32":
        model.save("m.onnx")
    else:
        quantize(model, dtype)
    theirs = onnxruntime.InferenceSession("m.onnx").run(None, {"x": model.x})[0]
    require_right_verdicts(random, Model("m.onnx"), model.x, theirs, 0.002 if dtype == "float32" else 0.15)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("runtime", RESOLVERS)
def test_litert(cli, seed, runtime):
    random = np.random.default_rng(seed)
    model = random_tflite(random)
    model.save("m.tflite")
    (x,) = model.inputs.values()
    require_right_verdicts(random, Model("m.tflite", runtime=runtime), x, model.runner(runtime)(), 0.03)

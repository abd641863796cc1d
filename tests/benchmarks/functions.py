"""The Python API's cases."""

import time
from functools import partial
from itertools import product

import numpy as np

from convcli import Convolution, conv, conv2d, conv_transpose, max_pool2d
from convcli.engine.workers import available_threads
from convcli.layers.kernels import named
from tests.benchmarks.timing import Case, is_installed
from tests.runtimes import Quantized, litert

if is_installed("PyTorch"):
    import torch
if is_installed("OpenCV"):
    import cv2
if is_installed("SciPy"):
    from scipy import ndimage, signal

RANDOM = np.random.default_rng(0)

# (input, filters, kernel, stride, groups), padded to keep the size
LAYERS = [
    ((100, 1, 28, 28), 30, 5, 1, 1),
    ((8, 3, 224, 224), 64, 7, 2, 1),
    ((8, 64, 56, 56), 64, 3, 1, 1),
    ((8, 128, 28, 28), 128, 3, 1, 1),
    ((8, 256, 14, 14), 256, 3, 1, 1),
    ((8, 512, 7, 7), 512, 3, 1, 1),
    ((8, 256, 56, 56), 64, 1, 1, 1),
]
DEPTHWISE = [
    ((8, 128, 56, 56), 128, 3, 1, 128),
    ((8, 96, 56, 56), 96, 7, 1, 96),
    ((8, 96, 112, 112), 96, 3, 2, 96),
    ((8, 512, 14, 14), 512, 3, 1, 512),
]
# (function, input, weights, settings)
RANKS = [
    ("conv1d", (16, 64, 2000), (128, 64, 5), {"padding": 2}),
    ("conv1d", (8, 1, 64000), (64, 1, 10), {"stride": 5}),
    ("conv3d", (2, 32, 16, 32, 32), (32, 32, 3, 3, 3), {"padding": 1}),
    ("conv_transpose2d", (8, 128, 28, 28), (128, 64, 4, 4), {"stride": 2, "padding": 1}),
    ("conv_transpose2d", (4, 128, 64, 64), (128, 64, 2, 2), {"stride": 2}),
]
ONE_IMAGE = [
    ((1, 32, 28, 28), 32, 3, 1, 1),
    ((1, 3, 96, 96), 16, 3, 2, 1),
    ((1, 128, 14, 14), 256, 1, 1, 1),
    ((1, 384, 14, 14), 384, 3, 1, 384),
    ((1, 128, 14, 14), 128, 3, 1, 1),
]
OTHER_ONE_IMAGE = [
    ((1, 24, 40, 40), 48, 3, 1, 1),
    ((1, 1, 64, 64), 20, 5, 1, 1),
    ((1, 96, 20, 20), 40, 1, 1, 1),
    ((1, 144, 30, 30), 144, 3, 2, 144),
    ((1, 64, 19, 19), 96, 3, 2, 1),
    ((1, 192, 12, 12), 160, 3, 1, 1),
]
OTHER_LAYERS = [
    ((250, 1, 28, 28), 16, 3, 1, 1),
    ((3, 3, 299, 299), 48, 7, 2, 1),
    ((5, 80, 45, 45), 96, 3, 1, 1),
    ((1, 160, 60, 80), 160, 3, 1, 1),
    ((12, 320, 10, 10), 320, 3, 1, 1),
    ((2, 448, 17, 17), 384, 3, 1, 1),
    ((6, 96, 38, 38), 384, 1, 1, 1),
]
OTHER_DEPTHWISE = [
    ((4, 144, 75, 75), 144, 5, 1, 144),
    ((6, 192, 38, 38), 192, 3, 1, 192),
    ((3, 72, 150, 150), 72, 5, 2, 72),
    ((10, 384, 19, 19), 384, 7, 1, 384),
]
OTHER_RANKS = [
    ("conv1d", (10, 80, 3000), (192, 80, 3), {"padding": 1}),
    ("conv1d", (6, 96, 4000), (96, 96, 7), {"dilation": 3}),
    ("conv3d", (1, 48, 20, 40, 36), (48, 48, 3, 3, 3), {"padding": 1}),
    ("conv3d", (2, 3, 16, 90, 90), (64, 3, 3, 7, 7), {"stride": 2}),
    ("conv_transpose2d", (5, 160, 23, 31), (160, 96, 3, 3), {"stride": 2, "padding": 1}),
    ("conv_transpose1d", (4, 192, 900), (192, 96, 16), {"stride": 8, "padding": 4}),
]


def floats(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def agree(name, ours, theirs):
    for own, other in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
        assert own.shape == other.shape and np.abs(own - other).max() <= 2e-4 * np.abs(own).max(), name


def matrix_product_rate():
    matrix, times = floats(2500, 2500), []
    for _ in range(4):
        start = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(times)


def textbook(x, w, stride, pad, groups):
    """The whole `col`, filled one kernel cell at a time, and one matrix product."""
    padded, size = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]), w.shape[2]
    high, wide = ((side - size) // stride + 1 for side in padded.shape[2:])
    col = np.zeros((*x.shape[:2], size, size, high, wide), x.dtype)
    for i, j in np.ndindex(size, size):
        col[:, :, i, j] = padded[:, :, i::stride, j::stride][:, :, :high, :wide]
    rows = col.reshape(len(x), groups, -1, high * wide).transpose(1, 0, 3, 2).reshape(groups, -1, w[0].size)
    out = rows @ w.reshape(groups, -1, w[0].size).swapaxes(1, 2)
    return out.reshape(groups, len(x), high, wide, -1).transpose(1, 0, 4, 2, 3).reshape(len(x), -1, high, wide)


def torch_call(name, *arrays, layout="nchw", channels_last=False, relu=False, **settings):
    """A call on the same arrays, or on copies that were put in channels-last form beforehand."""
    if not is_installed("PyTorch"):
        return None
    tensors = [torch.from_numpy(array) for array in arrays]
    if layout == "nhwc":
        tensors[0] = tensors[0].permute(0, 3, 1, 2)
    if channels_last:
        tensors[:2] = (each.contiguous(memory_format=torch.channels_last) for each in tensors[:2])
    function = getattr(torch.nn.functional, name)

    def call():
        out = function(*tensors, **settings)
        values = (out.relu_() if relu else out).numpy()
        return values.transpose(0, 2, 3, 1) if layout == "nhwc" else values

    return call


def layer_arrays(shape, filters, size, stride, groups, dtype=np.float32):
    name = (
        f"{'x'.join(map(str, shape))}, {filters} of {size}x{size}"
        + f" /{stride}" * (stride > 1)
        + " depthwise" * (groups > 1)
    )
    x, w = floats(*shape, dtype=dtype), floats(filters, shape[1] // groups, size, size, dtype=dtype)
    return name, x, w, x[:, 0, ::stride, ::stride].size * w.size


def layers(table):
    for shape, filters, size, stride, groups in table:
        name, x, w, macs = layer_arrays(shape, filters, size, stride, groups)
        peer = partial(torch_call, "conv2d", x, w, stride=stride, padding=size // 2, groups=groups)
        peers = {
            "PyTorch": peer(),
            "textbook": partial(textbook, x, w, stride, size // 2, groups),
        }
        yield Case(name, partial(conv2d, x, w, stride=stride, pad=size // 2, groups=groups), peers, agree, macs)


def nhwc_layers(table):
    for shape, filters, size, stride, groups in table:
        name, x, w, macs = layer_arrays(shape, filters, size, stride, groups)
        x, hwio = x.transpose(0, 2, 3, 1).copy(), w.transpose(2, 3, 1, 0).copy()
        ours = partial(
            conv2d, x, hwio, stride=stride, pad=size // 2, groups=groups, layout="nhwc", kernel_layout="hwio"
        )
        peer = torch_call(
            "conv2d", x, w, layout="nhwc", channels_last=True, stride=stride, padding=size // 2, groups=groups
        )
        yield Case(name, ours, {"PyTorch": peer}, agree, macs)


def with_bias_and_relu(table):
    for (shape, filters, size, stride, groups), layout in product(table, ("nchw", "nhwc")):
        name, x, w, macs = layer_arrays(shape, filters, size, stride, groups)
        bias, own_w, is_last = floats(filters), w, layout == "nhwc"
        if is_last:
            x, own_w = x.transpose(0, 2, 3, 1).copy(), w.transpose(2, 3, 1, 0).copy()
        window = {"stride": stride, "groups": groups}
        ours = partial(conv2d, x, own_w, bias, pad=size // 2, activation="relu", layout=layout, **window)
        forms = {"layout": layout, "channels_last": is_last}
        peer = torch_call("conv2d", x, w, bias, relu=True, padding=size // 2, **forms, **window)
        yield Case(f"{name}, {layout}", ours, {"PyTorch": peer}, agree, macs)


def int8_layers(table):
    def agree(name, ours, theirs):
        assert name != "LiteRT" or np.array_equal(ours, theirs)

    for shape, filters, size, stride, groups in table:
        name, x, w, _ = layer_arrays(shape, filters, size, stride, groups)
        x, w = x.transpose(0, 2, 3, 1).copy(), w.transpose(*(1, 2, 3, 0) if groups > 1 else (0, 2, 3, 1)).copy()
        window = {"stride": stride, "pad": "same", "layout": "nhwc", "depthwise": groups > 1}
        window |= {} if groups > 1 else {"kernel_layout": "ohwi"}
        x8 = Quantized((x * 30).clip(-128, 127).astype(np.int8), 0.03, -3)
        w8 = Quantized(
            (w * 30).clip(-127, 127).astype(np.int8), RANDOM.uniform(1e-3, 2e-3, filters), 0, 3 * (groups > 1)
        )
        bias = Quantized(RANDOM.integers(-999, 999, filters, np.int32), np.float32(0.03) * np.float32(w8.scale))
        scales = {"input_scale": 0.03, "kernel_scale": w8.scale, "output_scale": 0.05, "input_zero": -3}
        ours = partial(conv2d, x8.values, w8.values, bias.values, rounding="float32", **window, **scales)
        peers = {"our float32 layer": partial(conv2d, x, w, floats(filters), **window)}
        if is_installed("LiteRT"):
            operator, options = (
                ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions") if groups > 1 else ("CONV_2D", "Conv2DOptions")
            )
            values = {"strideH": stride, "strideW": stride} | ({"depthMultiplier": 1} if groups > 1 else {})
            output = Quantized(ours(), 0.05)
            peers["LiteRT"] = litert(
                "xnnpack", operator, (options, values), [x8], [w8, bias], output, available_threads()
            )
        yield Case(name, ours, {"LiteRT": None} | peers, agree)


def variations(table):
    shape, filters, *_ = table[2]
    _, x, w, _ = layer_arrays(shape, filters, 3, 1, 1)
    whole = (x * 30).clip(-127, 127).astype(np.int8), (w * 3).astype(np.int8)
    cases = {
        "float64": ((x.astype(float), w.astype(float)), {}),
        "int8, exact (PyTorch in float32)": (whole, {}),
        "stride 2": ((x, w), {"stride": 2}),
        "dilation 4": ((x, w), {"dilation": 4}),
        "4 groups": ((x, w[:, : shape[1] // 4].copy()), {"groups": 4}),
        "1x1, stride 2": ((x, w[:, :, :1, :1].copy()), {"stride": 2}),
        "one image": ((x[:1], w), {}),
        "ten times the batch": ((x.repeat(10, axis=0), w), {}),
    }
    for name, (arrays, settings) in cases.items():
        theirs = [array.astype(np.float32) if array.dtype.kind == "i" else array for array in arrays]
        yield Case(
            name, partial(conv2d, *arrays, **settings), {"PyTorch": torch_call("conv2d", *theirs, **settings)}, agree
        )


def ranks(table):
    for function, shape, w_shape, settings in table:
        x, w = floats(*shape), floats(*w_shape)
        own = {"pad" if name == "padding" else name: value for name, value in settings.items()}
        ours = partial(conv_transpose if "transpose" in function else conv, x, w, **own)
        yield Case(f"{function} {shape}, {w_shape}", ours, {"PyTorch": torch_call(function, x, w, **settings)}, agree)


def tiny(shapes):
    for shape, w_shape in shapes:
        x, w = floats(*shape), floats(*w_shape)
        yield Case(f"{shape}, {w_shape}", partial(conv2d, x, w), {"PyTorch": torch_call("conv2d", x, w)}, agree)


def training(table):
    def ours(layer, x, dout):
        return layer.forward(x), layer.backward(dout), layer.dW, layer.db

    def theirs(arrays, dout, **settings):
        tensors = [torch.from_numpy(array).requires_grad_() for array in arrays]
        out = torch.nn.functional.conv2d(*tensors, **settings)
        out.backward(torch.from_numpy(dout))
        return out.detach().numpy(), *(tensor.grad.numpy() for tensor in tensors)

    for shape, filters, size, stride, groups in table:
        name, x, w, macs = layer_arrays(shape, filters, size, stride, groups)
        layer = Convolution(w, floats(filters), stride, size // 2)
        dout = floats(*layer.forward(x).shape)
        peer = partial(theirs, (x, w, layer.b), dout, stride=stride, padding=size // 2)
        yield Case(name, partial(ours, layer, x, dout), {"PyTorch": peer}, agree, 3 * macs)


def filter2d(x, kernel):
    return cv2.filter2D(x, -1, kernel, borderType=cv2.BORDER_CONSTANT)


def planes(shape, sizes):
    x = floats(*shape)
    for size in sizes:
        kernel = floats(size, size)
        peers = {"OpenCV": partial(filter2d, x, kernel)}
        if size == sizes[0]:
            peers["SciPy"] = lambda kernel=kernel: ndimage.correlate(x, kernel, mode="constant")
        if size == sizes[-1]:
            peers["SciPy"] = lambda kernel=kernel: signal.oaconvolve(x, kernel[::-1, ::-1], "same")
        yield Case(f"{shape[0]}x{shape[1]}, {size}x{size}", partial(conv2d, x, kernel, pad="same"), peers, agree)


def other_planes(shape):
    x, rgb, kernel = floats(*shape), floats(shape[0] // 2, shape[1] // 2, 3), floats(5, 5)
    spread, pixels = np.kron(kernel, [[1, 0], [0, 0]])[:-1, :-1].astype(np.float32), (x * 40).astype(np.uint8)
    same, holed, large = (
        partial(conv2d, pad="same", layout="nhwc"),
        np.where(x > 4, 0, x) * (x[:, :1] > 0),
        floats(31, 31),
    )
    cases = {
        "float64": (partial(same, x.astype(float), kernel), partial(filter2d, x.astype(float), kernel)),
        "interleaved RGB": (partial(same, rgb, kernel), partial(filter2d, rgb, kernel)),
        "uint8 to float32": (
            partial(same, pixels, kernel),
            lambda: cv2.filter2D(pixels, cv2.CV_32F, kernel, borderType=0),
        ),
        "stride 2": (partial(same, x, kernel, pad=2, stride=2), lambda: filter2d(x, kernel)[::2, ::2]),
        "dilation 2": (partial(same, x, kernel, dilation=2), partial(filter2d, x, spread)),
        "31x31, half of the rows zero": (partial(same, holed, large), partial(filter2d, holed, large)),
        "480x640": (partial(same, x[:480, :640].copy(), kernel), partial(filter2d, x[:480, :640].copy(), kernel)),
    }
    return (Case(name, ours, {"OpenCV": theirs}, agree) for name, (ours, theirs) in cases.items())


def blurs(shape):
    x = floats(*shape)
    for size in (5, 15, 61):
        sigma, box = 0.15 * size + 0.35 if size > 5 else 0, (size, size)
        ours = partial(conv2d, x, named(f"gaussian{size}"), pad="same")
        yield Case(
            f"gaussian{size}",
            ours,
            {"OpenCV": lambda box=box, sigma=sigma: cv2.GaussianBlur(x, box, sigma, borderType=0)},
            agree,
        )
        ours = partial(conv2d, x, named(f"box{size}"), pad="same")
        yield Case(f"box{size}", ours, {"OpenCV": lambda box=box: cv2.blur(x, box, borderType=0)}, agree)


def colour_blurs(shape):
    x = floats(*shape, 3)
    for size in (5, 15, 31, 61):
        sigma, ours = 0.15 * size + 0.35 if size > 5 else 0, partial(conv2d, x, named(f"gaussian{size}"), layout="hwc")
        peer = partial(lambda box, sigma: cv2.GaussianBlur(x, box, sigma, borderType=0), (size, size), sigma)
        yield Case(f"gaussian{size}", partial(ours, pad="same"), {"OpenCV": peer}, agree)


def edges(shapes):
    def in_opencv(x):
        return cv2.magnitude(*(cv2.Sobel(x, cv2.CV_32F, *order, borderType=0) for order in ((0, 1), (1, 0))))

    for shape in shapes:
        x, name = RANDOM.integers(0, 256, shape, np.uint8), "x".join(map(str, shape))
        yield Case(f"sobel, {name}", partial(conv2d, x, "sobel", pad="same"), {"OpenCV": partial(in_opencv, x)}, agree)
        peers = {"SciPy": partial(lambda x: ndimage.gaussian_laplace(x, 2, mode="constant"), plane := floats(*shape))}
        yield Case(f"log(2), {name}", partial(conv2d, plane, "log(2)", pad="same"), peers, agree)


def volumes(shape):
    x = floats(*shape)
    for sigma in (1, 3):
        ours = partial(conv, x, f"gaussian({sigma})", pad="same", layout="dhw")
        peers = {"SciPy": partial(ndimage.gaussian_filter, x, sigma, mode="constant")} if is_installed("SciPy") else {}
        yield Case(f"{'x'.join(map(str, shape))}, gaussian({sigma})", ours, peers, agree)


def medians(shape):
    for x, size in product((floats(*shape), RANDOM.integers(0, 256, shape, np.uint8)), (3, 5, 9)):
        ours = partial(conv2d, x, f"median({size})", pad="same", pad_mode="edge")
        peers = {"SciPy": lambda x=x, size=size: ndimage.median_filter(x, size, mode="nearest")}
        if size <= 5 or x.dtype == np.uint8:  # OpenCV has no larger median of floats.
            peers["OpenCV"] = lambda x=x, size=size: cv2.medianBlur(x, size)
        yield Case(f"{shape[0]}x{shape[1]} {x.dtype}, {size}x{size}", ours, peers, agree)


def pools(table, layout):
    for shape, size, stride, pad in table:
        x = floats(*(shape["nchw".index(axis)] for axis in layout))
        peers = {"PyTorch": torch_call("max_pool2d", x, layout=layout, kernel_size=size, stride=stride, padding=pad)}
        yield Case(
            f"{'x'.join(map(str, shape))}, {size}x{size} /{stride}",
            partial(max_pool2d, x, size, stride=stride, pad=pad, layout=layout),
            peers,
            agree,
        )


def groups(other):
    table, plane = (OTHER_LAYERS, (2731, 3907)) if other else (LAYERS, (3072, 4096))
    pool_table = [
        ((8, 64, 112, 112), 3, 2, 1),
        ((8, 64, 112, 112), 2, 2, 0),
        ((100, 30, 24, 24), 2, 2, 0),
        ((8, 256, 28, 28), 3, 1, 1),
    ]
    other_pools = [
        ((5, 96, 147, 147), 3, 2, 0),
        ((2, 48, 300, 200), 2, 2, 0),
        ((64, 32, 32, 32), 2, 2, 0),
        ((4, 512, 20, 20), 5, 1, 2),
    ]
    depthwise, pool_table = (OTHER_DEPTHWISE, other_pools) if other else (DEPTHWISE, pool_table)
    tiny_table = (
        [((2, 3, 10, 12), (5, 3, 3, 3)), ((1, 1, 28, 28), (6, 1, 5, 5))] if other else [((1, 4, 8, 8), (4, 4, 3, 3))]
    )
    return {
        "one image, with bias and relu": with_bias_and_relu(OTHER_ONE_IMAGE if other else ONE_IMAGE),
        "layers, nchw": layers(table),
        "layers, nhwc": nhwc_layers(table),
        "depthwise, nchw": layers(depthwise),
        "depthwise, nhwc": nhwc_layers(depthwise),
        "int8 layers, nhwc": int8_layers(table),
        "int8 depthwise, nhwc": int8_layers(depthwise),
        "variations of a 3x3 layer": variations(table),
        "forward and backward": training(table),
        "1-D, 3-D and transposed": ranks(OTHER_RANKS if other else RANKS),
        "max pooling, nchw": pools(pool_table, "nchw"),
        "max pooling, nhwc": pools(pool_table, "nhwc"),
        "a tiny call, repeated": tiny(tiny_table),
        "one plane": planes(plane, [3, 5, 9, 13, 21, 45] if other else [3, 5, 7, 11, 15, 31, 41]),
        "a small plane": planes((500, 700) if other else (480, 640), [3, 5, 7]),
        "variations of a 5x5 filter": other_planes(plane),
        "edge kernels": edges([plane, (300, 400)]),
        "blurs of a plane": blurs(plane),
        "blurs of interleaved RGB": colour_blurs((1733, 2311) if other else (1536, 2048)),
        "blurs of a volume": volumes((200, 512, 512) if other else (100, 300, 400)),
        "medians": medians((1100, 1300) if other else (1024, 1024)),
    }

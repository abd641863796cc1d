"""A small ONNX model for each operator on floats. Each reads an x of shape (2, 4, 9, 8)."""

import numpy as np


def floats(random, *shape):
    return random.standard_normal(shape, np.float32)


def one(operator, *shapes, **attributes):
    """A shape stands for a random constant, and anything else for itself."""

    def add(model, random):
        constants = [floats(random, *each) if isinstance(each, tuple) else each for each in shapes]
        return model.add(operator, "x", *constants, **attributes)

    return add


def squeeze_and_excite(model, random):
    gate = model.add("Conv", model.add("ReduceMean", "x", np.int64([2, 3])), floats(random, 4, 4, 1, 1))
    return model.add("Mul", model.add("HardSigmoid", gate, alpha=1 / 6), "x")


def view_by_its_own_shape(model, random):
    """As PyTorch exports x.view(x.size(0), -1)."""
    images = model.add("Unsqueeze", model.add("Gather", model.add("Shape", "x"), np.int64(0)), np.int64([0]))
    rows = model.add("Reshape", "x", model.add("Concat", images, model.add("Constant", value_ints=[-1]), axis=0))
    weights = model.add("Transpose", model.add("Identity", floats(random, 5, 288)))
    return model.add(
        "Softmax", model.add("Add", model.add("MatMul", model.add("Dropout", rows), weights), floats(random, 5))
    )


def channel_shuffle(model, random):
    groups = model.add("Transpose", model.add("Reshape", "x", np.int64([0, 2, 2, 9, 8])), perm=[0, 2, 1, 3, 4])
    return model.add("Conv", model.add("Reshape", groups, np.int64([2, -1, 9, 8])), floats(random, 3, 4, 2, 2))


def signal(model, random):
    line = model.add("Conv", model.add("Reshape", "x", np.int64([2, 4, 72])), floats(random, 3, 4, 5), pads=[4, 0])
    return model.add(
        "Squeeze", model.add("Unsqueeze", model.add("MaxPool", line, kernel_shape=[3]), np.int64([2])), np.int64([2])
    )


FLOAT_CASES = {
    "conv": one("Conv", (6, 2, 3, 2), (6,), group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]),
    "conv, same": one("Conv", (4, 1, 2, 2), group=4, auto_pad="SAME_LOWER"),
    "transposed": one(
        "ConvTranspose", (4, 3, 3, 2), (6,), group=2, strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 2]
    ),
    "max": one("MaxPool", kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 0], ceil_mode=1),
    "average": one("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    "average with its padding": one("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "global": one("GlobalAveragePool"),
    "global max": one("GlobalMaxPool"),
    "mean": one("ReduceMean", np.int64([-1, -2]), keepdims=0),
    "batch norm": one("BatchNormalization", (4,), (4,), (4,), np.float32([1, 2, 3, 0.1]), epsilon=0.01),
    "subtract": one("Sub", (4, 1, 1)),
    "divide": one("Div", np.float32(3)),
    "clip": one("Clip", np.float32(-0.25), np.float32(1e-5)),
    "clip above": one("Clip", "", np.float32(0.5)),
    **{
        name: one(name)
        for name in ("Relu", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Elu", "Gelu", "Softplus", "Mish")
    },
    "softmax": one("LogSoftmax", axis=1),
    "flatten": one("Flatten", axis=2),
    "concat": one("Concat", "x", axis=1),
    "pad": one("Pad", np.int64([0, 1, 2, 0, 0, 0, 1, 3]), np.float32(1.5)),
    "upsample": one(
        "Resize", "", np.float32([1, 1, 2, 3]), coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    ),
    "upsample to a size": one("Resize", "", "", np.int64([2, 4, 27, 16])),
    "squeeze and excite": squeeze_and_excite,
    "a view by its own shape": view_by_its_own_shape,
    "channel shuffle": channel_shuffle,
    "1-D": signal,
}

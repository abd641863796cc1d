"""Differential tests: pytest -m peers"""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from convcli import Conv2D, conv, conv_transpose
from convcli.layers.activations import ACTIVATIONS
from convcli.layers.initializers import INITIALIZERS, initializer
from convcli.layers.training import constraint
from tests.cases import backward, each, forward, network_of, our_settings, randoms, windows

pytestmark = pytest.mark.peers
TORCH_MODES = {"zeros": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}


def assert_same(network, out, tensors, random):
    assert_allclose(forward(network), out.detach().numpy(), atol=1e-10)
    dout = random.normal(size=out.shape)
    out.backward(out.new_tensor(dout))
    for ours, tensor in zip(backward(network, dout), tensors, strict=False):
        assert_allclose(ours, tensor.grad.numpy(), atol=1e-10)


@given(case=windows(most_pad=2), random=randoms, groups=st.integers(1, 3))
def test_convolution_against_pytorch(torch, case, random, groups):
    (lengths, size, window), functional = case, torch.nn.functional
    assume(window["mode"] in TORCH_MODES and min(lengths) > 2)
    arrays = [random.normal(size=shape) for shape in ((2, 2 * groups, *lengths), (3 * groups, 2, *size), 3 * groups)]
    x, w, b = tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    padded = functional.pad(x, sum(window["pad"][::-1], ()), TORCH_MODES[window["mode"]])
    out = getattr(functional, f"conv{len(size)}d")(padded, w, b, window["stride"], 0, window["dilation"], groups)
    network = network_of("conv", arrays[0], kernel=arrays[1], bias=arrays[2], groups=groups, **our_settings(window))
    assert_same(network, out, tensors, random)


@given(data=st.data(), rank=st.integers(1, 3), random=randoms, groups=st.integers(1, 3))
def test_transposed_convolution_against_pytorch(torch, data, rank, random, groups):
    lengths, size, stride, dilation = (data.draw(each(rank, *ends)) for ends in ((3, 5), (1, 3), (1, 3), (1, 3)))
    pad, extra = (
        data.draw(each(rank, 0, 1)),
        [int(random.integers(max(pair))) for pair in zip(stride, dilation, strict=True)],
    )
    arrays = [random.normal(size=shape) for shape in ((2, 2 * groups, *lengths), (2 * groups, 3, *size), 3 * groups)]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    # PyTorch has no gradient for an output padding that only the dilation allows.
    assume(all(own < step for own, step in zip(extra, stride, strict=True)))
    out = getattr(torch.nn.functional, f"conv_transpose{rank}d")(*tensors, stride, pad, extra, groups, dilation)
    ours = {"stride": stride, "pad": pad, "output_padding": extra, "groups": groups, "dilation": dilation}
    network = network_of("conv", arrays[0], kernel=arrays[1], bias=arrays[2], transposed=True, **ours)
    assert_same(network, out, tensors, random)


@given(data=st.data(), rank=st.integers(1, 3), switches=st.tuples(*[st.booleans()] * 3), random=randoms)
def test_pooling_against_pytorch(torch, data, rank, switches, random):
    lengths, size, stride, pad = (data.draw(each(rank, *ends)) for ends in ((4, 9), (2, 4), (1, 4), (0, 1)))
    (average, ceil, count_pad), array = switches, random.integers(-3, 3, (2, 2, *lengths)).astype(float)
    if not average:
        array[random.random(array.shape) < 0.1] = np.nan
    x, mode = torch.tensor(array, requires_grad=True), "avg" if average else "max"
    rest = (ceil, count_pad) if average else (1, ceil)
    out = getattr(torch.nn.functional, f"{mode}_pool{rank}d")(x, size, stride, pad, *rest)
    network = network_of("pool", array, size=size, stride=stride, pad=pad, ceil=ceil, mode=mode, count_pad=count_pad)
    assert_same(network, out, [x], random)


@pytest.mark.parametrize(
    ("name", "arguments", "ours"),
    [
        ("Conv1D", (5, 3, 1, "causal", None, 2), {"pad": "causal", "dilation": 2}),
        ("Conv1D", (5, 4, 2, "same"), {"stride": 2, "pad": "same"}),
        ("Conv3D", (5, (2, 3, 2), (1, 2, 1), "same"), {"stride": (1, 2, 1), "pad": "same"}),
        ("DepthwiseConv1D", (3, 1, "valid", 2), {"depthwise": True}),
        ("DepthwiseConv2D", (3, 2, "same", 2), {"depthwise": True, "stride": 2, "pad": "same"}),
        *((f"Conv{rank}DTranspose", (5, 3, 2), {"stride": 2}) for rank in (1, 2, 3)),
        *(
            (f"Conv{rank}DTranspose", (4, size, 2, "same"), {"stride": 2, "pad": "same"})
            for rank in (1, 2)
            for size in (1, 3, 4)
        ),
    ],
)
def test_other_windows_against_keras(keras, random, name, arguments, ours):
    rank = int(next(letter for letter in name if letter.isdigit()))
    x = random.normal(size=(2, *(7, 6, 5)[:rank], 4)).astype("f4")
    theirs = getattr(keras.layers, name)(*arguments, bias_initializer="random_normal")
    expected = keras.ops.convert_to_numpy(theirs(x))
    function = conv_transpose if "Transpose" in name else conv
    assert_allclose(function(x, *theirs.get_weights(), layout="channels_last", **ours), expected, atol=1e-5)


def test_a_residual_network_against_pytorch(cli, torch, random):
    nn = torch.nn
    torch.manual_seed(0)
    parts = {
        "a": nn.Conv2d(3, 4, 3, padding=1),
        "bn": nn.BatchNorm2d(4),
        "b": nn.Conv2d(4, 4, 1),
        "fc": nn.Linear(112, 5),
    }
    net = nn.ModuleDict(parts).double().eval()
    for vector in (net.bn.weight, net.bn.bias, net.bn.running_mean, net.bn.running_var):
        vector.data.uniform_(0.5, 2)
    np.savez("net.npz", **{name: value.numpy() for name, value in net.state_dict().items()})
    np.save("x.npy", array := random.normal(size=(2, 3, 8, 8)))
    np.save("dout.npy", dout := random.normal(size=(2, 5)))
    x = torch.tensor(array, requires_grad=True)
    first = net.bn(net.a(x)).relu()
    joined = torch.cat([(net.b(first) + first).tanh(), x], 1)
    out = net.fc(nn.functional.max_pool2d(joined, 2).flatten(1)).softmax(1)
    out.backward(torch.tensor(dout))
    layers = [
        "conv -k net.npz:a.weight --pad 1",
        "batchnorm --weights net.npz:bn",
        "activation relu",
        "conv -k net.npz:b.weight",
    ]
    layers += ["add --with 3 --activation tanh", "concat --with 0", "pool", "flatten"]
    layers += ["dense -k net.npz:fc.weight --activation softmax"]
    line = "run x.npy --layout nchw" + "".join(f" --layer '{layer}'" for layer in layers)
    assert_allclose(cli.array(f"{line} --dout dout.npy --grads g.npz"), out.detach().numpy(), atol=1e-12)
    expected = {"dx": x}
    for number, name in ((1, "a"), (2, "bn"), (4, "b"), (9, "fc")):
        expected |= {f"{number}.dW": net[name].weight, f"{number}.db": net[name].bias}
    assert sorted(np.load("g.npz")) == sorted(expected)
    for name, tensor in expected.items():
        assert_allclose(np.load("g.npz")[name], tensor.grad.numpy(), atol=1e-12, err_msg=name)
    assert cli.json(f"{line} -o y.npy")["layers"][1]["parameters"] == 8


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "threshold"])
@pytest.mark.parametrize("window", [{"strides": (2, 1), "padding": "same"}, {"dilation_rate": 2, "groups": 2}])
def test_conv2d_against_keras(keras, torch, random, activation, window):
    # Whole numbers put many sums exactly on the activations' corners.
    x, weights = (
        random.integers(-1, 2, (2, 6, 7, 2)).astype("f4"),
        [random.integers(-1, 2, shape).astype("f4") for shape in ((2, 3, 2 // window.get("groups", 1), 4), 4)],
    )
    if activation == "sparsemax":  # At its corners, Keras's gradient belongs to neither side.
        x += random.random(x.shape, "f4")
    settings = {"activation": activation, "bias_regularizer": "l1", "activity_regularizer": "l2", **window}
    ours = Conv2D(4, (2, 3), kernel_regularizer="l1_l2(0.1, 0.2)", **settings)
    theirs = keras.layers.Conv2D(4, (2, 3), kernel_regularizer=keras.regularizers.L1L2(0.1, 0.2), **settings)
    theirs.build(x.shape)
    for layer in (ours, theirs):
        layer.set_weights(weights)
    out = theirs(tensor := torch.tensor(x, requires_grad=True))
    dout, penalty = random.normal(size=out.shape).astype("f4"), sum(theirs.losses)
    ((out * torch.tensor(dout)).sum() + penalty).backward()
    found = [ours(x), ours.penalty, ours.backward(dout), ours.dW, ours.db]
    for own, other in zip(
        found, [out, penalty, tensor.grad, theirs.kernel.value.grad, theirs.bias.value.grad], strict=True
    ):
        assert_allclose(own, other.detach().numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", INITIALIZERS)
def test_initializers_against_keras(keras, random, name):
    keras.utils.set_random_seed(0)
    shape, levels = (3, 3, 60, 100), [0.01, 0.1, 0.5, 0.9, 0.99]
    theirs = keras.ops.convert_to_numpy(keras.initializers.get(name)(shape))
    assert_allclose(
        np.quantile(initializer(name)(random, shape), levels), np.quantile(theirs, levels), atol=0.08 * theirs.std()
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("MaxNorm", (1, [0, 1, 2])), ("MinMaxNorm", (1.5, 2, 0.7)), ("UnitNorm", ()), ("NonNeg", ())],
)
def test_constraints_against_keras(keras, random, name, arguments):
    w = random.normal(size=(3, 2, 4, 5)).astype("f4")
    assert_allclose(
        constraint(f"{name}{arguments}")(w),
        keras.ops.convert_to_numpy(getattr(keras.constraints, name)(*arguments)(w)),
        rtol=1e-5,
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", ["relu", "softplus", "tanh", "gelu"])
def test_pytorch_s_chains_and_their_gradients_pass_the_check(cli, torch, random, dtype, name):
    functional, gain = torch.nn.functional, 3 if name == "softplus" else 0.15
    arrays = {"x": random.normal(size=(2, 8, 24, 24)), "dout": random.normal(size=(2, 8, 12, 12))}
    arrays |= {f"w{index}": random.normal(size=(8, 8, 3, 3)) * (gain if index == 1 else 0.1) for index in (1, 2, 4)}
    tensors = {key: torch.from_numpy(array.astype(dtype)).requires_grad_() for key, array in arrays.items()}
    out = tensors["x"]
    for index in (1, 2, 3, 4):
        out = (
            functional.max_pool2d(out, 2)
            if index == 3
            else getattr(functional, name)(functional.conv2d(out, tensors[f"w{index}"], padding=1))
        )
    out.backward(tensors["dout"])
    theirs = {"out": out, "dx": tensors["x"].grad, "1.dW": tensors["w1"].grad, "4.dW": tensors["w4"].grad}
    for key, tensor in (tensors | theirs).items():
        np.save(f"{key}.npy", tensor.detach().numpy())
    layers = ["pool" if index == 3 else f"conv -k w{index}.npy --pad 1 --activation {name}" for index in (1, 2, 3, 4)]
    command = "run x.npy --layout nchw --dout dout.npy " + " ".join(f"--layer '{layer}'" for layer in layers)
    for key, tensor in theirs.items():
        assert cli.run(f"{command} --check {key}={key}.npy")[0] == 0, key
        np.save("wrong.npy", tensor.detach().numpy() * 1.1)
        assert cli.run(f"{command} --check {key}=wrong.npy")[0] == 1, key


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_that_require_a_gradient_are_taken_everywhere(torch, dtype):
    from convcli import Conv2D, Convolution, conv, conv_steps, im2col, max_pool

    torch.manual_seed(0)
    module = torch.nn.Conv2d(3, 4, 3).to(getattr(torch, dtype))
    x = torch.randn(2, 3, 8, 8).to(module.weight.dtype).requires_grad_()
    w, b, functional = module.weight, module.bias, torch.nn.functional
    expected = functional.conv2d(x.float(), w.float(), b.float()).detach()
    layer, keras_layer = Convolution(w, b), Conv2D(4, 3, data_format="channels_first")
    keras_layer.set_weights([w.permute(2, 3, 1, 0), b])
    for out in (conv(x, w, b), layer.forward(x), keras_layer(x), conv_steps(x, w, b).output):
        np.testing.assert_allclose(out, expected, atol=1e-5)
    assert layer.backward(module(x)).shape == x.shape and layer.col_W.shape == (27, 4)
    np.testing.assert_array_equal(max_pool(x), functional.max_pool2d(x, 2).float().detach())
    np.testing.assert_array_equal(im2col(x, 3, 3)[:36].T, functional.unfold(x, 3)[0].float().detach())

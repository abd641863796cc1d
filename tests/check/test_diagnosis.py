"""Faults planted in random layers, and what is said of the differences. The benchmark runs many more."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from convcli import Conv2D, ConvError, Convolution, Mismatch, Pooling, conv2d, max_pool
from tests import faults, reference
from tests.diagnosis import verdict_on

MAKERS = list(dict.fromkeys(faults.LAYERS))
EVERY_FAULT = [(make, name) for make in MAKERS for name in make(np.random.default_rng(0)).faults]
SHARED = faults.WINDOW | faults.PLACES


@pytest.mark.parametrize(
    ("make", "name"), [(make, name) for make, name in EVERY_FAULT if make is faults.float_layer or name not in SHARED]
)
def test_each_fault_is_named(make, name, random):
    layer = make(random)
    while not faults.differ(layer.compute({name}), layer.compute(set())):
        layer = make(random)
    assert any(layer.is_named({name}, cause) for cause in verdict_on(layer, layer.compute({name})).causes)


@pytest.mark.parametrize("make", MAKERS)
def test_pairs_are_named_noise_is_not_and_a_right_result_passes(make, random):
    layer, chosen, actual = faults.with_faults(random, 2, make)
    assert layer.is_named(chosen, verdict_on(layer, actual).causes[0])
    right = layer.compute(set())
    assert verdict_on(layer, right).match
    verdict = verdict_on(layer, right + random.integers(0, 2, right.shape))
    assert not verdict.match and not verdict.causes and "all too high" in verdict.pattern


X = np.random.default_rng(5).integers(-999, 999, (1, 6, 20, 24))


def changed(where, by):
    actual = X.copy()
    actual[where] += np.resize(by, actual[where].shape)
    return actual


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (
            changed(np.s_[..., ::5], [1, -1, 1]),
            "at most 1, as small as rounding error; yours minus expected is -1 in 200 values, +1 in 400 values; "
            "wrong values are found only in columns 0 to 20, in steps of 5",
        ),
        (
            changed(np.s_[:, 2], [700, 900]),
            "too large to be rounding error; yours minus expected is +700 in 240 values, +900 in 240 values; "
            "your wrong values are all too high; wrong values are found only in channel 2",
        ),
        (changed(np.s_[:, :, 19], [5, 3]), "only in row 19"),
        (changed(X < 0, [5, 3, 1]), "only values that should be negative are wrong"),
        (changed(X % 7 == 0, [4096, -4096]), "every difference is 2^12"),
        (np.where(X % 5 == 0, X * 8, X), "the expected value times 2^3"),
        (np.random.default_rng(1).permutation(X.ravel()), "the right values are there, but in another order"),
        (X.ravel()[:1000], "1,880 values too few"),
        (np.where(X.max() == X, np.nan, X), "NaN or infinity in"),
    ],
)
def test_patterns(actual, words):
    assert words in verdict_on(faults.Planted("conv", X, {"kernel": [[1]]}, {}, None), actual).pattern


def test_rivals_are_all_named(cli):
    status, out, _ = cli.run(f"conv 11,-12,-10,20,36 -k 1 --multiplier {2**30} --shift -2 --check 1,-1,-1,3,5")
    assert status == 1 and "--rounding half-up" in out
    np.save("x.npy", np.arange(11, 300, 8))
    np.save("y.npy", np.arange(11, 300, 8) // 8)
    out = " ".join(cli.run(f"conv x.npy -k 1 --multiplier {2**30} --shift -2 --check y.npy")[1].split())
    assert all(words in out for words in ("xnnpack, onnxruntime", "SINGLE_ROUNDING", "Each of these 6 causes"))


def test_ties_are_no_activation(cli):
    line = "conv 128,64,192,320,200,100,33 -k 1 --scale 1/128 --dtype int16 --check 1,1,2,3,2,1,0"
    out = cli.run(line)[1]
    assert re.findall("--rounding (.*)", out) == ["half-up", "half-away"] and "selu" not in out


@pytest.mark.parametrize(("name", "unknown", "form"), [("d.hex:int16", "xXzx", "{:04x}"), ("d.txt", "    x", "{:5}")])
def test_a_simulator_s_unknown_words(cli, name, unknown, form):
    x = np.arange(40) ** 2
    np.save("x.npy", x)
    words = [form.format(value) for value in x[1:] + x[:-1]]
    for lines, differing, cause in [
        ([*words[:3], unknown, *words[4:]], 1, None),
        ([unknown] * 2 + words[:-2], 39, "late by 2"),
    ]:
        Path(name.partition(":")[0]).write_text("\n".join(lines) + "\n")
        status, out, _ = cli.run(f"conv x.npy -k 1,1 --check {name}")
        assert status == 1 and f"mismatch  {differing} of" in out and "with unknown digits" in out
        assert (cause or "no cause") in out


def test_python_raises_the_verdict_in_its_own_words(random):
    x, w = random.normal(size=(1, 2, 6, 6)), random.normal(size=(3, 2, 3, 3))
    assert conv2d(x, w, check=reference.conv(x, w)).shape == (1, 3, 4, 4)
    with pytest.raises(Mismatch, match="add: flip=True") as raised:
        conv2d(x, w, check=reference.conv(x, w[..., ::-1, ::-1]))
    error = raised.value
    assert isinstance(error, AssertionError) and "180 degrees" in error.causes[0].explanation and "--" not in str(error)
    assert not error.verdict.match and str(pickle.loads(pickle.dumps(error))) == str(error)
    conv2d(x, w, check=reference.conv(x, w) + 0.01, atol=0.02)
    with pytest.raises(Mismatch, match="starts at 0"):
        max_pool(x - 1, check=reference.pool(x - 1, (2, 2), stride=(2, 2))[0].clip(0))
    with pytest.raises(ConvError, match="only work with check"):
        conv2d(x, w, atol=1)


def test_python_s_layers_check_both_ways(random):
    x, w, dout = random.normal(size=(2, 2, 6, 6)), random.normal(size=(3, 2, 3, 3)), random.normal(size=(2, 3, 4, 4))
    dx, dW, db = reference.conv_gradients(x, w, dout)
    layer = Convolution(w, np.zeros(3))
    layer.forward(x, check={"out": reference.conv(x, w), "col": reference.im2col(x, (3, 3))})
    layer.backward(dout, check={"dx": dx, "dW": dW, "db": db})
    with pytest.raises(Mismatch, match="mean over the batch"):
        layer.backward(dout, check={"dx": dx, "dW": dW / 2})
    pooling, keras = Pooling(3, 3), Conv2D(3, 3, data_format="channels_first", use_bias=False)
    pooling.forward(x)
    pooling.backward(dout[:, :2], check=reference.pool(x, (3, 3), dout=dout[:, :2])[1])
    keras.set_weights([w.transpose(2, 3, 1, 0)])
    keras(x, check=reference.conv(x, w))
    with pytest.raises(Mismatch, match=r"another order: \(FN, C, FH, FW\)"):
        keras.backward(dout, check={"dW": dW})

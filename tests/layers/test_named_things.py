import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from convcli import Conv2D, ConvError, conv2d
from convcli.layers.activations import activation
from convcli.layers.initializers import INITIALIZERS, initializer
from convcli.layers.training import constraint
from tests import reference
from tests.cases import ACTIVATION_NAMES


def logistic(z):
    return 1 / (1 + math.exp(-z))


FORMULAS = {
    "relu": lambda z: max(z, 0),
    "relu6": lambda z: min(max(z, 0), 6),
    "relu(0.5, 3, 1)": lambda z: min(z, 3) if z > 1 else 0.5 * (z - 1),
    "leaky_relu": lambda z: max(z, 0.2 * z),
    "elu(alpha=2)": lambda z: z if z > 0 else 2 * math.expm1(z),
    "selu": lambda z: 1.0507009873554805 * (z if z > 0 else 1.6732632423543772 * math.expm1(z)),
    "gelu": lambda z: z * math.erfc(-z / math.sqrt(2)) / 2,
    "swish": lambda z: z * logistic(z),
    "mish": lambda z: z * math.tanh(math.log1p(math.exp(z))),
    "sigmoid": logistic,
    "hard_sigmoid": lambda z: min(max(z / 6 + 0.5, 0), 1),
    "hard_silu": lambda z: z * min(max(z / 6 + 0.5, 0), 1),
    "tanh": math.tanh,
    "softplus": lambda z: math.log1p(math.exp(z)),
    "softsign": lambda z: z / (1 + abs(z)),
    "exponential": math.exp,
    "celu(2)": lambda z: z if z > 0 else 2 * math.expm1(z / 2),
    "tanh_shrink": lambda z: z - math.tanh(z),
    "soft_shrink": lambda z: math.copysign(max(abs(z) - 0.5, 0), z),
    "hard_shrink(1)": lambda z: z if abs(z) > 1 else 0,
    "threshold(1, 7)": lambda z: z if z > 1 else 7,
    "squareplus": lambda z: (z + math.sqrt(z * z + 4)) / 2,
    "sparse_plus": lambda z: 0 if z <= -1 else z if z >= 1 else (z + 1) ** 2 / 4,
    "sparse_sigmoid": lambda z: min(max((z + 1) / 2, 0), 1),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-12), ("float32", 1e-5)])
def test_activation_values(name, dtype, rtol):
    z = np.linspace(-9, 9, 73, dtype=dtype)[None]
    assert_allclose(conv2d(z, [[1]], activation=name)[0], [FORMULAS[name](value) for value in z[0].tolist()], rtol)


@pytest.mark.parametrize("name", [name for name in ACTIVATION_NAMES if name != "exponential"])
def test_no_activation_overflows(name):
    x = np.array([-1e30, -200, 0, 200, 1e30], np.float32).reshape(1, 1, 5, 1)
    layer = Conv2D(2, 1, activation=name, kernel_initializer="ones")
    assert np.isfinite(out := layer(x)).all() and np.isfinite(layer.backward(np.ones_like(out))).all()


@pytest.mark.parametrize("name", [*ACTIVATION_NAMES, "gelu(True)", "relu(0.5, 1.5, 0.25)"])
def test_gradients_match_finite_differences(name, random):
    regularizers = {
        "kernel_regularizer": "l1_l2(0.1, 0.2)",
        "bias_regularizer": "l1(0.3)",
        "activity_regularizer": "l2(0.05)",
    }
    layer = Conv2D(4, (2, 3), (2, 1), "same", groups=2, activation=name, **regularizers)
    layer.set_weights([random.normal(size=(2, 3, 1, 4)), random.normal(size=4)])
    x, dout = random.normal(size=(2, 3, 3, 2)), random.normal(size=(2, 2, 3, 4))

    def loss():
        return (layer(x) * dout).sum() + layer.penalty

    loss()
    for found, array in ((layer.backward(dout), x), (layer.dW, layer.kernel), (layer.db, layer.bias)):
        assert_allclose(found, reference.numerical_gradient(loss, array), rtol=1e-5, atol=1e-5)


def test_softmax_is_over_all_channels_even_for_a_filter_on_each(random):
    x = random.normal(size=(1, 70, 40, 130))
    powers = np.exp(reference.conv_by_taps(x, np.ones((1, 1, 2, 2))))
    assert_allclose(conv2d(x, np.ones((2, 2)), activation="softmax"), powers / powers.sum(1, keepdims=True))


FAN_IN, FAN_OUT = 9 * 40, 9 * 80


@pytest.mark.parametrize(
    ("name", "mean", "deviation", "limit"),
    [
        ("constant(0.5)", 0.5, 0, 0.5),
        ("random_uniform", 0, 0.05 / 3**0.5, 0.05),
        ("RandomNormal(mean=1, stddev=2)", 1, 2, 12),
        ("truncated_normal", 0, 0.05 * 0.8796, 0.1),
        ("glorot_uniform", 0, (2 / (FAN_IN + FAN_OUT)) ** 0.5, (6 / (FAN_IN + FAN_OUT)) ** 0.5),
        ("glorot_normal", 0, (2 / (FAN_IN + FAN_OUT)) ** 0.5, 2.28 * (2 / (FAN_IN + FAN_OUT)) ** 0.5),
        ("he_uniform", 0, (2 / FAN_IN) ** 0.5, (6 / FAN_IN) ** 0.5),
        ("he_normal", 0, (2 / FAN_IN) ** 0.5, 2.28 * (2 / FAN_IN) ** 0.5),
        ("lecun_uniform", 0, FAN_IN**-0.5, (3 / FAN_IN) ** 0.5),
        ("lecun_normal", 0, FAN_IN**-0.5, 2.28 * FAN_IN**-0.5),
        ("variance_scaling(4, 'fan_out', 'untruncated_normal')", 0, 2 * FAN_OUT**-0.5, 1),
    ],
)
def test_initializer_statistics(name, mean, deviation, limit, random):
    weights = initializer(name)(random, (3, 3, 40, 80))
    assert weights.std() == pytest.approx(deviation, rel=0.02) and abs(weights.mean() - mean) <= 0.03 * deviation
    assert abs(weights).max() <= limit


@pytest.mark.parametrize("filters", [5, 30])
def test_orthogonal(filters, random):
    matrix = initializer("orthogonal(2)")(random, (2, 2, 3, filters)).reshape(12, filters)
    assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2)


@pytest.mark.parametrize("name", [name for name in INITIALIZERS if name not in ("zeros", "ones", "constant")])
def test_a_seed_repeats_its_weights(name):
    first, again, other = (
        Conv2D(2, 2, kernel_initializer=name, seed=seed, input_shape=(4, 4, 3)).kernel for seed in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).all()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("max_norm(2.5)", [[1.5, 0], [-2, 0.5]]),
        ("unit_norm(axis=0)", [[0.6, 0], [-0.8, 1]]),
        ("min_max_norm(1, 3, rate=0.5)", [[2.4, 0], [-3.2, 0.75]]),
        ("MaxNorm(1, axis=[0, 1])", np.array([[3, 0], [-4, 0.5]]) / 25.25**0.5),
        ("non_neg", [[3, 0], [0, 0.5]]),
    ],
)
def test_constraints(name, expected):
    assert_allclose(constraint(name)(np.array([[3, 0], [-4, 0.5]])), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "elu(1, 2)",
        "elu(beta=1)",
        "elu('a')",
        "elu(1+1)",
        "elu(1)(2)",
        "elu(",
        "elu(__import__('os'))",
        "relu([1])",
        "threshold",
    ],
)
def test_only_fitting_literals_are_read(text):
    with pytest.raises(ConvError, match="cannot read the arguments"):
        activation(text)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ConvError, match=r"(?s)did you mean sigmoid.*linear, relu, relu6"):
        activation("sigmod")

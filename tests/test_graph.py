"""A network is a graph of named tensors, with any number of inputs and outputs, and tensors of any rank."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from convcli import ConvError
from convcli.engine.backend import Backend
from convcli.engine.tiles import Tile
from convcli.layers.dtypes import Types
from convcli.layers.kinds import KINDS
from convcli.layers.layer import Layer
from convcli.layers.settings import Description
from convcli.layout import Layout
from convcli.network.inputs import Input
from convcli.network.network import Network
from convcli.network.run import Run
from tests import reference


class AnyFunction(Layer):
    """It applies its `operator`, a NumPy expression, to whole tensors."""

    settings = frozenset({"from_", "with_", "name", "operator"})

    def __init__(self, description, inputs):
        super().__init__(description, inputs)
        self.function = eval(description.operator)
        sample = self.function(*(np.zeros(info.shape, info.dtype) for info in inputs))
        self._set_output(sample.shape, Types(sample.dtype, sample.dtype))

    def describe(self):
        return self.description.operator

    def _needs(self, region):
        return [Tile.whole(info.shape) for info in self.inputs]

    def _backend(self, xs, region):
        def compute(tile, scratch, target):
            return np.array(self.function(*(x[Tile.whole(x.shape).slices] for x in xs))[tile.slices])

        return Backend("numpy", self.types.work, compute, region.shape, 1)

    _terms = _gradients = None


def network_of(x, descriptions, layout="nchw", **graph):
    return Network(Input(x, layout), Layout.named(layout, x.shape), descriptions, numbered=True, **graph)


@pytest.mark.parametrize(("layout", "axes"), [("nchw", (0, 1, 2, 3)), ("nhwc", (0, 2, 3, 1))])
def test_several_inputs_and_outputs_by_name(random, layout, axes):
    x, skip, w = (random.standard_normal(shape) for shape in [(2, 3, 5, 6), (2, 4, 4, 5), (4, 3, 2, 2)])
    descriptions = [
        Description("conv", kernel=w, kernel_layout="oihw", name="features"),
        Description("activation", activation="relu", name="rectified"),
        Description("add", from_="rectified", with_=["skip"], name="total"),
        Description("activation", activation="tanh"),
    ]
    further_inputs, outputs = {"skip": skip.transpose(axes)}, ["total", 1]
    network = network_of(x.transpose(axes), descriptions, layout, further_inputs=further_inputs, outputs=outputs)
    results, features = network.results(), reference.conv(x, w)
    assert list(results) == ["total", "features"]
    assert_allclose(results["features"], features.transpose(axes))
    assert_allclose(results["total"], (features.clip(0) + skip).transpose(axes))

    run = Run(network, dout=np.ones(skip.shape))
    assert_allclose(run.output[:, 1:2, 2:, :], np.tanh(features.clip(0) + skip)[:, 1:2, 2:, :])
    assert_allclose(run.backward.tensors[network.graph.number_of("skip")], 1 - np.tanh(features.clip(0) + skip) ** 2)


def test_tensors_of_any_rank(random, monkeypatch):
    monkeypatch.setitem(KINDS, "function", AnyFunction)
    x, gains = random.standard_normal((1, 2, 4, 6)), random.standard_normal(48)
    descriptions = [
        Description("function", operator="lambda x: x.reshape(1, 2, 2, 2, 2, 3)", name="blocks"),
        Description("function", operator="lambda x, gains: x.ravel() * gains", with_=["gains"], name="vector"),
        Description("function", operator="lambda x: x.reshape(1, 2, 4, 6)"),
        Description("pool"),
    ]
    network = network_of(x, descriptions, further_inputs={"gains": gains}, outputs=["blocks", "vector", 4])
    blocks, vector, pooled = network.results().values()
    assert_array_equal(blocks, x.reshape(1, 2, 2, 2, 2, 3))
    assert_array_equal(vector, x.ravel() * gains)
    assert_array_equal(pooled, vector.reshape(1, 2, 2, 2, 3, 2).max((3, 5)))
    assert_array_equal(Run(network).tensors[2][(slice(3, 9),)], vector[3:9])


@pytest.mark.parametrize(("source", "message"), [("later", "is not an earlier layer"), ("y", "no tensor named")])
def test_a_name_must_be_that_of_an_input_or_an_earlier_layer(source, message):
    with pytest.raises(ConvError, match=f"layer 1: .*{message}"):
        network_of(np.ones((1, 1, 4, 4)), [Description("pool", from_=source), Description("pool", name="later")])

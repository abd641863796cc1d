"""Receptive fields, against sets of input cells that are followed through each layer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcli.costs import Costs, receptive_fields
from convcli.geometry import Axis, WindowGeometry
from tests.runtimes import Onnx

LENGTH = 1000
LAYERS = st.tuples(st.sampled_from(["conv", "transposed", "upsample"]), *[st.integers(1, 3)] * 3, st.integers(0, 2))


def follow(seen, kind, kernel, stride, dilation, pad):
    """Give each output's set of input cells, and the layer's costs."""
    if kind == "upsample":
        after = [cells for cells in seen for _ in range(stride)]
        return after, Costs("upsample", (1, 1, len(after)))
    span = (kernel - 1) * dilation + 1
    if kind == "conv":
        padded = [set()] * pad + seen + [set()] * pad
        starts = range(0, len(padded) - span + 1, stride)
        after = [set().union(*padded[start : start + span : dilation]) for start in starts]
        axis = Axis(len(seen), kernel, stride, dilation, pad, pad, len(after))
    else:
        after = [set() for _ in range((len(seen) - 1) * stride + span)]
        for cell, cells in enumerate(seen):
            for tap in range(kernel):
                after[cell * stride + tap * dilation] |= cells
        after = after[pad:]
        axis = Axis(len(after), kernel, stride, dilation, pad, 0, len(seen))
    return after, Costs("conv", (1, 1, len(after)), WindowGeometry([axis]), transposed=kind == "transposed")


@given(st.lists(LAYERS, min_size=1, max_size=4))
def test_the_field_is_the_widest_that_any_output_sees(settings):
    seen = [{cell} for cell in range(LENGTH)]
    layers = []
    widest = []
    for number, layer in enumerate(settings):
        seen, costs = follow(seen, *layer)
        layers.append(costs._replace(sources=[number]))
        widest.append((max((max(cells) - min(cells) + 1 for cells in seen if cells), default=0),))
    assert list(receptive_fields(layers, (1, 1, LENGTH))) == widest


def fields_of(cli, model):
    return [layer["receptive_field"] for layer in cli.json(f"shape --model {model.save('m.onnx')}")["layers"]]


def test_a_model_that_upsamples(cli):
    model = Onnx(np.zeros((1, 1, 16, 16), np.float32))
    small = model.add("MaxPool", "x", kernel_shape=[2, 2], strides=[2, 2])
    large = model.add("Resize", small, "", "", np.int64([1, 1, 16, 32]))
    model.add("Conv", large, np.ones((1, 1, 3, 3), np.float32))
    # Three neighbours after the upsampling come from at most two pooled cells, of two input cells each.
    assert fields_of(cli, model) == [[2, 2], [2, 2], [4, 4]]


@pytest.mark.parametrize("operator", ["Transpose", "Reshape"])
def test_the_field_is_not_known_once_axes_are_mixed(cli, operator):
    model = Onnx(np.zeros((1, 1, 8, 8), np.float32))
    rows = model.add("Conv", "x", np.ones((1, 1, 1, 5), np.float32))
    if operator == "Transpose":
        model.add(operator, rows, perm=[0, 1, 3, 2])
    else:
        model.add(operator, rows, np.int64([1, 1, 4, 8]))
    assert fields_of(cli, model) == [[1, 5], None]
    assert "receptive field is not known" in cli.ok("shape --model m.onnx")


def test_shape_works_out_a_network_s_field(cli, samples):
    out = cli.ok(f"shape --h 28 --layer-file {samples}/lenet.txt")
    assert "6 + (5 - 1)*2 = 14" in out and "16 + (5 - 1)*4 = 32" in out

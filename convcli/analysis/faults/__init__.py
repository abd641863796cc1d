"""The ways in which another program's convolution may differ from ours, each with the flags that imitate it.

A family yields faults that exclude each other. To teach `--check` a new one, add it to a family, or add a family here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from convcli.analysis.faults import data, layer, window
from convcli.analysis.faults.fault import Faults
from convcli.layers.convolution import ConvStep
from convcli.layers.pooling import PoolStep
from convcli.layers.step import Step


class LayerFamily(NamedTuple):
    faults: Callable[[Any], Faults]
    concerns: type
    reshapes: bool = False
    """It can change the output's shape, so most of its faults are ruled out without any arithmetic."""


LAYER_FAMILIES = [
    LayerFamily(window.padding, Step, reshapes=True),
    LayerFamily(window.sliding, Step, reshapes=True),
    LayerFamily(window.rounding, PoolStep, reshapes=True),
    LayerFamily(layer.summing, ConvStep, reshapes=True),
    LayerFamily(layer.orientation, ConvStep),
    LayerFamily(window.border, Step),
    LayerFamily(window.counting, PoolStep),
    LayerFamily(layer.pooling_mode, PoolStep),
    LayerFamily(layer.bias, ConvStep),
    LayerFamily(layer.normalizing, ConvStep),
    LayerFamily(layer.activation, ConvStep),
]
INPUT_FAMILIES = [data.colour_order, data.input_scale]

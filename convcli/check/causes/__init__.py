"""The ways in which another program's result may differ from ours.

A family yields changes that exclude each other. It is tried on every layer that has the setting beside it.
"""

from collections.abc import Callable, Iterator

from convcli.check.causes import data, layer, window
from convcli.check.causes.change import Change

Families = list[tuple[str, Callable[..., Iterator[Change]]]]

SHAPING_FAMILIES: Families = [
    ("pad", window.padding),
    ("stride", window.sliding),
    ("ceil", window.rounding),
    ("filters", layer.summing),
]
"""These can change the output's shape, so most of their changes are ruled out without any arithmetic."""

FAMILIES: Families = [
    ("flip", layer.orientation),
    ("reflatten", layer.flattening),
    ("pad_mode", window.border),
    ("count_pad", window.counting),
    ("mode", layer.pooling_mode),
    ("use_bias", layer.bias),
    ("normalize_kernel", layer.normalizing),
    ("epsilon", layer.epsilon),
    ("activation", layer.activation),
]
INPUT_FAMILIES = [data.colour_order, data.input_scale]

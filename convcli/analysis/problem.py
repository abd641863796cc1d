"""An input with its layers bound to it: everything is checked, and nothing is computed yet."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from convcli.engine.arrays import Readable
from convcli.formats.tensor import Tensor
from convcli.geometry import Shape
from convcli.layers import layouts, pixels
from convcli.layers.chain import Chain
from convcli.layers.frames import Frame, Signal
from convcli.layers.numbers import FLOAT64
from convcli.layers.step import Layer


class Reading(NamedTuple):
    """How to take the input's values."""

    layout: str | None = None
    output_layout: str | None = None
    scaling: pixels.Scaling | None = None
    bgr: bool = False
    alpha_is_data: bool = False


class Problem(NamedTuple):
    tensor: Tensor
    reading: Reading
    unscaled: Readable
    x: Readable
    chain: Chain
    frame: Frame
    output_frame: Frame
    layout_reason: str = ""

    @property
    def input_shape(self) -> Shape:
        return self.frame.arrange(self.chain.input.shape)

    @property
    def output_shape(self) -> Shape:
        return self.output_frame.arrange(self.chain.output.shape)


def pose(
    tensor: Tensor,
    reading: Reading,
    layers: Sequence[Layer] = (),
    numbered: bool = False,
    fits: Callable[[Shape], object] | None = None,
) -> Problem:
    """`fits` is other evidence of the layout: it raises a `MisfitError` for an (N, C, H, W) shape that cannot be."""
    opaque = 0 if reading.alpha_is_data else tensor.opaque
    wide = any(layer.dtype is not None and layer.dtype == FLOAT64 for layer in layers)

    def in_layout(layout: str) -> Problem:
        frame = Frame.of(tensor.array, layout)
        stored = Frame(layout if tensor.picture is None else "nhwc", frame.rank).to_engine(tensor.array)
        colours = stored.shape[1] - bool(opaque)
        x = unscaled = pixels.reversed_colours(stored, colours) if reading.bgr else stored
        if reading.scaling:
            x = reading.scaling.apply(x, colours, FLOAT64 if wide else None)
        clue = layout if tensor.picture is None and frame.rank > 2 else reading.layout
        signal = Signal(x.shape, x.dtype.newbyteorder("="), 0 if reading.scaling else tensor.magnitude, opaque, clue)
        if fits:
            fits(x.shape)
        chain = Chain(layers, signal, numbered)
        output_frame = Frame(reading.output_layout or layout, frame.rank).holding(chain.output.shape)
        return Problem(tensor, reading, unscaled, x, chain, frame, output_frame)

    if reading.layout or tensor.picture or tensor.array.ndim not in (3, 4):
        return in_layout(reading.layout or "nhwc")
    layout, reason = layouts.infer(tensor.array.shape, in_layout)
    return in_layout(layout)._replace(layout_reason=reason)

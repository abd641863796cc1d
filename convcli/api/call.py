"""One forward call on a user's array, remembered for its backward pass."""

from numpy.typing import ArrayLike

from convcli.engine.arrays import Array, ordered
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.layers.chain import upstream
from convcli.layers.frames import Frame, Signal, magnitude, real_array
from convcli.layers.step import Gradients, Layer


class Call:
    def __init__(self, layer: Layer, x: ArrayLike, layout: str) -> None:
        self.x = real_array(x, "x")
        self.frame = Frame.of(self.x, layout)
        self.nchw = self.frame.to_engine(self.x)
        self.step = layer.bind(
            Signal(self.nchw.shape, self.x.dtype.newbyteorder("="), magnitude(self.x), layout=layout)
        )
        self.output_frame = self.frame.holding(self.step.output.shape)

    def forward(self) -> Array:
        out = ordered(self.step.output.shape, self.step.output.dtype, self.frame.order)
        self.step.fill(self.nchw, out, Tile.whole(out.shape))
        return self.output_frame.from_engine(out)

    def backward(self, dout: ArrayLike) -> Gradients:
        found = self.step.backward(self.nchw, upstream(dout, self.output_frame, self.step.output.shape))
        return found._replace(dx=self.frame.from_engine(found.dx))


def batch(x: ArrayLike, layout: str = "nchw") -> Array:
    array = real_array(x, "x")
    if array.ndim != 4:
        raise ConvError(f"x must have the four axes ({', '.join(layout.upper())}), but its shape is {array.shape}")
    return array


def last(call: Call | None) -> Call:
    if call is None:
        raise ConvError("backward needs a forward pass first", "Call forward(x), then backward(dout).")
    return call

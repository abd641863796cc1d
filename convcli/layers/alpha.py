"""Layers on a picture whose last channel is alpha. Each is an ordinary layer with a `Step` around its sums."""

from typing import NamedTuple, Self

import numpy as np

from convcli.engine.arrays import Allocate, Array, LazyArray, Readable, Scratch, extent, memory_order
from convcli.engine.backend import Backend
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Index, Tile
from convcli.errors import ConvError, setting
from convcli.geometry import Axis
from convcli.layers.activations import LINEAR, Activation
from convcli.layers.conv import kernels_of
from convcli.layers.dtypes import Types, is_integer_valued
from convcli.layers.kinds import layer_class_of
from convcli.layers.layer import Layer, Step
from convcli.layers.records import ArrayInfo, Gradients
from convcli.layers.settings import Description
from convcli.layers.weights import choose_input


class Alpha(NamedTuple):
    """A picture's alpha channel, as an `ExtraChannel`."""

    opaque: float

    @classmethod
    def of(cls, pixels: Array) -> Self:
        """Tell which value means opaque, for pixels with their channels last."""
        is_float = pixels.dtype.kind == "f"
        top = np.inf if is_float else np.iinfo(pixels.dtype).max
        if top < 2**16 and pixels.dtype.kind == "u":
            return cls(top)
        # Floats and wide integers have no agreed scale, and often carry the levels of the picture that they came from.
        highest = extent(pixels[..., -1])[1]
        for scale in (1, 255, 65535) if is_float else (255, 65535):
            if highest <= 1.5 * scale:
                return cls(min(top, scale))
        return cls(highest if is_float else top)

    def bind(self, description: Description, inputs: list[ArrayInfo]) -> Layer:
        kind, x = layer_class_of(description), inputs[0]
        if description.kind in ("pool", "edges"):
            return _beside_alpha(kind(description, [x]))
        if description.kind == "conv":
            colours = x._replace(shape=(x.shape[0], x.data_channels, *x.shape[2:]))
            if _weights_include_alpha(description, colours, x):
                return kind(description, [x])
            layer = kind(description, [colours])
            if not layer.parameters.is_per_channel:
                return layer.replace(steps=(_ReadColours(), *layer.steps))
            if not description.transposed:
                bias = None if layer.epilogue.bias is None else np.append(layer.epilogue.bias, 0)
                return _beside_alpha(kind(description.replace(bias=bias, groups=1), [x]))
        raise ConvError("the picture has alpha, which this layer has no rule for", _as_data())


class _ReadColours(Step):
    """A layer of filters reads the colour channels, and alpha ends there."""

    def __init__(self) -> None:
        self.note = _note("the layer reads the colour channels and leaves alpha out")

    def before(self, layer: Layer, x: Readable) -> Readable:
        return LazyArray(layer.input.shape, x.dtype, memory_order(x), x.__getitem__)

    def needs(self, layer: Layer, region: Tile) -> list[Tile]:
        return [layer.needs(region)[0].with_channels(range(layer.input.shape[1] + 1))]

    def gradients(
        self, layer: Layer, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate
    ) -> Gradients:
        gradients = super().gradients(layer, xs, dsums, types, allocate)
        (dx,) = gradients.inputs
        return gradients._replace(inputs=[np.concatenate([dx, np.zeros_like(dx[:, :1])], axis=1)])


class _MoveAlpha(Step):
    """Alpha goes through the sums as the colours do. The other rules for handing it on build on this one."""

    def gradients(
        self, layer: Layer, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate
    ) -> Gradients:
        raise ConvError("the picture has alpha, which has no gradient", _as_data())


class _WeightByAlpha(_MoveAlpha):
    """For a blur: multiply the colours by alpha, filter them, and divide by the filtered alpha."""

    input_words = "colour times alpha"
    sums_words = "divided by the window's alpha"

    def __init__(self, opaque: float, gain: float) -> None:
        self.opaque = opaque
        self.gain = gain
        """The sum of the weights. Colour keeps that gain, and alpha does not."""
        self.note = _note("colour is weighted by alpha, and alpha is filtered too")

    def before(self, layer: Layer, x: Readable) -> Readable:
        def premultiplied(index: Index) -> Array:
            values = x[index[0], slice(0, x.shape[1]), *index[2:]].astype(layer.types.work)
            cover = values[:, -1] / self.opaque
            for channel in range(x.shape[1] - 1):
                values[:, channel] *= cover
            return values[:, index[1]]

        return LazyArray(x.shape, layer.types.work, memory_order(x), premultiplied)

    def backend(self, layer: Layer, xs: list[Readable], region: Tile) -> Backend:
        backend = super().backend(layer, xs, region)

        def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
            sums = backend.compute(tile, scratch, target)
            alpha = sums[:, -1]
            alpha /= self.gain
            factor = np.divide(self.opaque, alpha, out=np.zeros(alpha.shape, alpha.dtype), where=alpha > 0)
            for channel in range(sums.shape[1] - 1):
                sums[:, channel] *= factor
            return sums

        return backend._replace(compute=compute)


class _KeepAlpha(_MoveAlpha):
    """For any other filter: copy alpha from the centre of each window."""

    def __init__(self) -> None:
        self.note = _note("alpha is kept as it is at each window's centre")

    def backend(self, layer: Layer, xs: list[Readable], region: Tile) -> Backend:
        backend = super().backend(layer, xs, region)
        source = PaddedInput(xs[0], layer.geometry, xs[0].dtype, "edge")

        def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
            sums = backend.compute(tile, scratch, target)
            centres = map(_centres, layer.geometry, tile.sides, strict=True)
            sums[:, -1:] = source.read(Tile((tile.images, tile.channels[-1:], *centres)))
            return sums

        return backend._replace(compute=compute)


def opaque_level(x: ArrayInfo) -> float:
    """The alpha value that means opaque, or 0 if there is no alpha."""
    return x.extra.opaque if isinstance(x.extra, Alpha) else 0


def is_copied(layer: Layer, channel: int) -> bool:
    """Whether this output channel is alpha that is copied from the input."""
    return channel == layer.output.shape[1] - 1 and any(isinstance(step, _KeepAlpha) for step in layer.steps)


def sums_to_one(gain: float) -> bool:
    """It allows 1%, since typed kernels have rounded weights."""
    return abs(gain - 1) <= 0.01 + 1e-9


def _beside_alpha(layer: Layer) -> Layer:
    """Make a layer that filters each channel on its own hand alpha on."""
    x = layer.input
    if layer.description.is_quantized:
        raise ConvError("the picture has alpha, which an integer layer has no rule for", _as_data())
    return layer.replace(
        steps=(_step_for(layer), *layer.steps),
        epilogue=layer.epilogue._replace(activation=_on_colours(layer.epilogue.activation)),
        output=layer.output._replace(magnitude=max(layer.output.magnitude, x.magnitude), extra=x.extra),
    )


def _step_for(layer: Layer) -> Step:
    opaque = opaque_level(layer.input)
    if layer.reduction.is_average:
        return _WeightByAlpha(opaque, 1)
    if layer.reduction.operation != "dot":
        return _KeepAlpha()
    kernels = kernels_of(layer)
    gain = float(kernels.sum(dtype=np.float64))
    if kernels.min() < 0 or not sums_to_one(gain):
        return _KeepAlpha()
    # One weight of 1 moves whole pixels, so no colour can bleed, and the result can stay exact.
    return _MoveAlpha() if is_integer_valued(kernels) else _WeightByAlpha(opaque, gain)


def _weights_include_alpha(description: Description, colours: ArrayInfo, x: ArrayInfo) -> bool:
    """Weights that have one channel more than the colours are meant for alpha too."""
    kernel = description.kernel
    return (
        kernel is not None and kernel.ndim - x.rank in (1, 2) and choose_input(kernel, description, [colours, x]) is x
    )


def _on_colours(activation: Activation) -> Activation:
    """The activation leaves alpha alone. It asks for all channels at once, so that alpha is with its colours."""

    def forward(z: Array) -> Array:
        return np.concatenate([activation.forward(z[:, :-1]), z[:, -1:]], axis=1)

    def reach(low: Array, high: Array) -> tuple[Array, Array]:
        least, greatest = activation.reach(low[:, :-1], high[:, :-1])
        return np.concatenate([least, low[:, -1:]], axis=1), np.concatenate([greatest, high[:, -1:]], axis=1)

    if activation is LINEAR:
        return activation._replace(whole_channels=True)
    return activation._replace(forward=forward, custom_reach=reach, whole_channels=True, clamp=None)


def _centres(axis: Axis, outputs: range) -> range:
    # An even window has two centres: take the one that `same` or `same-lower` leaves in place.
    offset = axis.span // 2 if axis.before > axis.after else (axis.span - 1) // 2
    starts = axis.tap(0, outputs)
    return range(starts.start + offset, starts.stop + offset, starts.step)


def _as_data() -> str:
    return f"Add {setting('alpha', 'channel')} to treat it as data."


def _note(words: str) -> tuple[str, str]:
    return "alpha", f"{words} ({setting('alpha', 'channel')} makes it plain data)"

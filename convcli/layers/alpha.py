"""Layers on a picture whose last channel is alpha. Each is an ordinary layer with a `Step` around its sums."""

from typing import NamedTuple, Self

import numpy as np

from convcli.engine.arrays import Allocate, Array, LazyArray, Readable, Scratch, extent, memory_order
from convcli.engine.backend import Backend
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, setting
from convcli.layers.activations import LINEAR, Activation
from convcli.layers.conv import kernels_of
from convcli.layers.dtypes import Types, is_integer_valued
from convcli.layers.kinds import layer_class_of
from convcli.layers.layer import Layer, Step
from convcli.layers.normalized import Certainty, FillIn, Normalize, UncertainCells, is_blur
from convcli.layers.records import ArrayInfo, Gradients
from convcli.layers.settings import Description
from convcli.layers.sliding import centre_cells
from convcli.layers.weights import choose_input


class Alpha(NamedTuple):
    """A picture's alpha channel, as an `ExtraChannel`."""

    opaque: float
    ignores_hidden_colours: bool = False
    """Whether the picture has transparent pixels, and even a filter that is not a blur must not use their colours."""

    @classmethod
    def of(cls, pixels: Array, is_editor: bool = False) -> Self:
        """Describe the alpha of pixels that have their channels last."""
        return cls(_opaque_value(pixels), is_editor and not pixels[..., -1].all())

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
        raise ConvError(
            "the picture has an alpha channel (transparency), which this layer does not support", _as_data()
        )


class _ReadColours(Step):
    """A layer of filters reads the colour channels, and alpha ends there."""

    def __init__(self) -> None:
        self.note = _note("the layer reads only the colour channels, and ignores alpha")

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


class _HandOnAlpha(UncertainCells):
    """Alpha goes through the sums as the colours do."""

    def __init__(self, certainty: Certainty, words: str | None = None) -> None:
        self.certainty = certainty
        self.note = _note(words) if words else None


class _KeepAlpha(_HandOnAlpha):
    """Alpha is copied from the centre of each window."""

    def backend(self, layer: Layer, xs: list[Readable], region: Tile) -> Backend:
        backend = super().backend(layer, xs, region)
        source = PaddedInput(xs[0], layer.geometry, xs[0].dtype, "edge")

        def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
            sums = backend.compute(tile, scratch, target)
            sums[:, -1:] = source.read(centre_cells(layer.geometry, tile).with_channels(tile.channels[-1:]))
            return sums

        return backend.with_compute(compute)


def opaque_level(x: ArrayInfo) -> float:
    """The alpha value that means opaque, or 0 if there is no alpha."""
    return x.extra.opaque if isinstance(x.extra, Alpha) else 0


def is_copied(layer: Layer, channel: int) -> bool:
    """Whether this output channel is alpha that is copied from the input."""
    return channel == layer.output.shape[1] - 1 and any(isinstance(step, _KeepAlpha) for step in layer.steps)


def sums_to_one(gain: float) -> bool:
    """It allows 1%, since typed kernels have rounded weights."""
    return abs(gain - 1) <= 0.01 + 1e-9


def _opaque_value(pixels: Array) -> float:
    is_float = pixels.dtype.kind == "f"
    top = np.inf if is_float else np.iinfo(pixels.dtype).max
    if top < 2**16 and pixels.dtype.kind == "u":
        return top
    # Floats and wide integers have no agreed scale, and often carry the levels of the picture that they came from.
    highest = extent(pixels[..., -1])[1]
    for scale in (1, 255, 65535) if is_float else (255, 65535):
        if highest <= 1.5 * scale:
            return min(top, scale)
    return highest if is_float else top


def _beside_alpha(layer: Layer) -> Layer:
    """Make a layer that filters each channel on its own hand alpha on."""
    x = layer.input
    if layer.description.is_quantized:
        raise ConvError(
            "the picture has an alpha channel (transparency), which a quantized layer does not support", _as_data()
        )
    return layer.replace(
        steps=(*_steps_for(layer), *layer.steps),
        epilogue=layer.epilogue._replace(activation=_on_colours(layer.epilogue.activation)),
        output=layer.output._replace(magnitude=max(layer.output.magnitude, x.magnitude), extra=x.extra),
    )


def _steps_for(layer: Layer) -> tuple[Step, ...]:
    """A blur filters alpha too. Any other filter keeps it, and may have to do without the hidden colours."""
    alpha = layer.input.extra
    assert isinstance(alpha, Alpha)
    certainty = Certainty(layer.input.missing is not None, alpha.opaque)
    is_average = layer.reduction.is_average
    if is_blur(layer) and (is_average or sums_to_one(float(kernels_of(layer).sum(dtype=np.float64)))):
        if not is_average and is_integer_valued(kernels_of(layer)):
            # One weight of 1 moves whole pixels, so no colour can bleed, and the result can stay exact.
            return (_HandOnAlpha(certainty),)
        return _HandOnAlpha(certainty, "colour is weighted by alpha, and alpha is filtered too"), Normalize(certainty)

    kept = "alpha is copied from the centre of each window"
    if not layer.types.exact and (unsharp := Normalize.for_unsharp_mask(layer, certainty)):
        return _KeepAlpha(certainty, f"the blur is weighted by alpha, and {kept}"), unsharp
    if alpha.ignores_hidden_colours or layer.reduction.operation == "median":
        return _KeepAlpha(certainty, f"colours under transparent pixels are ignored, and {kept}"), FillIn(
            layer, certainty
        )
    return (_KeepAlpha(certainty, kept),)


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


def _as_data() -> str:
    return f"Add {setting('alpha', 'channel')} to treat alpha as an ordinary channel."


def _note(words: str) -> tuple[str, str]:
    return "alpha", f"{words} ({setting('alpha', 'channel')} makes it an ordinary channel)"

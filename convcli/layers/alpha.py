"""Layers on a picture whose last channel is alpha. Each is an ordinary layer with a step before and after its sums."""

from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Allocate, Array, LazyArray, Readable, Scratch, extent, in_memory, memory_order
from convcli.engine.backend import Backend, fill
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Index, Tile
from convcli.errors import ConvError, setting
from convcli.geometry import Axis
from convcli.layers.activations import LINEAR, Activation
from convcli.layers.conv import Conv
from convcli.layers.description import Description
from convcli.layers.dtypes import is_whole, real_array
from convcli.layers.edges import Edges
from convcli.layers.kinds import kind_of
from convcli.layers.layer import Layer
from convcli.layers.pool import Pool
from convcli.layers.records import ArrayInfo, Gradients
from convcli.layers.sliding import Sliding
from convcli.layers.transposed import Transposed
from convcli.layers.weights import input_meant


class Alpha(NamedTuple):
    """An `ExtraChannel`."""

    opaque: float

    @classmethod
    def of(cls, pixels: Array) -> Alpha:
        """For pixels with their channels last."""
        top = np.inf if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
        if top < 2**16 and pixels.dtype.kind == "u":
            return cls(top)
        # Floats and wide integers have no agreed scale, and often carry the levels of the picture that they came from.
        highest = extent(pixels[..., -1])[1]
        scales, otherwise = ((1, 255, 65535), highest) if pixels.dtype.kind == "f" else ((255, 65535), top)
        return cls(min(top, next((scale for scale in scales if highest <= 1.5 * scale), otherwise)))

    def bind(self, description: Description, inputs: list[ArrayInfo]) -> Layer:
        kind, x = kind_of(description), inputs[0]
        if kind is Pool:
            return _PoolBesideAlpha(description, x)
        if kind is Edges:
            return _EdgesBesideAlpha(description, x)
        if kind is Conv or kind is Transposed:
            colours = x._replace(shape=(x.shape[0], x.data_channels, *x.shape[2:]))
            if _reads_alpha(description, colours, x):
                return kind(description, [x])
            layer = (_ConvOfColours if kind is Conv else _TransposedOfColours)(description, [colours])
            if not layer.per_channel:
                return layer
            if kind is Conv:
                bias = None if layer.bias is None else np.append(layer.bias, 0)
                return _ConvBesideAlpha(description._replace(bias=bias, groups=1), x)
        raise ConvError("the picture has alpha, which this layer has no rule for", _as_data())


def opaque_level(x: ArrayInfo) -> float:
    """The alpha value that means opaque, or 0 if there is no alpha."""
    return x.extra.opaque if isinstance(x.extra, Alpha) else 0


def is_weighted(layer: Layer) -> bool:
    return isinstance(layer, _BesideAlpha) and layer.rule == "weighted"


def is_copied(layer: Layer, channel: int) -> bool:
    return isinstance(layer, _BesideAlpha) and layer.rule == "kept" and channel == layer.output.shape[1] - 1


def _reads_alpha(description: Description, colours: ArrayInfo, x: ArrayInfo) -> bool:
    """Weights that have one channel more than the colours are meant for alpha too."""
    if description.kernel is None:
        return False
    kernel = real_array(description.kernel, "the kernel")
    return kernel.ndim - x.rank in (1, 2) and input_meant(kernel, description, [colours, x]) is x


def _as_data() -> str:
    return f"Add {setting('alpha', 'channel')} to treat it as data."


def _note(words: str) -> tuple[str, str]:
    return "alpha", f"{words} ({setting('alpha', 'channel')} makes it plain data)"


class _OfColours(Sliding):
    """It reads the colour channels, and alpha ends there."""

    @property
    def notes(self) -> list[tuple[str, str]]:
        return [_note("the layer reads the colour channels and leaves alpha out"), *super().notes]

    def visible(self, x: Readable) -> Readable:
        return LazyArray(self.input.shape, x.dtype, memory_order(x), x.__getitem__)

    def needs(self, region: Tile) -> list[Tile]:
        return [super().needs(region)[0].with_channels(range(self.input.shape[1] + 1))]

    def backward(self, xs: list[Readable], dout: Readable, allocate: Allocate = in_memory) -> Gradients:
        found = super().backward(xs, dout, allocate)
        dx = found.inputs[0]
        return found._replace(inputs=[np.concatenate([dx, np.zeros_like(dx[:, :1])], axis=1)])


class _BesideAlpha(Sliding):
    """It filters the colours, and hands alpha on by one of three rules: `weighted`, `kept` or `moved`."""

    def __init__(self, description: Description, x: ArrayInfo) -> None:
        super().__init__(description, [x])
        if self.is_quantized:
            raise ConvError("the picture has alpha, which an integer layer has no rule for", _as_data())
        self.opaque, (self.rule, self.gain) = opaque_level(x), self._rule()
        self.activation = _on_colours(self.activation)
        self.output = self.output._replace(magnitude=max(self.output.magnitude, x.magnitude), extra=x.extra)

    def _rule(self) -> tuple[str, float]:
        """And the sum of the weights."""
        raise NotImplementedError

    @property
    def notes(self) -> list[tuple[str, str]]:
        words = {
            "weighted": "colour is weighted by alpha, and alpha is filtered too",
            "kept": "alpha is kept as it is at each window's centre",
        }
        return [*([_note(words[self.rule])] if self.rule in words else []), *super().notes]

    def visible(self, x: Readable) -> Readable:
        if self.rule != "weighted":
            return x

        def premultiplied(index: Index) -> Array:
            """Hidden colour then adds nothing to a sum."""
            values = x[index[0], slice(0, x.shape[1]), *index[2:]].astype(self.types.work)
            cover = values[:, -1] / self.opaque
            for channel in range(x.shape[1] - 1):
                values[:, channel] *= cover
            return values[:, index[1]]

        return LazyArray(x.shape, self.types.work, memory_order(x), premultiplied)

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        backend = super().backend(xs, region)  # type: ignore[safe-super]

        def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
            sums = backend.compute(tile, scratch, target)
            if self.rule == "weighted":
                _divide_by_alpha(sums, self.opaque, self.gain)
            elif self.rule == "kept":
                centres = map(_centres, self.geometry, tile.sides, strict=False)
                cells = Tile((tile.images, tile.channels[-1:], *centres))
                sums[:, -1:] = PaddedInput(xs[0], self.geometry, xs[0].dtype, "edge").read(cells)
            return sums

        return backend._replace(compute=compute)

    def window_sums(self, xs: list[Readable], region: Tile) -> Array:
        sums = np.empty(region.shape, self.types.work)
        fill(sums, region, super().backend(xs, region))  # type: ignore[safe-super]
        return sums

    def backward(self, xs: list[Readable], dout: Readable, allocate: Allocate = in_memory) -> Gradients:
        raise ConvError("the picture has alpha, which has no gradient", _as_data())


class _ConvOfColours(_OfColours, Conv):
    pass


class _TransposedOfColours(_OfColours, Transposed):
    pass


class _ConvBesideAlpha(_BesideAlpha, Conv):
    def _rule(self) -> tuple[str, float]:
        gain = float(self.kernels.sum(dtype=np.float64))
        if self.kernels.min() < 0 or not sums_to_one(gain):
            return "kept", gain
        # One weight of 1 moves whole pixels, so there is nothing to bleed and the result can stay exact.
        return "moved" if is_whole(self.kernels) else "weighted", gain


class _PoolBesideAlpha(_BesideAlpha, Pool):
    def _rule(self) -> tuple[str, float]:
        return "weighted" if self.average else "kept", 1


class _EdgesBesideAlpha(_BesideAlpha, Edges):
    def _rule(self) -> tuple[str, float]:
        return "kept", 0


def sums_to_one(gain: float) -> bool:
    """Within 1%, since typed kernels have rounded weights."""
    return abs(gain - 1) <= 0.01 + 1e-9


def _on_colours(activation: Activation) -> Activation:
    """It counts as mixing channels, so that every tile holds alpha with its colours."""

    def forward(z: Array) -> Array:
        return np.concatenate([activation.forward(z[:, :-1]), z[:, -1:]], axis=1)

    def reach(low: Array, high: Array) -> tuple[Array, Array]:
        least, greatest = activation.reach(low[:, :-1], high[:, :-1])
        return np.concatenate([least, low[:, -1:]], axis=1), np.concatenate([greatest, high[:, -1:]], axis=1)

    if activation is LINEAR:
        return activation._replace(whole_channels=True)
    return activation._replace(forward=forward, own_reach=reach, whole_channels=True, clamp=None)


def _divide_by_alpha(sums: Array, opaque: float, gain: float) -> None:
    """Colour keeps the weights' `gain`, and alpha does not."""
    alpha = sums[:, -1]
    alpha /= gain
    factor = np.divide(opaque, alpha, out=np.zeros(alpha.shape, alpha.dtype), where=alpha > 0)
    for channel in range(sums.shape[1] - 1):
        sums[:, channel] *= factor


def _centres(axis: Axis, outputs: range) -> range:
    # An even window has two centres: take the one that `same` or `same-lower` leaves in place.
    offset = axis.span // 2 if axis.before > axis.after else (axis.span - 1) // 2
    starts = axis.tap(0, outputs)
    return range(starts.start + offset, starts.stop + offset, starts.step)

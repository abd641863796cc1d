"""Holding someone else's result against ours, a tile at a time."""

import io
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from convcli.check.causes.change import Change
from convcli.check.differences import Differences, tally
from convcli.check.reference import reference
from convcli.check.span import Span, finite_size
from convcli.check.tolerance import Arithmetic
from convcli.engine.arrays import Array, Readable, placed
from convcli.engine.tiles import Tile
from convcli.formats.outbox import anywhere
from convcli.formats.picture import Picture
from convcli.formats.pictures.reading import read_picture
from convcli.formats.tensor import Tensor
from convcli.formats.writing import PictureStyle
from convcli.layers.numbers import FLOAT32, precision
from convcli.layout import Layout, reorder
from convcli.network import Network
from convcli.pictures.rendering import as_frames, plan_picture

_REVERSED_CHANNELS = Change("the output's channels are in reverse order (BGR)", tools="OpenCV's imwrite", cost=1.4)
_WIDTH_FIRST = Change("the output has its axes in another order: width before height", {}, "[x][y] indexing", 1.3)
_COLUMN_MAJOR = Change("the output has its axes in reverse order (column-major)", {}, "MATLAB, Fortran", 1.3)


class Rules(NamedTuple):
    """How to compare."""

    style: PictureStyle
    """That of the picture which we would write, if theirs is one."""
    source: Picture | None = None
    """What the input's file said about its pixels."""
    rtol: float | None = None
    atol: float | None = None


class Comparison:
    """A network's result in the form that their file has: values, or the pixels that we would write."""

    def __init__(self, network: Network, file: Tensor, rules: Rules, **arithmetic: Any) -> None:
        """The keywords are those of `Arithmetic`."""
        self.network, self.file, self.rules, self.shape = network, file, rules, network.output.shape
        self.picture, self.tone = None, None
        if file.picture:
            self.picture, self.full_tone = plan_picture(network, rules.source, file.format, rules.style)
            self.tone = None if self.full_tone.rule == "exact" else self.full_tone
        dtype = _coarsest_type(network, file)
        self.epsilon = 0.0 if dtype is None else float(np.finfo(dtype).eps)
        has_own_tolerance = rules.rtol is not None or rules.atol is not None
        self.arithmetic = None if dtype is None or has_own_tolerance else Arithmetic(dtype, **arithmetic)
        self._probed: dict[Tile, Span] = {}
        self._result: Readable | None = None

    @property
    def theirs(self) -> Array | None:
        """Their values as (N, C, ...), if they have our shape."""
        if self.picture is None:
            return self._read_as(self.network.output_layout.name)
        frames = _as_frames(self.file.array)
        if frames.shape != as_frames(np.broadcast_to(0, self.shape)).shape:
            return None
        return np.moveaxis(frames.reshape(self.shape[0], *self.shape[2:], -1), -1, 1)

    def arrangements(self) -> Iterator[tuple[tuple[Change, ...], Array]]:
        """`theirs`, and their values under each mix-up of axes that no setting imitates."""
        if (theirs := self.theirs) is not None:
            yield (), theirs
            if self.shape[1] > 1:
                yield (_REVERSED_CHANNELS,), theirs[:, ::-1]
        if self.picture is None and len(self.shape) > 3 and min(self.shape[-2:]) > 1:
            layout = self.network.output_layout.name
            for change, axes in ((_WIDTH_FIRST, layout.replace("hw", "wh")), (_COLUMN_MAJOR, layout[::-1])):
                if (turned := self._read_as(axes)) is not None:
                    yield (change,), turned

    @property
    def needs_whole_result(self) -> bool:
        return self.tone is not None and self.tone.rule == "stretch"

    def could_be_stretched_to(self, theirs: Array, region: Tile) -> bool:
        """Whether their pixels lie on a straight line against our values."""
        colours = slice(self.network.output.data_channels)
        ours = self.network.part(len(self.network.layers), region)[:, colours].ravel().astype(float)
        pixels, line = theirs[region.slices][:, colours].ravel(), np.stack([ours, np.ones_like(ours)], axis=1)
        return bool(np.isfinite(ours).all() and np.abs(line @ np.linalg.lstsq(line, pixels)[0] - pixels).max() <= 1.5)

    def probe(self, region: Tile, effects: Sequence[Change] = ()) -> Span:
        """What is expected in a small region, which is remembered."""
        if region not in self._probed:
            self._probed[region] = self._expected(region)(region)
        return self._after(self._probed[region], effects)

    def differences(self, theirs: Array, effects: Sequence[Change] = ()) -> Differences:
        expected = self._expected(Tile.whole(self.shape))
        return tally(theirs, self._interior(), lambda tile: self._after(expected(tile), effects))

    def differences_as_written(self) -> Differences | None:
        """For a lossy file or a grid: against our own picture, encoded and decoded. None if the sizes differ."""
        assert self.picture is not None
        encoded, out = io.BytesIO(), self._whole_result()[Tile.whole(self.shape).slices]
        pixels = self.full_tone.fitted(out).pixels(out.copy(), Tile.whole(self.shape)).astype(self.full_tone.dtype)
        self.picture.encode(encoded, self.picture.arrange(as_frames(pixels))[0])
        encoded.seek(0)
        decoded = read_picture(encoded, self.file.format).array
        ours, theirs = (np.moveaxis(_as_frames(each), -1, 1) for each in (decoded, self.file.array))
        if ours.shape != theirs.shape:
            return None
        return tally(theirs, Tile.whole(ours.shape), lambda tile: _within(ours[tile.slices], self.rules.atol or 0))

    def _whole_result(self) -> Readable:
        """Held if it has to be computed as `-o` would do it. One layer gives the same a tile at a time."""
        network = self.network
        if self._result is None:
            one_layer = len(network.layers) == 1 and not self.needs_whole_result
            self._result = (
                network.lazily()[-1] if one_layer else network.output_layout.to_engine(network.result(anywhere))
            )
        return self._result

    def _expected(self, region: Tile) -> Callable[[Tile], Span]:
        if self.tone and self.needs_whole_result:
            self.tone = self.tone.fitted(self._whole_result())
        if self.arithmetic:
            expected = reference(self.network, self.arithmetic, region)
            return lambda tile: self._as_levels(expected(tile))
        if region.shape == self.shape:
            result = self._whole_result()
        else:
            result = placed(self.network.part(len(self.network.layers), region), region, self.shape)
        return lambda tile: self._as_levels(_within(result[tile.slices], self.rules.atol or 0, self.rules.rtol))

    def _as_levels(self, span: Span) -> Span:
        if self.tone is None:
            return span
        ends = span.values, span.low - span.slack, span.high + span.slack
        levels = [self.tone.levels(np.array(each, np.float64)) for each in ends]
        ties = 4e-7 * np.iinfo(self.tone.dtype).max
        return Span(levels[0], np.minimum.reduce(levels) - ties, np.maximum.reduce(levels) + ties)

    def _after(self, span: Span, effects: Sequence[Change]) -> Span:
        for effect in effects:
            span = effect.effect(span) if effect.effect else span
        return span.mapped(np.rint) if self.tone else span

    def _read_as(self, axes: str) -> Array | None:
        """Their values as (N, C, ...), if they hold the `axes` in that order, some of them perhaps merged."""
        values, ours = self.file.array, self.network.output_layout.engine_axes
        wanted = [self.shape[ours.index(letter)] for letter in axes]
        if values.size != prod(wanted) or not set(accumulate(values.shape, mul)) <= {1, *accumulate(wanted, mul)}:
            return None
        return reorder(values.reshape(wanted), axes, ours)

    def _interior(self) -> Tile:
        """The outputs that no padding reaches."""
        inside = [Tile.whole(self.network.x.shape).sides]
        for layer, sources in zip(self.network.layers, self.network.sources, strict=True):
            sides = inside[sources[0]]
            if layer.description.transposed or not layer.output.rank:
                sides = Tile.whole(layer.output.shape).sides
            elif layer.plan:
                sides = tuple(axis.outputs_within(side) for axis, side in zip(layer.plan, sides, strict=True))
            inside.append(sides)
        return Tile((*Tile.whole(self.shape)[:2], *inside[-1]))


def _within(values: Array, atol: float, rtol: float | None = None) -> Span:
    return Span(values, values, values, slack=atol + (rtol * finite_size(values) if rtol else 0))


def _coarsest_type(network: Network, file: Tensor) -> np.dtype | None:
    """The float type whose rounding is allowed for, or None if both sides work in whole numbers."""
    types = [precision(layer.output.dtype) for layer in network.layers if layer.output.dtype.kind == "f"]
    types += [layer.types.work for layer in network.layers if not layer.types.exact]
    if file.array.dtype.kind == "f":
        # Plain text does not say what it was computed in, and float16 is a cause to name, not a tolerance to grant.
        types.append(FLOAT32 if file.format == "text" and not file.stated_type else precision(file.array.dtype))
    return min(types, key=lambda dtype: dtype.itemsize, default=None)


def _as_frames(picture: Array) -> Array:
    return reorder(picture, Layout(2, True, picture.ndim).axes, "nhwc")

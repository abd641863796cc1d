"""A network's result in the form that their file has: values, or the pixels that we would write."""

import io
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from convcli.check.change import Change
from convcli.check.comparison import Comparison, Expected, Rules, Subject, axis_orders
from convcli.check.differences import Differences, tally
from convcli.check.interval import Interval
from convcli.check.reference import reference
from convcli.check.theirs import File, Laid
from convcli.engine.arrays import Array, Readable, placed
from convcli.engine.tiles import Tile
from convcli.files.outbox import allocate_anywhere
from convcli.layout import Layout, reorder
from convcli.network.network import Network
from convcli.pictures.reading import read_picture
from convcli.pictures.rendering import as_frames, plan_picture
from convcli.pictures.tones import Tone


class OutputComparison(Comparison):
    def __init__(self, network: Network, stage: Subject, file: File, rules: Rules, **arithmetic: Any) -> None:
        super().__init__(network, stage, file, rules, **arithmetic)
        layout = network.output_layout
        self.shape, self.engine_axes, self.axes = network.output.shape, layout.engine_axes, layout.axes
        self.picture, self.tone = None, None
        if file.tensor.picture and rules.style:
            self.picture, self.full_tone = plan_picture(network, rules.source, file.tensor.format, rules.style)
            self.tone = None if self.full_tone.rule == "exact" else self.full_tone
            self.is_picture, self.is_stretched = True, self.full_tone.needs_result

    def theirs(self, changes: Sequence[Change] = ()) -> Laid | None:
        if self.picture is None:
            return super().theirs(changes)
        frames = _as_frames(self.file.tensor.array)
        if frames.shape != as_frames(np.broadcast_to(0, self.shape)).shape:
            return None
        return Laid(np.moveaxis(frames.reshape(self.shape[0], *self.shape[2:], -1), -1, 1))

    def values(self, region: Tile) -> Array:
        values = self.network.part(len(self.network.layers), region)
        return values if self.tone is None or self.is_stretched else self.tone.levels(values.astype(np.float64), region)

    def expected(self, region: Tile) -> Expected:
        if self.tone and self.is_stretched:
            self.tone = self._fitted_tone
        if self.arithmetic:
            expected = reference(self.network, self.arithmetic, region)
            return lambda tile: self._as_levels(expected(tile), tile)
        if region.shape == self.shape:
            result = self._whole_result
        else:
            result = placed(self.network.part(len(self.network.layers), region), region, self.shape)
        return lambda tile: self._as_levels(self.within_own_tolerance(result[tile.slices]), tile)

    def after(self, interval: Interval, tile: Tile, changes: Sequence[Change]) -> Interval:
        interval = super().after(interval, tile, changes)
        return interval.mapped(np.rint) if self.tone else interval

    def differences_as_written(self) -> Differences | None:
        """For a lossy file or a grid: against our own picture, encoded and decoded. None if the sizes differ."""
        assert self.picture is not None
        encoded, out = io.BytesIO(), self._whole_result[Tile.whole(self.shape).slices]
        pixels = self._fitted_tone.pixels(out.copy(), Tile.whole(self.shape)).astype(self.full_tone.dtype)
        self.picture.encode(encoded, self.picture.arrange(as_frames(pixels))[0])
        encoded.seek(0)
        decoded = read_picture(encoded, self.file.tensor.format).array
        ours, theirs = (np.moveaxis(_as_frames(each), -1, 1) for each in (decoded, self.file.tensor.array))
        if ours.shape != theirs.shape:
            return None
        atol = self.rules.atol or 0
        return tally(
            Laid(theirs), Tile.whole(ours.shape), lambda tile: Interval.exactly(ours[tile.slices]).widened(atol)
        )

    @cached_property
    def interior(self) -> Tile:
        inside = [Tile.whole(self.network.x.shape).sides]
        for layer, sources in zip(self.network.layers, self.network.sources, strict=True):
            sides = inside[sources[0]]
            if layer.geometry and layer.output.rank and not layer.description.transposed:
                sides = tuple(axis.outputs_within(side) for axis, side in zip(layer.geometry, sides, strict=True))
            elif layer.geometry or layer.output.shape[2:] != layer.input.shape[2:]:
                sides = Tile.whole(layer.output.shape).sides
            inside.append(sides)
        return Tile((*Tile.whole(self.shape)[:2], *inside[-1]))

    def _other_orders(self) -> Iterator[Change]:
        layout = self.network.output_layout
        other = layout._replace(channels_last=not layout.channels_last)
        place, tools = ("last", "Keras, OpenCV") if other.channels_last else ("first", "PyTorch, ONNX")
        words = f"the output has its axes in another order: channels {place}"
        yield Change(words, {"output_layout": other.name}, tools, axes=other.axes)
        yield from axis_orders(self.axes)

    @cached_property
    def _whole_result(self) -> Readable:
        """Held if it has to be computed as `-o` would do it. One layer gives the same a tile at a time."""
        network = self.network
        if len(network.layers) == 1 and not self.is_stretched:
            return network.lazily()[-1]
        return network.output_layout.to_engine(network.result(allocate_anywhere))

    @cached_property
    def _fitted_tone(self) -> Tone:
        return self.full_tone.fitted(self._whole_result)

    def _as_levels(self, interval: Interval, tile: Tile) -> Interval:
        if self.tone is None:
            return interval
        ends = interval.values, interval.low - interval.slack, interval.high + interval.slack
        levels = [self.tone.levels(np.array(each, np.float64), tile) for each in ends]
        ties = 4e-7 * np.iinfo(self.tone.dtype).max
        return Interval(levels[0], np.minimum.reduce(levels) - ties, np.maximum.reduce(levels) + ties)


def _as_frames(picture: Array) -> Array:
    return reorder(picture, Layout(2, True, picture.ndim).axes, "nhwc")

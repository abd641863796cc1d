"""Holding someone else's result against ours, a tile at a time."""

import io
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from convcli import notation
from convcli.analysis.differences import Differences, tally
from convcli.analysis.effects.effect import Effect, Span
from convcli.analysis.problem import Problem
from convcli.analysis.tolerance import Expectation, Expected, Tolerance
from convcli.engine.arrays import Array
from convcli.engine.tiles import INTERLEAVED, Tile
from convcli.formats.pictures.reading import read_picture
from convcli.formats.pictures.writing import PictureFile
from convcli.formats.tensor import Tensor
from convcli.formats.writing import PictureStyle
from convcli.layers.frames import Frame, reorder
from convcli.layers.numbers import FLOAT32, precision

_REVERSED_CHANNELS = Effect("the output's channels are in reverse order (BGR)", tools="OpenCV's imwrite", cost=1.4)
_WIDTH_FIRST = Effect(
    "the output has its axes in another order: width before height", tools="[x][y] indexing", cost=1.3
)
_COLUMN_MAJOR = Effect("the output has its axes in reverse order (column-major)", tools="MATLAB, Fortran", cost=1.3)


class Setting(NamedTuple):
    """All that a command line decides about a check."""

    problem: Problem
    style: PictureStyle
    rtol: float | None = None
    atol: float | None = None


class Trial:
    """One setting's result, in the form that their file has: values, or the pixels that we would write."""

    def __init__(self, setting: Setting, file: Tensor) -> None:
        problem, style, rtol, atol = setting
        self.problem, self.shape, self.file = problem, problem.chain.output.shape, file
        self.picture = PictureFile(problem.chain, problem.tensor, file.format, style) if file.picture else None
        self.tone = self.picture.tone if self.picture and self.picture.tone.rule != "exact" else None
        self.expectation = Expectation(problem, Tolerance(rtol, atol, _computed_in(file)))
        self._probed: dict[Tile, Expected] = {}

    @property
    def theirs(self) -> Array | None:
        """Their values as (N, C, H, W), if they have our shape."""
        if self.picture is None:
            return self._read_as(self.problem.output_frame.layout)
        planes = _as_planes(self.file.array)
        return planes if planes.shape == self.shape else None

    def arrangements(self) -> Iterator[tuple[tuple[Effect, ...], Array]]:
        """`theirs`, and their values under each mix-up of axes that no flag imitates."""
        if (theirs := self.theirs) is not None:
            yield (), theirs
            if self.shape[1] > 1:
                yield (_REVERSED_CHANNELS,), theirs[:, ::-1]
        if self.picture is None and min(self.shape[2:]) > 1:
            layout = self.problem.output_frame.layout
            for effect, axes in ((_WIDTH_FIRST, layout.replace("hw", "wh")), (_COLUMN_MAJOR, layout[::-1])):
                if (turned := self._read_as(axes)) is not None:
                    yield (effect,), turned

    @property
    def needs_whole_result(self) -> bool:
        return self.tone is not None and self.tone.rule == "stretch"

    def could_be_stretched_to(self, theirs: Array, region: Tile) -> bool:
        """Whether their pixels lie on a straight line against our values."""
        colours = slice(self.problem.chain.output.colours)
        ours = self.expectation.at(region).values[:, colours].ravel().astype(float)
        pixels, line = theirs[region.slices][:, colours].ravel(), np.stack([ours, np.ones_like(ours)], axis=1)
        return bool(np.isfinite(ours).all() and np.abs(line @ np.linalg.lstsq(line, pixels)[0] - pixels).max() <= 1.5)

    def fit_tone(self) -> None:
        if self.tone:
            self.tone = self.tone.fitted(self.expectation.stages[-1])

    def expected(self, region: Tile) -> Expected:
        found = self.expectation.at(region)
        if self.tone is None:
            return found
        gain = np.iinfo(self.tone.dtype).max / ((self.tone.high - self.tone.low) or 1)
        slack = np.nan_to_num(found.slack * gain) + 4e-7 * np.iinfo(self.tone.dtype).max  # for ties in rounding
        return Expected(self.tone.levels(found.values.astype(np.float64)), slack)

    def probe(self, region: Tile) -> Expected:
        if region not in self._probed:
            self._probed[region] = self.expected(region)
        return self._probed[region]

    def span(self, expected: Expected, effects: Sequence[Effect] = ()) -> Span:
        span = Span.of(expected)
        for effect in effects:
            span = effect.apply(span)
        return span.mapped(np.rint) if self.tone else span

    def differences(self, theirs: Array, effects: Sequence[Effect] = ()) -> Differences:
        def mismatches(tile: Tile) -> tuple[Array, Array]:
            expected = self.expected(tile)
            ours = np.rint(expected.values) if self.tone else expected.values
            return ours, ~self.span(expected, effects).holds(theirs[tile.slices])

        self.fit_tone()
        return tally(theirs, self._interior(), mismatches)

    def differences_as_written(self) -> Differences | None:
        """For a lossy file or a grid: against our own picture, encoded and decoded. None if the sizes differ."""
        assert self.picture is not None
        whole, encoded = Tile.whole(self.shape), io.BytesIO()
        out = self.expectation.stages[-1][whole.slices]
        pixels = self.picture.tone.fitted(out).pixels(out.copy(), whole).astype(self.picture.tone.dtype)
        self.picture.encode(encoded, self.picture.arrange(pixels.transpose(INTERLEAVED))[0])
        encoded.seek(0)
        ours, theirs = _as_planes(read_picture(encoded, self.file.format).array), _as_planes(self.file.array)

        def mismatches(tile: Tile) -> tuple[Array, Array]:
            distance = np.abs(np.subtract(ours[tile.slices], theirs[tile.slices], dtype=np.float64))
            return ours[tile.slices], distance > (self.expectation.tolerance.atol or 0)

        return tally(theirs, Tile.whole(theirs.shape), mismatches) if ours.shape == theirs.shape else None

    def _read_as(self, axes: str) -> Array | None:
        """Their values as (N, C, H, W), if they hold the `axes` in that order, some of them perhaps merged."""
        values, wanted = self.file.array, notation.arrange(self.shape, axes)
        if values.size != prod(wanted) or not set(accumulate(values.shape, mul)) <= {1, *accumulate(wanted, mul)}:
            return None
        return reorder(values.reshape(wanted), axes, "nchw")

    def _interior(self) -> Tile:
        """The outputs that no padding reaches."""
        rows, columns = map(range, self.problem.chain.input.shape[2:])
        for step in self.problem.chain.steps:
            rows, columns = step.plan.rows.outputs_within(rows), step.plan.columns.outputs_within(columns)
        return Tile.whole(self.shape)._replace(rows=rows, columns=columns)


def _computed_in(file: Tensor) -> np.dtype | None:
    """Text does not say what it was computed in, and float16 is a cause to name, not a tolerance to grant."""
    if file.array.dtype.kind != "f":
        return None
    return FLOAT32 if file.format == "text" else precision(file.array.dtype)


def _as_planes(picture: Array) -> Array:
    return Frame("nhwc", picture.ndim).to_engine(picture)

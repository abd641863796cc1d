"""Holding someone else's result against ours, a tile at a time."""

import io
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from operator import mul

import numpy as np

from convcli import notation
from convcli.analysis.differences import Differences, tally
from convcli.analysis.effects import Effect, Span
from convcli.analysis.problem import Problem
from convcli.analysis.tolerance import Expectation, Expected, Tolerance
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile
from convcli.formats.pictures.reading import read_picture
from convcli.formats.pictures.writing import PictureFile
from convcli.formats.tensor import Tensor
from convcli.formats.writing import PictureStyle
from convcli.geometry import Shape
from convcli.layers.frames import Frame, reorder


def arranged(theirs: Array, shape: Shape, axes: str) -> Array | None:
    """`theirs` as (N, C, H, W) of `shape`, if it holds the `axes` in that order, some of them perhaps merged."""
    wanted = notation.arrange(shape, axes)
    if theirs.size != prod(shape) or not set(accumulate(theirs.shape, mul)) <= {1, *accumulate(wanted, mul)}:
        return None
    return reorder(theirs.reshape(wanted), axes, "nchw")


def as_planes(picture: Array) -> Array:
    return Frame("nhwc", picture.ndim).to_engine(picture)


class Trial:
    """One problem's result, in the form that their file has: values, or the pixels that we would write."""

    def __init__(self, problem: Problem, theirs: Tensor, tolerance: Tolerance, style: PictureStyle) -> None:
        self.problem, self.shape, self.file = problem, problem.chain.output.shape, theirs
        self.picture = PictureFile(problem.chain, problem.tensor, theirs.format, style) if theirs.picture else None
        self.tone = self.picture.tone if self.picture and self.picture.tone.rule != "exact" else None
        self.expectation = Expectation(problem, tolerance)

    @property
    def theirs(self) -> Array | None:
        """Their values as (N, C, H, W), if they have our shape."""
        if self.picture is None:
            return arranged(self.file.array, self.shape, self.problem.output_frame.layout)
        planes = as_planes(self.file.array)
        return planes if planes.shape == self.shape else None

    @property
    def needs_whole_result(self) -> bool:
        return self.tone is not None and self.tone.rule == "stretch" and self.tone.high <= self.tone.low

    def fit_tone(self) -> None:
        if self.tone:
            self.tone = self.tone.fitted(self.expectation.stages[-1])

    def expected(self, region: Tile) -> Expected:
        found = self.expectation.at(region)
        if self.tone is None or self.needs_whole_result:
            return found
        levels = self.tone.levels(found.values.astype(np.float64))
        gain = np.iinfo(self.tone.dtype).max / ((self.tone.high - self.tone.low) or 1)
        return Expected(levels, found.slack * gain + 1e-4)

    def span(self, expected: Expected, effects: Sequence[Effect] = ()) -> Span:
        span = Span.of(expected)
        for effect in effects:
            span = effect.apply(span)
        return span.mapped(np.rint) if self.tone and not span.modulus else span

    def differences(self, theirs: Array, effects: Sequence[Effect] = ()) -> Differences:
        self.fit_tone()

        def mismatches(tile: Tile) -> tuple[Array, Array]:
            expected = self.expected(tile)
            ours = np.rint(expected.values) if self.tone else expected.values
            return ours, ~self.span(expected, effects).holds(theirs[tile.slices])

        return tally(theirs, self._interior(), mismatches)

    def differences_as_written(self) -> Differences | None:
        """For a lossy file or a grid: against our own picture, encoded and decoded. None if the sizes differ."""
        assert self.picture is not None
        out = self.expectation.stages[-1][Tile.whole(self.shape).slices]
        pixels = (
            self.picture.tone.fitted(out).pixels(out.copy(), Tile.whole(self.shape)).astype(self.picture.tone.dtype)
        )
        self.picture.encode(encoded := io.BytesIO(), self.picture.arrange(pixels.transpose(0, 2, 3, 1))[0])
        encoded.seek(0)
        ours, theirs = as_planes(read_picture(encoded, self.file.format).array), as_planes(self.file.array)
        if ours.shape != theirs.shape:
            return None
        slack = self.expectation.tolerance.atol or 0
        return tally(
            theirs,
            Tile.whole(theirs.shape),
            lambda tile: (ours[tile.slices], np.abs(ours[tile.slices] - theirs[tile.slices].astype(int)) > slack),
        )

    def _interior(self) -> Tile:
        """The outputs that no padding reaches."""
        inner = [range(size) for size in self.problem.chain.input.shape[2:]]
        for step in self.problem.chain.steps:
            inner = [
                range(
                    -(-(cells.start + axis.before) // axis.stride),
                    (cells.stop + axis.before - axis.span) // axis.stride + 1,
                )
                for cells, axis in zip(inner, step.plan, strict=True)
            ]
        return Tile(*Tile.whole(self.shape)[:2], *inner)

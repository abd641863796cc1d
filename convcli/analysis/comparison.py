"""Holding someone else's result against ours, a tile at a time."""

import io
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from convcli import notation
from convcli.analysis.differences import Differences, gap, tally
from convcli.analysis.effects.effect import Effect, Span
from convcli.analysis.problem import Problem
from convcli.analysis.reference import Reference
from convcli.analysis.tolerance import Arithmetic, Expected, finite_size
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

    def __init__(self, setting: Setting, file: Tensor, **arithmetic: Any) -> None:
        """The keywords are those of `Arithmetic`."""
        problem, style, self.rtol, self.atol = self.setting = setting
        self.problem, self.shape, self.file = problem, problem.chain.output.shape, file
        self.picture = PictureFile(problem.chain, problem.tensor, file.format, style) if file.picture else None
        self.tone = self.picture.tone if self.picture and self.picture.tone.rule != "exact" else None
        self.result = problem.chain.lazily(problem.x)[-1]
        dtype = _coarsest_type(problem, file)
        self.epsilon = 0.0 if dtype is None else float(np.finfo(dtype).eps)
        self.reference = None
        if dtype is not None and self.rtol is None and self.atol is None:
            self.reference = Reference(problem, Arithmetic(dtype, **arithmetic))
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
        ours = self.result[region.slices][:, colours].ravel().astype(float)
        pixels, line = theirs[region.slices][:, colours].ravel(), np.stack([ours, np.ones_like(ours)], axis=1)
        return bool(np.isfinite(ours).all() and np.abs(line @ np.linalg.lstsq(line, pixels)[0] - pixels).max() <= 1.5)

    def fit_tone(self) -> None:
        if self.tone:
            self.tone = self.tone.fitted(self.result)

    def probe(self, region: Tile) -> Expected:
        if region not in self._probed:
            self._probed[region] = self._expected(region)(region)
        return self._probed[region]

    def span(self, expected: Expected, effects: Sequence[Effect] = ()) -> Span:
        span = Span.of(expected)
        for effect in effects:
            span = effect.apply(span)
        return span.mapped(np.rint) if self.tone else span

    def differences(self, theirs: Array, effects: Sequence[Effect] = ()) -> Differences:
        def compare(tile: Tile) -> tuple[Array, Array, Array]:
            found = expected(tile)
            span = self.span(found, effects)
            if self.tone:
                found = Expected(np.rint(found.values), span.low, span.high, slack=span.slack)
            return found.values, found.tolerance, ~span.holds(theirs[tile.slices])

        self.fit_tone()
        expected = self._expected(Tile.whole(self.shape))
        return tally(theirs, self._interior(), compare)

    def differences_as_written(self) -> Differences | None:
        """For a lossy file or a grid: against our own picture, encoded and decoded. None if the sizes differ."""
        assert self.picture is not None
        whole, encoded = Tile.whole(self.shape), io.BytesIO()
        out = self.result[whole.slices]
        pixels = self.picture.tone.fitted(out).pixels(out.copy(), whole).astype(self.picture.tone.dtype)
        self.picture.encode(encoded, self.picture.arrange(pixels.transpose(INTERLEAVED))[0])
        encoded.seek(0)
        ours, theirs = _as_planes(read_picture(encoded, self.file.format).array), _as_planes(self.file.array)

        def compare(tile: Tile) -> tuple[Array, Array, Array]:
            allowed = np.full(tile.shape, self.atol or 0.0)
            return ours[tile.slices], allowed, np.abs(gap(ours[tile.slices], theirs[tile.slices])) > allowed

        return tally(theirs, Tile.whole(theirs.shape), compare) if ours.shape == theirs.shape else None

    def _expected(self, region: Tile) -> Callable[[Tile], Expected]:
        as_values = self.reference.within(region) if self.reference else self._as_computed
        return lambda tile: self._as_levels(as_values(tile))

    def _as_computed(self, tile: Tile) -> Expected:
        values = self.result[tile.slices]
        slack = (self.atol or 0) + (self.rtol * finite_size(values) if self.rtol else 0)
        return Expected(values, values, values, slack=slack)

    def _as_levels(self, found: Expected) -> Expected:
        if self.tone is None:
            return found
        ends = found.values, found.low - found.slack, found.high + found.slack
        levels = [self.tone.levels(np.array(each, np.float64)) for each in ends]
        ties = 4e-7 * np.iinfo(self.tone.dtype).max
        return Expected(levels[0], np.minimum.reduce(levels) - ties, np.maximum.reduce(levels) + ties)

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


def _coarsest_type(problem: Problem, file: Tensor) -> np.dtype | None:
    """The float type whose rounding is allowed for, or None if both sides work in whole numbers."""
    types = [precision(step.output.dtype) for step in problem.chain.steps if step.output.dtype.kind == "f"]
    types += [step.types.work for step in problem.chain.steps if not step.types.exact]
    if file.array.dtype.kind == "f":
        # Plain text does not say what it was computed in, and float16 is a cause to name, not a tolerance to grant.
        types.append(FLOAT32 if file.format == "text" and not file.stated_type else precision(file.array.dtype))
    return min(types, key=lambda dtype: dtype.itemsize, default=None)


def _as_planes(picture: Array) -> Array:
    return Frame("nhwc", picture.ndim).to_engine(picture)

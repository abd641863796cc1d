"""A whole chain in float64, with the interval in which each correct value lies."""

from collections.abc import Callable

import numpy as np

from convcli.analysis.problem import Problem
from convcli.analysis.tolerance import Arithmetic, Expected, Rounding, finite_size
from convcli.engine import workers
from convcli.engine.arrays import Array, Computed, Readable, Scratch, memory_order, ordered
from convcli.engine.tiles import PLANAR, Index, Tile, Tiling, block
from convcli.formats.outbox import anywhere
from convcli.geometry import Shape, as_slice
from convcli.layers.numbers import FLOAT64
from convcli.layers.step import Step

# A layer's mean uncertainty, as a share of its mean value. Deep chains would pass any share, and then any file.
_MOST_UNCERTAINTY = 2**-9


class Reference:
    def __init__(self, problem: Problem, arithmetic: Arithmetic) -> None:
        self.problem, self.arithmetic = problem, arithmetic
        self.layers = [Rounding(step, arithmetic) for step in problem.chain.steps]

    def within(self, region: Tile) -> Callable[[Tile], Expected]:
        """What is expected for each tile of `region`. Only the last layer's input is held, as far as it is needed."""
        x, radius = self._input()
        *inner, last = self.layers
        most = _MOST_UNCERTAINTY
        for layer, needed in zip(inner, _regions(self.problem.chain.steps, region), strict=False):
            x, radius, most = _whole_layer(layer, x, radius, needed, most)
        return lambda tile: last.finished(last.sums(x, radius, tile))

    def _input(self) -> tuple[Readable, Readable | None]:
        x, scaling = self.problem.x, self.problem.reading.scaling
        if scaling is None:
            return x, None
        x = scaling.apply(self.problem.unscaled, self.problem.chain.input.colours, FLOAT64)
        cancelled = np.abs(scaling.mean).max() / np.abs(scaling.std).min()
        share = 4 * float(np.finfo(self.arithmetic.dtype).eps)
        return x, Computed(x.shape, FLOAT64, x.order, lambda index: share * (finite_size(x[index]) + cancelled))


def tiles_of(region: Tile) -> Tiling:
    """Small enough for the many float64 arrays that go into each value."""
    return Tiling(region, block(region.shape, 2**17, PLANAR, (1, region.shape[1], 64, 1)))


def _regions(steps: list[Step], last: Tile) -> list[Tile]:
    """The part of each step's output that the `last` one depends on."""
    regions = [last]
    for step in reversed(steps[1:]):
        mode, after = step.layer.window.border.mode, regions[-1]
        rows, columns = (axis.sources(outputs, mode) for axis, outputs in zip(step.plan, after[2:], strict=True))
        regions.append(Tile(after.images, range(step.input.shape[1]), rows, columns))
    return regions[::-1]


def _whole_layer(
    layer: Rounding, x: Readable, radius: Readable | None, region: Tile, most: float
) -> tuple[Readable, Readable, float]:
    """The layer's values, how far each may be off, and the most uncertainty that is granted from here on."""
    values, radii = (ordered(region.shape, FLOAT64, memory_order(x), anywhere) for _ in range(2))
    totals: list[list[float]] = []

    def work(tile: Tile, scratch: Scratch) -> list[float]:
        sums = layer.sums(x, radius, tile)
        found, place = layer.finished(sums), tile.within(region)
        values[place], radii[place] = found.values, found.tolerance
        return [float(finite_size(each).mean()) for each in (sums.values, sums.rounding, found.values, radii[place])]

    workers.run(tiles_of(region), work, totals.append, worker_bytes=2**25)
    sums, rounding, size, uncertainty = np.mean(totals, 0).tolist()
    result = layer.step.output.dtype
    if result.kind != "f" and not layer.step.types.exact:
        radii *= 2  # A value that rounds the other way is off by all of its radius, where others are by a small part.
        most = max(most, 2 / size) if size else np.inf
    elif result.kind == "f":
        most = max(most, 8 * float(np.finfo(result).eps))
    if rounding > most * sums / 4:  # These sums cancel, so what is left of them really is that uncertain.
        most = 4 * rounding / sums if sums else np.inf
    if size and uncertainty > most * size:
        radii *= most * size / uncertainty
    shape = layer.step.output.shape
    return _placed(values, region, shape), _placed(radii, region, shape), most


def _placed(values: Array, region: Tile, shape: Shape) -> Readable:
    """An array of `shape`, of which only `region` may be read."""

    def read(index: Index) -> Array:
        wanted = (range(size)[part] for size, part in zip(shape, index, strict=True))
        moved = (
            range(part.start - held.start, part.stop - held.start, part.step)
            for part, held in zip(wanted, region, strict=True)
        )
        return values[tuple(map(as_slice, moved))]

    return values if values.shape == shape else Computed(shape, values.dtype, memory_order(values), read)

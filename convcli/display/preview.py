"""A tensor at a glance: its range, and a small picture of it."""

import numpy as np

from convcli import notation
from convcli.analysis.problem import Problem
from convcli.display.document import Preview, Section, figure
from convcli.engine.arrays import Array, Computed, Extent, extent, memory_order, type_extent
from convcli.engine.tiles import Tile
from convcli.layers.pooling import Pool

_MOST_ROWS = 48


def describe_range(values: Array, finite_extent: Extent) -> str:
    low, high = finite_extent
    finite = values.dtype.kind != "f" or bool(np.isfinite([values.min(), values.max()]).all())
    return f"{figure(low)} to {figure(high)}" + ("" if finite else ", and some values are NaN or infinite")


def preview(problem: Problem) -> Section:
    x, signal = problem.x, problem.chain.input
    height, width = x.shape[2:]

    def pixels(room: int) -> list[list[tuple[int, int, int]]]:
        shrink = max(-(-width // room), -(-height // _MOST_ROWS))
        first = Computed((1, *x.shape[1:]), x.dtype, memory_order(x), x.__getitem__)
        block = (min(shrink, height), min(shrink, width))
        small = Pool(block, notation.window(block, ceil=True), average=True).bind(signal._replace(shape=first.shape))
        values = np.nan_to_num(
            small.forward(first, Tile.whole(small.output.shape))[0].astype(float), posinf=0, neginf=0
        )
        colours = values[: 3 if signal.colours == 3 else 1]
        low, high = type_extent(x.dtype) if x.dtype.kind == "u" and problem.tensor.picture else extent(colours)
        levels = (colours - low) / ((high - low) or 1)
        if signal.opaque:
            levels = 0.5 + (levels - 0.5) * values[-1] / signal.opaque
        rgb = np.broadcast_to(np.rint(255 * levels.clip(0, 1)).astype(int), (3, *levels.shape[1:])).transpose(1, 2, 0)
        return [[(red, green, blue) for red, green, blue in row] for row in rgb.tolist()]

    parts = (["image 0"] if x.shape[0] > 1 else []) + (["channel 0"] if signal.colours not in (1, 3) else [])
    return Section("preview", ", ".join(parts), figure=Preview(pixels))

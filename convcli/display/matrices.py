"""Tensors and unfolded windows as labelled matrices."""

from collections.abc import Callable
from functools import partial

from convcli.analysis.cells import position_of
from convcli.display.document import Cell, Mark, Matrix, Section
from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.source import Source
from convcli.engine.tiles import Tile
from convcli.geometry import Plan

_SMALL_SIDE = 8


def value_at(x: Readable, *index: int) -> float:
    return x[tuple(slice(place, place + 1) for place in index)].item()


def of_array(values: Array, title: str = "", mark: Callable[[int, int], Mark] = lambda row, column: "") -> Matrix:
    return Matrix(
        (values.shape[0], values.shape[1]), lambda row, column: (values[row, column].item(), mark(row, column)), title
    )


def planes(title: str, note: str, x: Readable, source: Source | None = None, first: str = "image") -> Section:
    """The first image's channels: up to four if they are small, and else one. A `source` adds its padding."""
    images, channels, height, width = x.shape
    top, bottom, left, right = source.plan.pad if source else (0, 0, 0, 0)
    shape = (top + height + bottom, left + width + right)
    shown = min(channels, 4 if max(shape) <= _SMALL_SIDE else 1)

    def cell(channel: int, row: int, column: int) -> Cell:
        return (
            _input_cell(source, 0, channel, row - top, column - left)
            if source
            else (value_at(x, 0, channel, row, column), "")
        )

    matrices = [
        Matrix(
            shape,
            partial(cell, channel),
            f"channel {channel}" if channels > 1 else "",
            "",
            lambda row: str(row - top),
            lambda column: str(column - left),
        )
        for channel in range(shown)
    ]
    left_out = ([f"{first} 0 of {images}"] if images > 1 else []) + (
        [f"{shown} of {channels} channels"] if shown < channels else []
    )
    return Section(title, note + (f"; showing {', '.join(left_out)}" if left_out else ""), matrices=matrices)


def by_position(
    plan: Plan, images: int, columns: int, cell: Callable[[int, int], Cell], label: Callable[[int], str]
) -> Matrix:
    """A matrix with a row per output position."""
    rows = images * plan.rows.outputs * plan.columns.outputs
    return Matrix(
        (rows, columns), cell, "", "n,oh,ow" if images > 1 else "oh,ow", partial(position_label, plan, images), label
    )


def position_label(plan: Plan, images: int, row: int) -> str:
    position = position_of(row, plan, 1)
    return (f"{position.images[0]}," if images > 1 else "") + f"{position.rows[0]},{position.columns[0]}"


def tap_label(plan: Plan, channels: int, joint: str, column: int) -> str:
    channel, tap = divmod(column, plan.taps)
    return (f"c{channel}{joint}" if channels > 1 else "") + "{},{}".format(*divmod(tap, plan.columns.kernel))


def window_cell(source: Source, row: int, column: int) -> Cell:
    """One cell of `col`."""
    plan = source.plan
    position, (channel, tap) = position_of(row, plan, 1), divmod(column, plan.taps)
    down, across = divmod(tap, plan.columns.kernel)
    cell = plan.rows.window(position.rows[0])[down], plan.columns.window(position.columns[0])[across]
    return _input_cell(source, position.images[0], channel, *cell)


def col_matrix(source: Source, channels: int) -> Matrix:
    """`col`, for the first `channels` channels."""
    plan, labelled = source.plan, source.x.shape[1]
    return by_position(
        plan,
        source.x.shape[0],
        channels * plan.taps,
        partial(window_cell, source),
        partial(tap_label, plan, labelled, "\n"),
    )


def col_section(source: Source, channels: int) -> Section:
    col = col_matrix(source, channels)
    return Section("col", f"{col.shape}: one row per output position, holding its window", matrices=[col])


def is_padding(plan: Plan, row: int, column: int) -> bool:
    return not (0 <= row < plan.rows.length and 0 <= column < plan.columns.length)


def _input_cell(source: Source, image: int, channel: int, row: int, column: int) -> Cell:
    cell = Tile.at(image, 0, row, column)._replace(channels=range(channel, channel + 1))
    return source.read(cell, Scratch()).item(), "padding" if is_padding(source.plan, row, column) else ""

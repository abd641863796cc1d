"""Tensors, matrices and kernels as labelled tables."""

from collections.abc import Callable
from functools import partial
from math import prod

from convcli.display.document import Listing, Matrix, Section, figure
from convcli.engine.arrays import Readable
from convcli.engine.patches import PaddedInput
from convcli.explain.matrices import Cell, Grid, padded_value_at, unravel, value_at
from convcli.geometry import Shape, WindowGeometry
from convcli.layers.kernels import PURPOSES
from convcli.layers.weights import Weights
from convcli.layout import window_letters
from convcli.notation import commas

Label = Callable[[int], str]
"""It names a row or a column, given its number."""

_SMALL_SIDE = 8
_SMALL_PLANES_SHOWN = 4


def planes(title: str, note: str, x: Readable, source: PaddedInput | None = None, first: str = "image") -> Section:
    """Show the first image of a tensor: up to four planes if they are small, and else one.

    A `source` adds its padding. `first` says what the first axis counts.
    """
    rank = len(x.shape) - 2
    pad = source.geometry.pad if source else (0, 0) * rank
    sides = [range(-pad[2 * axis], length + pad[2 * axis + 1]) for axis, length in enumerate(x.shape[2:])]
    # A table shows the last two axes. The axes before them are the images, the channels and the depth, if any are left.
    *outer_axes, rows, columns = [range(x.shape[0]), range(x.shape[1]), *sides]
    plane_counts = tuple(len(axis) for axis in outer_axes[1:])
    count = prod(plane_counts)
    is_small = max(len(rows), len(columns)) <= _SMALL_SIDE
    shown = min(count, _SMALL_PLANES_SHOWN if is_small else 1)

    def cell(plane: Shape, row: int, column: int) -> Cell:
        index = (*plane, rows[row], columns[column])
        return padded_value_at(source, index) if source else value_at(x, index)

    def row_label(row: int) -> str:
        return f"c{row}" if rank == 1 else str(rows[row])

    def column_label(column: int) -> str:
        return str(columns[column])

    tables = []
    for number in range(shown):
        places = unravel(number, plane_counts) if outer_axes else ()
        plane = tuple(axis[place] for axis, place in zip(outer_axes, places, strict=True))
        named_places = zip(("channel", "depth"), plane[1:], plane_counts, strict=False)
        plane_title = ", ".join(f"{name} {place}" for name, place, length in named_places if length > 1)
        tables.append(Matrix((len(rows), len(columns)), partial(cell, plane), plane_title, "", row_label, column_label))

    selection = []
    if outer_axes and x.shape[0] > 1:
        selection.append(f"{first} 0 of {x.shape[0]}")
    if shown < count:
        selection.append(f"{shown} of {count} {'channels' if rank == 2 else 'planes'}")
    if selection:
        note += f"; showing {', '.join(selection)}"
    return Section(title, note, matrices=tables)


def by_position(grid: Grid, images: int, positions: Shape, column_label: Label, prefix: str = "o") -> Matrix:
    """Label a matrix that has a row for each image and position. With the `prefix` "o", the axes are "oh" and "ow"."""
    axis_names = ["n", *(prefix + letter for letter in window_letters(len(positions)))]
    first_axis = 1 if images == 1 and positions else 0  # A single image is not named.

    def row_label(row: int) -> str:
        return commas(unravel(row, positions)[first_axis:])

    return Matrix(*grid, "", ",".join(axis_names[first_axis:]), row_label, column_label)


def numbered(letter: str) -> Label:
    """Make labels such as "f0", "f1" and "f2"."""
    return lambda number: f"{letter}{number}"


def tap_labels(geometry: WindowGeometry, channels: int, separator: str, letter: str = "c") -> Label:
    """Make labels such as "c1 0,2" for the columns of `col`. A single channel is not named."""

    def label(column: int) -> str:
        channel, *tap = unravel(column, geometry.size)
        if not geometry:
            return f"{letter}{channel}"
        return f"{letter}{channel}{separator}{commas(tap)}" if channels > 1 else commas(tap)

    return label


def col_matrix(grid: Grid, geometry: WindowGeometry, input_shape: Shape) -> Matrix:
    """Label `col` or `dcol`."""
    images, channels = input_shape[:2]
    return by_position(grid, images, geometry.outputs, tap_labels(geometry, channels, "\n"))


def col_section(grid: Grid, geometry: WindowGeometry, shape: Shape) -> Section:
    """Show the `col` of an input that has this `shape`."""
    note = f"{grid.shape}: one row per output position, holding its window"
    return Section("col", note, matrices=[col_matrix(grid, geometry, shape)])


def listing() -> Section:
    """List the named kernels."""
    return Section(listing=Listing(["name", "what it does"], list(PURPOSES.items()), left_aligned=2))


def weights_section(name: str, weights: Weights) -> Section:
    """Show one kernel's weights, with their sum."""
    note = f"{weights.values.shape}, sum {figure(round(weights.values.sum().item(), 12))}"
    return planes(name, note, weights.standard, first="filter")

"""Tensors, matrices and kernels as labelled tables."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from convcli.display.document import Highlight, Listing, Matrix, Section, figure
from convcli.display.palette import Role
from convcli.engine.arrays import Readable
from convcli.engine.patches import PaddedInput
from convcli.explain.matrices import Cell, Grid, padded_value_at, unravel, value_at
from convcli.geometry import Shape, WindowGeometry
from convcli.layers.kernels import PURPOSES
from convcli.layers.weights import Weights
from convcli.layout import window_letters
from convcli.notation import commas

SMALL_SIDE = 8
PLANES_SHOWN = 4
_LETTER_NOUNS = {"c": "channel", "f": "filter"}
_PLACE_NOUNS = {1: "position", 2: "row and column", 3: "depth, row and column"}


class Labels(NamedTuple):
    """The labels of a matrix's rows or columns."""

    of: Callable[[int], str]
    """It names a row or a column, given its number."""
    legend: Sequence[str] = ()
    """What the labels mean."""


def planes(
    title: str,
    note: str,
    x: Readable,
    source: PaddedInput | None = None,
    *,
    first: str = "image",
    role: Role = "",
    marked: Sequence[range] = (),
    max_planes: int = PLANES_SHOWN,
) -> Section:
    """Show the first image of a tensor: up to `max_planes` planes if they are small, and else one.

    A `source` adds its padding. `first` says what the first axis counts. `marked` has the channels, and then the cells
    along each further axis, that are highlighted.
    """
    rank = len(x.shape) - 2
    pad = source.geometry.pad if source else (0, 0) * rank
    sides = [range(-pad[2 * axis], length + pad[2 * axis + 1]) for axis, length in enumerate(x.shape[2:])]
    # A table shows the last two axes. The axes before them are the images, the channels and the depth, if any are left.
    *outer_axes, rows, columns = [range(x.shape[0]), range(x.shape[1]), *sides]
    has_several = [len(axis) > 1 for axis in outer_axes[1:]]
    count = prod(len(axis) for axis in outer_axes[1:])
    if marked and rank == 3 and count > max_planes:
        outer_axes[2] = _overlap(marked[1], outer_axes[2]) or outer_axes[2]
    plane_counts = tuple(len(axis) for axis in outer_axes[1:])
    is_small = max(len(rows), len(columns)) <= SMALL_SIDE
    shown = min(prod(plane_counts), max_planes if is_small else 1)

    def cell(plane: Shape, row: int, column: int) -> Cell:
        index = (*plane, rows[row], columns[column])
        return padded_value_at(source, index) if source else value_at(x, index)

    def highlight(plane: Shape) -> Highlight | None:
        if not marked:
            return None
        is_marked = all(place in cells for place, cells in zip(plane[1:], marked, strict=False))
        return Highlight(_indices(marked[-2], rows), _indices(marked[-1], columns), is_marked)

    row_labels = numbered("c") if rank == 1 else Labels(lambda row: str(rows[row]))
    column_labels = Labels(lambda column: str(columns[column]))
    tables = []
    for number in range(shown):
        places = unravel(number, plane_counts) if outer_axes else ()
        plane = tuple(axis[place] for axis, place in zip(outer_axes, places, strict=True))
        named_places = zip(("channel", "depth"), plane[1:], has_several, strict=False)
        plane_title = ", ".join(f"{name} {place}" for name, place, is_named in named_places if is_named)
        table = labelled(Grid((len(rows), len(columns)), partial(cell, plane)), "", row_labels, column_labels)
        tables.append(table._replace(title=plane_title, role=role, highlight=highlight(plane)))

    selection = []
    if outer_axes and x.shape[0] > 1:
        selection.append(f"{first} 0 of {x.shape[0]}")
    if shown < count:
        selection.append(f"{shown} of {count} {'channels' if rank == 2 else 'planes'}")
    if selection:
        note += f"; showing {', '.join(selection)}"
    return Section(title, note, matrices=tables)


def labelled(grid: Grid, corner: str, rows: Labels, columns: Labels) -> Matrix:
    return Matrix(*grid, "", corner, rows.of, columns.of, legend=[*rows.legend, *columns.legend])


def by_position(grid: Grid, images: int, positions: Shape, columns: Labels, of_input: bool = False) -> Matrix:
    """Label a matrix that has a row for each image and each position in the output, or else in the input."""
    axis_names = _axis_names("" if of_input else "o", len(positions))
    corner = [axis_names] if positions else []
    legend = []
    has_image = images > 1 or not positions
    if has_image:
        corner.insert(0, "n")
        legend.append("n is the number of the image.")
    if positions:
        legend.append(f"{axis_names} is the {_PLACE_NOUNS[len(positions)]} in the {'input' if of_input else 'output'}.")

    def row_label(row: int) -> str:
        image, *position = unravel(row, positions)
        return commas([image, *position] if has_image else position)

    return labelled(grid, ",".join(corner), Labels(row_label, legend), columns)


def numbered(letter: str) -> Labels:
    """Make labels such as "f0", "f1" and "f2"."""
    return Labels(lambda number: f"{letter}{number}", [f"{letter}0 is {_LETTER_NOUNS[letter]} 0."])


def tap_labels(geometry: WindowGeometry, channels: int, separator: str, letter: str = "c") -> Labels:
    """Make labels such as "c1 0,2" for the columns of `col`. A single channel is not named."""
    channel_labels = numbered(letter)
    if not geometry:
        return channel_labels

    def label(column: int) -> str:
        channel, *tap = unravel(column, geometry.size)
        return f"{channel_labels.of(channel)}{separator}{commas(tap)}" if channels > 1 else commas(tap)

    rank = len(geometry)
    legend = [f"{tap_axes(geometry)}, such as {commas([0] * rank)}, is the {_PLACE_NOUNS[rank]} inside a window."]
    return Labels(label, [*legend, *channel_labels.legend] if channels > 1 else legend)


def tap_axes(geometry: WindowGeometry) -> str:
    """Name the axes of a window, as in "fh,fw"."""
    return _axis_names("f", len(geometry))


def col_matrix(grid: Grid, geometry: WindowGeometry, images: int) -> Matrix:
    """Label `col` or `dcol`."""
    channels = grid.shape[1] // geometry.taps
    return by_position(grid, images, geometry.outputs, tap_labels(geometry, channels, "\n"))


def col_section(grid: Grid, geometry: WindowGeometry, shape: Shape, highlight: Highlight | None = None) -> Section:
    """Show the `col` of an input that has this `shape`."""
    note = f"{grid.shape}: one row per output position, holding its window"
    matrix = col_matrix(grid, geometry, shape[0])._replace(role="input", highlight=highlight)
    return Section("col", note, matrices=[matrix])


def listing() -> Section:
    """List the named kernels."""
    return Section(listing=Listing(["name", "what it does"], list(PURPOSES.items()), left_aligned=2, is_prose=True))


def weights_section(name: str, weights: Weights) -> Section:
    """Show one kernel's weights, with their sum."""
    note = f"{weights.values.shape}, sum {figure(round(weights.values.sum().item(), 12))}"
    return planes(name, note, weights.standard, first="filter")


def _axis_names(prefix: str, rank: int) -> str:
    return ",".join(prefix + letter for letter in window_letters(rank))


def _overlap(cells: range, side: range) -> range:
    return cells[bisect_left(cells, side.start) : bisect_left(cells, side.stop)]


def _indices(cells: range, side: range) -> range:
    """Find the rows, or the columns, in which a table of this `side` has these cells."""
    shown = _overlap(cells, side)
    return range(shown.start - side.start, shown.stop - side.start, shown.step)

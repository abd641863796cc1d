"""Labels for tensors and for the matrices of a trace."""

from collections.abc import Callable
from functools import partial
from math import prod

from convcli.display.document import Listing, Matrix, Section, figure
from convcli.engine.arrays import Readable
from convcli.engine.patches import PaddedInput
from convcli.explain import matrices
from convcli.explain.matrices import Cell, Grid, place_of
from convcli.geometry import Shape, WindowGeometry
from convcli.layers.kernels import PURPOSES
from convcli.layers.weights import Weights
from convcli.layout import window_letters
from convcli.notation import commas

_SMALL_SIDE = 8


def planes(title: str, note: str, x: Readable, source: PaddedInput | None = None, first: str = "image") -> Section:
    """The first image's planes: up to four if they are small, and else one. A `source` adds its padding."""
    pad = source.geometry.pad if source else (0, 0) * (len(x.shape) - 2)
    sides = [range(-pad[2 * axis], length + pad[2 * axis + 1]) for axis, length in enumerate(x.shape[2:])]
    axes = [range(x.shape[0]), range(x.shape[1]), *sides]
    *outer, rows, columns = axes
    count = prod(map(len, outer[1:]))
    shown = min(count, 4 if max(len(rows), len(columns)) <= _SMALL_SIDE else 1)

    def cell(plane: Shape, row: int, column: int) -> Cell:
        index = (*plane, rows[row], columns[column])
        return matrices.padded_value_at(source, index) if source else matrices.value_at(x, index)

    def row_label(row: int) -> str:
        return f"c{row}" if len(sides) == 1 else str(rows[row])

    tables = []
    for number in range(shown):
        places = place_of(number, tuple(map(len, outer[1:]))) if outer else ()
        plane = tuple(axis[place] for axis, place in zip(outer, places, strict=True))
        names = [
            f"{name} {place}"
            for name, place, axis in zip(("channel", "depth"), plane[1:], outer[1:], strict=False)
            if len(axis) > 1
        ]
        shape = (len(rows), len(columns))
        tables.append(
            Matrix(shape, partial(cell, plane), ", ".join(names), "", row_label, lambda column: str(columns[column]))
        )
    left_out = [f"{first} 0 of {x.shape[0]}"] if outer and x.shape[0] > 1 else []
    left_out += [f"{shown} of {count} {'channels' if len(sides) == 2 else 'planes'}"] if shown < count else []
    return Section(title, note + (f"; showing {', '.join(left_out)}" if left_out else ""), matrices=tables)


def by_position(grid: Grid, images: int, positions: Shape, label: Callable[[int], str], prefix: str = "o") -> Matrix:
    """For a matrix with a row per image and position."""
    first = 0 if images > 1 or not positions else 1
    corner = ["n", *(prefix + letter for letter in window_letters(len(positions)))][first:]
    return Matrix(*grid, "", ",".join(corner), lambda row: commas(place_of(row, positions)[first:]), label)


def tap_labels(geometry: WindowGeometry, channels: int, joint: str, letter: str = "c") -> Callable[[int], str]:
    def label(column: int) -> str:
        channel, *taps = place_of(column, geometry.size)
        return joint.join([f"{letter}{channel}"] * (channels > 1 or not geometry) + [commas(taps)] * bool(geometry))

    return label


def col_matrix(grid: Grid, geometry: WindowGeometry, shape: Shape) -> Matrix:
    """`shape` is the input's."""
    return by_position(grid, shape[0], geometry.outputs, tap_labels(geometry, shape[1], "\n"))


def col_section(grid: Grid, geometry: WindowGeometry, shape: Shape) -> Section:
    note = f"{grid.shape}: one row per output position, holding its window"
    return Section("col", note, matrices=[col_matrix(grid, geometry, shape)])


# The list of named kernels, and one kernel's weights.


def listing() -> Section:
    return Section(listing=Listing(["name", "what it does"], list(PURPOSES.items()), left_aligned=2))


def weights_section(name: str, weights: Weights) -> Section:
    note = f"{weights.values.shape}, sum {figure(round(weights.values.sum().item(), 12))}"
    return planes(name, note, weights.standard, first="filter")

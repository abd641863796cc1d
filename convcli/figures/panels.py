"""Tensors and matrices as panels, cut down to an excerpt.

A tensor's planes stand one below another, so that each channel of the input lines up with that of the kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from math import inf, prod

import numpy as np

from convcli.engine.arrays import Readable
from convcli.engine.patches import PaddedInput
from convcli.explain.excerpt import Excerpt
from convcli.explain.matrices import as_applied, is_padding, padded_value_at, value_at
from convcli.figures.description import Box, Heading, Key, Panel, Role, Table, short
from convcli.geometry import Shape
from convcli.layers.alpha import is_weighted
from convcli.layers.conv import Conv, weights_of
from convcli.layers.weights import flipped_axes
from convcli.network.network import Network
from convcli.notation import commas

Line = tuple[Heading, Shape] | None
"""A row or a column with its part of the index, or a gap."""
Read = Callable[..., float | None]

_PAGE_ROWS, _MOST_COLUMNS = 10, 13


class Panels:
    """Each `read` gives a value, or None for an empty box. A `bare` figure has only empty boxes."""

    def __init__(self, excerpt: Excerpt, bare: bool) -> None:
        self.excerpt, self.bare = excerpt, bare
        transposed = excerpt.layer.description.transposed
        self._channel, self._filter = ("filter", "channel") if transposed else ("channel", "filter")

    def text(self, value: float | None) -> str:
        return "" if self.bare or value is None else short(value)

    def of_cells(self, name: str, note: str, role: Role, read: Read) -> Panel:
        """`read(channel, cell)`, with the padding."""
        excerpt = self.excerpt

        def box(index: Shape) -> Box:
            return Box((name, *index), self.text(read(index[0], index[1:])), is_padding(excerpt.geometry, index[1:]))

        rows = _planes(self._channel, excerpt.channels, excerpt.cells)
        return Panel(name, note, role, [_table(rows, _along(excerpt.cells[-1]), lambda row, end: box(row + end))])

    def of_positions(self, name: str, note: str, role: Role, read: Read) -> Panel:
        """`read(filter, position)`."""
        excerpt = self.excerpt

        def box(index: Shape) -> Box:
            return Box((name, *index), self.text(read(index[0], index[1:])))

        rows = _planes(self._filter, excerpt.filters, excerpt.positions)
        return Panel(name, note, role, [_table(rows, _along(excerpt.positions[-1]), lambda row, end: box(row + end))])

    def of_weights(self, name: str, note: str, role: Role, read: Read) -> Panel:
        """`read(filter, channel, tap)`. The filters stand side by side."""
        excerpt = self.excerpt

        def box(row: Shape, column: Shape) -> Box:
            (channel, *outer), (filter, last) = row, column
            return Box((name, filter, channel, *outer, last), self.text(read(filter, channel, (*outer, last))))

        columns: list[Line] = []
        for filter in excerpt.filters:
            columns += _along(excerpt.taps[-1], (filter,), f"{self._filter} {filter}" * (len(excerpt.filters) > 1))
        return Panel(name, note, role, [_table(_planes(self._channel, excerpt.channels, excerpt.taps), columns, box)])

    def of_windows(self, name: str, role: Role, read: Read) -> Panel:
        """`read(position, channel, tap)`, with a row for each position, as in `col`."""
        excerpt = self.excerpt

        def box(position: Shape, column: Shape) -> Box:
            channel, tap = column[0], column[1:]
            is_padded = is_padding(excerpt.geometry, excerpt.cell(position, tap))
            return Box(window_key(name, position, channel, tap), self.text(read(position, channel, tap)), is_padded)

        return Panel(name, str((self._rows, self._columns)), role, self._pages(self._window_lines(), box))

    def of_rows(self, title: str, name: str, role: Role, read: Read) -> Panel:
        """`read(filter, position)`, with a row for each position and a column for each filter."""

        def box(position: Shape, column: Shape) -> Box:
            return Box((name, *column, *position), self.text(read(column[0], position)))

        shape = (self._rows, len(self.excerpt.group_filters))
        return Panel(title, str(shape), role, self._pages(self._filter_lines(), box))

    def of_col_w(self, name: str, read: Read, turned: bool = False) -> Panel:
        """The boxes of `of_weights`, as `col_W` or, if `turned`, as its transpose."""

        def box(place: Shape, filter: Shape) -> Box:
            return Box((name, *filter, *place), self.text(read(filter[0], place[0], place[1:])))

        windows, filters = self._window_lines(), self._filter_lines()
        shape = (self._columns, len(self.excerpt.group_filters))
        if turned:
            return Panel("col_W.T", str(shape[::-1]), "weights", [_table(filters, windows, lambda f, w: box(w, f))])
        rows = [line and (Heading(f"{line[0].group} {line[0].label}".strip()), line[1]) for line in windows]
        return Panel("col_W", str(shape), "weights", [_table(rows, filters, box)])

    @property
    def _rows(self) -> int:
        return self.excerpt.layer.input.shape[0] * prod(self.excerpt.geometry.outputs)

    @property
    def _columns(self) -> int:
        return len(self.excerpt.group_channels) * self.excerpt.geometry.taps

    def _label(self, place: Shape) -> str:
        return commas(place[self.excerpt.is_row :])

    def _pages(self, columns: list[Line], box: Callable[[Shape, Shape], Box]) -> list[Table]:
        excerpt = self.excerpt
        rows: list[Line] = [(Heading(self._label(position)), position) for position in excerpt.every_position()]
        width = len(excerpt.positions[-1])
        size = len(rows) if len(rows) <= _PAGE_ROWS else _PAGE_ROWS // width * width or -(-width // 2)
        pages = [rows[start : start + size] for start in range(0, len(rows), size)]
        for page in pages[:-1] if len(rows) == self._rows else pages:
            page.append(None)
        return [_table(page, columns, box) for page in pages]

    def _window_lines(self) -> list[Line]:
        excerpt, lines = self.excerpt, {}
        for channel, tap in product(excerpt.channels, excerpt.main_taps()):
            place = (channel - excerpt.group_channels.start, *tap)
            number = int(np.ravel_multi_index(place, (len(excerpt.group_channels), *excerpt.geometry.size)))
            group = f"{self._channel[0]}{channel}" * (len(excerpt.group_channels) > 1)
            lines[number] = Heading(self._label(tap), group), (channel, *tap)
        numbers = list(lines)
        while len(shown := list(with_gaps(numbers, range(self._columns)))) > _MOST_COLUMNS:
            del numbers[-3]
        return [None if number is None else lines[number] for number in shown]

    def _filter_lines(self) -> list[Line]:
        shown = with_gaps(self.excerpt.filters, self.excerpt.group_filters)
        letter = self._filter[0] if self.excerpt.layer.parameters.weights else "c"
        return [None if each is None else (Heading(f"{letter}{each}"), (each,)) for each in shown]


def window_key(name: str, position: Shape, channel: int, tap: Shape) -> Key:
    return name, *position, channel, *tap


def _table(rows: list[Line], columns: list[Line], box: Callable[[Shape, Shape], Box]) -> Table:
    boxes = [[row and column and box(row[1], column[1]) for column in columns] for row in rows]
    return Table([row and row[0] for row in rows], [column and column[0] for column in columns], boxes)


def with_gaps(shown: Sequence[int], every: range) -> Iterator[int | None]:
    following = every.start
    for number in shown:
        if number != following:
            yield None
        yield number
        following = number + 1
    if following != every.stop:
        yield None


def _along(shown: Sequence[int], prefix: Shape = (), group: str = "") -> list[Line]:
    numbers = with_gaps(shown, range(shown[0], shown[-1] + 1))
    return [None if number is None else (Heading(str(number), group), (*prefix, number)) for number in numbers]


def _planes(noun: str, channels: Sequence[int], sides: Sequence[Sequence[int]]) -> list[Line]:
    """A row for each cell of all the axes but the last."""
    if len(sides) == 1:
        return [(Heading(f"{noun[0]}{channel}" * (len(channels) > 1)), (channel,)) for channel in channels]
    rows: list[Line] = []
    for channel, *depth in product(channels, *sides[:-2]):
        names = [f"{noun} {channel}"] * (len(channels) > 1) + [f"depth {each}" for each in depth]
        rows += _along(sides[-2], (channel, *depth), ", ".join(names))
    return rows


# The panels and the notes that several kinds of figure have.


def reader(excerpt: Excerpt, source: PaddedInput) -> Callable[[int, Shape], float | None]:
    """From a channel and a cell to its value. Padding that takes no part has none."""

    @cache
    def read(channel: int, cell: Shape) -> float | None:
        value, mark = padded_value_at(source, (excerpt.image, channel, *cell))
        return None if mark and value == -inf else value

    return read


def unpadded_reader(excerpt: Excerpt, read: Read) -> Read:
    return lambda channel, cell: None if is_padding(excerpt.geometry, cell) else read(channel, cell)


def tensor_reader(excerpt: Excerpt, tensor: Readable) -> Callable[[int, Shape], float]:
    return cache(lambda channel, place: value_at(tensor, (excerpt.image, channel, *place))[0])


def shape_of(shape: Shape, excerpt: Excerpt) -> str:
    return str(shape) if excerpt.is_integer_valued else f"part of {shape}"


def input_panel(network: Network, panels: Panels, read: Read) -> Panel:
    """As the window sees it."""
    layer = panels.excerpt.layer
    note = shape_of(network.input_shape, panels.excerpt)
    note += ", less its zero point" * bool(layer.input_zeros[0]) + ", times alpha" * is_weighted(layer)
    return (panels.of_positions if layer.description.transposed else panels.of_cells)("input", note, "input", read)


def kernel_panel(panels: Panels) -> Panel:
    layer = panels.excerpt.layer
    assert isinstance(layer, Conv)
    given, note = layer.description, str(weights_of(layer).values.shape)
    note += ", flipped" * bool(flipped_axes(given, len(layer.geometry))) + ", transposed" * given.transpose_kernel
    note += ", less its zero point" * (given.kernel_zero is not None)
    return panels.of_weights("kernel", note, "weights", partial(panels.excerpt.weight, as_applied(layer)))

"""Tensors and matrices as the panels of a figure, cut down to an excerpt.

A tensor's planes stand one below another, so that each channel of the input lines up with that of the kernel.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from math import prod

import numpy as np

from convcli.display.arithmetic import with_gaps
from convcli.engine.arrays import Readable
from convcli.engine.patches import PaddedInput
from convcli.explain.excerpt import Excerpt
from convcli.explain.matrices import col_w, is_padding, padded_value_at, value_at
from convcli.figures.description import Box, BoxKey, BoxTable, Heading, Panel, Role, short
from convcli.geometry import Shape, ceil_div
from convcli.layers.conv import weights_of
from convcli.layers.layer import input_changes
from convcli.layers.weights import flipped_axes
from convcli.network.network import Network
from convcli.notation import commas, indexed

Equation = list[Panel | str]
"""Panels, with a sign between each two."""
Line = tuple[Heading, Shape] | None
"""A row or a column with its part of the index, or None for a gap."""
Reader = Callable[[int, Shape], float | None]
"""It takes a channel or a filter, and a place. It gives the value there, or None for an empty box."""
WindowReader = Callable[[Shape, int, Shape], float | None]
"""It takes a position, a channel and a tap."""
WeightReader = Callable[[int, int, Shape], float]
"""It takes a filter, a channel and a tap."""

_PAGE_ROWS = 10
_MAX_COLUMNS = 13


class Panels:
    """It makes the panels of one excerpt. A `bare` figure has only empty boxes."""

    def __init__(self, network: Network, excerpt: Excerpt, bare: bool) -> None:
        self.network = network
        self.excerpt = excerpt
        self.bare = bare
        # The excerpt's channels are a transposed layer's filters, and the other way round.
        is_transposed = excerpt.layer.description.transposed
        self._channel_noun = "filter" if is_transposed else "channel"
        self.filter_noun = "channel" if is_transposed else "filter"
        # The shape of the whole `col` matrix, for one group.
        self._col_rows = excerpt.layer.input.shape[0] * prod(excerpt.geometry.outputs)
        self._col_columns = len(excerpt.group_channels) * excerpt.geometry.taps

    def text(self, value: float | None) -> str:
        """The text of a box that holds this value."""
        return "" if self.bare or value is None else short(value)

    def name(self, key: BoxKey) -> str:
        """Name a cell of a tensor by its index along the user's axes, as in "dout[0, 1]"."""
        tensor, *index = key
        if tensor == "db":
            return indexed(tensor, index)
        if tensor in ("kernel", "dW"):
            filter, channel, *tap = index
            return indexed(tensor, self.excerpt.weight_index(filter, channel, tuple(tap)))
        layout = self.network.layout if tensor in ("input", "dx") else self.network.output_layout
        return indexed(tensor, layout.to_user_axes((self.excerpt.image, *index)))

    def of_cells(self, name: str, note: str, role: Role, read: Reader) -> Panel:
        """Show the tensor that the window slides over, with its padding."""
        excerpt = self.excerpt

        def box(row: Shape, column: Shape) -> Box:
            return self._cell_box(name, read, row[0], row[1:] + column)

        rows = _plane_rows(self._channel_noun, excerpt.channels, excerpt.cells)
        return Panel(name, note, role, [_table(rows, _axis_lines(excerpt.cells[-1]), box)])

    def of_positions(self, name: str, note: str, role: Role, read: Reader) -> Panel:
        """Show a tensor that has a value for each filter and each position of the window."""
        excerpt = self.excerpt

        def box(row: Shape, column: Shape) -> Box:
            filter, position = row[0], row[1:] + column
            return self._box((name, filter, *position), read(filter, position))

        rows = _plane_rows(self.filter_noun, excerpt.filters, excerpt.positions)
        return Panel(name, note, role, [_table(rows, _axis_lines(excerpt.positions[-1]), box)])

    def of_weights(self, name: str, note: str, role: Role, read: WeightReader) -> Panel:
        """Show the weights or their gradient. The filters stand side by side."""
        excerpt = self.excerpt

        def box(row: Shape, column: Shape) -> Box:
            channel, filter = row[0], column[0]
            tap = row[1:] + column[1:]
            return self._box((name, filter, channel, *tap), read(filter, channel, tap))

        columns: list[Line] = []
        for filter in excerpt.filters:
            group = f"{self.filter_noun} {filter}" if len(excerpt.filters) > 1 else ""
            columns += _axis_lines(excerpt.taps[-1], (filter,), group)
        rows = _plane_rows(self._channel_noun, excerpt.channels, excerpt.taps)
        return Panel(name, note, role, [_table(rows, columns, box)])

    def of_windows(self, name: str, role: Role, read: WindowReader) -> Panel:
        """Show a matrix like `col`, which has a row for each position and a column for each channel and tap."""
        excerpt = self.excerpt

        def box(position: Shape, column: Shape) -> Box:
            channel, tap = column[0], column[1:]
            key = window_key(name, position, channel, tap)
            is_padded = is_padding(excerpt.geometry, excerpt.cell(position, tap))
            return Box(key, self.text(read(position, channel, tap)), f"this cell of {name}", is_padded)

        return Panel(name, str((self._col_rows, self._col_columns)), role, self._pages(self._tap_lines(), box))

    def of_copied_windows(self, name: str, role: Role, tensor: str, read: Reader) -> Panel:
        """Show the matrix that im2col makes of a tensor."""

        def box(position: Shape, column: Shape) -> Box:
            channel, tap = column[0], column[1:]
            cell_box = self._cell_box(tensor, read, channel, self.excerpt.cell(position, tap))
            key = window_key(name, position, channel, tap)
            return cell_box._replace(key=key, name=f"this cell of {name}", original=cell_box.original or cell_box)

        return Panel(name, str((self._col_rows, self._col_columns)), role, self._pages(self._tap_lines(), box))

    def of_rows(self, title: str, name: str, role: Role, read: Reader) -> Panel:
        """Show a matrix that has a row for each position and a column for each filter."""

        def box(position: Shape, column: Shape) -> Box:
            (filter,) = column
            return self._box((name, filter, *position), read(filter, position))

        shape = (self._col_rows, len(self.excerpt.group_filters))
        return Panel(title, str(shape), role, self._pages(self._filter_lines(), box))

    def of_col_w(self, transposed: bool = False) -> Panel:
        """Show `col_W` or its transpose. Its boxes have the same keys as those of the kernel's panel."""
        excerpt = self.excerpt
        matrix = col_w(excerpt.layer, group=excerpt.group)

        def box(row: Shape, column: Shape) -> Box:
            channel, tap = row[0], row[1:]
            (filter,) = column
            weight = matrix[self._col_column(channel, tap), excerpt.group_filters.index(filter)].item()
            return self._box(("kernel", filter, channel, *tap), weight)

        taps, filters = self._tap_lines(), self._filter_lines()
        if transposed:
            table = _table(filters, taps, lambda row, column: box(column, row))
            return Panel("col_W.T", str(matrix.T.shape), "weights", [table])
        rows = [_with_group_in_label(line) for line in taps]
        return Panel("col_W", str(matrix.shape), "weights", [_table(rows, filters, box)])

    def _box(self, key: BoxKey, value: float | None) -> Box:
        return Box(key, self.text(value), self.name(key))

    def _cell_box(self, tensor: str, read: Reader, channel: int, cell: Shape) -> Box:
        """Make the box of a cell that the window slides over. It may lie in the padding."""
        key = (tensor, channel, *cell)
        if not is_padding(self.excerpt.geometry, cell):
            return self._box(key, read(channel, cell))
        source = self.excerpt.copied_from(cell)
        original = None if source is None else self._box((tensor, channel, *source), read(channel, source))
        return Box(key, self.text(read(channel, cell)), "this padding cell", is_padding=True, original=original)

    def _label(self, place: Shape) -> str:
        return commas(place[1:] if self.excerpt.is_row else place)

    def _col_column(self, channel: int, tap: Shape) -> int:
        """The column of the group's `col`, and so the row of its `col_W`, for one channel and tap."""
        channels, size = self.excerpt.group_channels, self.excerpt.geometry.size
        return int(np.ravel_multi_index((channels.index(channel), *tap), (len(channels), *size)))

    def _pages(self, columns: list[Line], box: Callable[[Shape, Shape], Box]) -> list[BoxTable]:
        """Make a table with a row for each position, cut into pages. A page ends with a gap if more rows follow."""
        rows: list[Line] = [(Heading(self._label(position)), position) for position in self.excerpt.every_position()]
        size = _page_size(len(rows), len(self.excerpt.positions[-1]))
        pages = [rows[start : start + size] for start in range(0, len(rows), size)]
        continued_pages = pages[:-1] if len(rows) == self._col_rows else pages
        for page in continued_pages:
            page.append(None)
        return [_table(page, columns, box) for page in pages]

    def _tap_lines(self) -> list[Line]:
        """The columns of `col` that are shown."""
        excerpt = self.excerpt
        lines = {}
        for channel, tap in product(excerpt.channels, excerpt.main_taps()):
            group = f"{self._channel_noun[0]}{channel}" if len(excerpt.group_channels) > 1 else ""
            lines[self._col_column(channel, tap)] = Heading(self._label(tap), group), (channel, *tap)
        numbers = list(lines)
        while True:
            shown = list(with_gaps(numbers, range(self._col_columns)))
            if len(shown) <= _MAX_COLUMNS:
                return [None if number is None else lines[number] for number in shown]
            del numbers[-3]  # The last two columns stay.

    def _filter_lines(self) -> list[Line]:
        """The columns of `col_W` that are shown. A pooling has channels in place of filters."""
        excerpt = self.excerpt
        letter = "c" if excerpt.layer.reduction.is_pooling else self.filter_noun[0]
        shown = with_gaps(excerpt.filters, excerpt.group_filters)
        return [None if filter is None else (Heading(f"{letter}{filter}"), (filter,)) for filter in shown]


def input_panel(panels: Panels, read: Reader) -> Panel:
    """Show the input as the window sees it."""
    layer = panels.excerpt.layer
    note = shape_note(panels.network.input_shape, panels.excerpt)
    if layer.input_zeros[0]:
        note += ", minus its zero point"
    note = ", ".join([note, *input_changes(layer)])
    if layer.description.transposed:
        return panels.of_positions("input", note, "input", read)
    return panels.of_cells("input", note, "input", read)


def kernel_panel(panels: Panels) -> Panel:
    """Show the weights as they are applied."""
    layer = panels.excerpt.layer
    description = layer.description
    note = str(weights_of(layer).values.shape)
    if flipped_axes(description, len(layer.geometry)):
        note += ", flipped"
    if description.transpose_kernel:
        note += ", transposed"
    if description.kernel_zero is not None:
        note += ", minus its zero point"
    return panels.of_weights("kernel", note, "weights", panels.excerpt.weight)


def shape_note(shape: Shape, excerpt: Excerpt) -> str:
    return str(shape) if excerpt.is_uncut else f"part of {shape}"


def position_caption(excerpt: Excerpt, position: Shape) -> str:
    """Count the window's positions from 1, as in "position 3 of 9"."""
    positions = excerpt.every_position()
    caption = f"position {positions.index(position) + 1} of {len(positions)}"
    return caption if excerpt.has_every_position else f"{caption} shown"


def window_key(name: str, position: Shape, channel: int, tap: Shape) -> BoxKey:
    """The key of a box in a matrix like `col`."""
    return name, *position, channel, *tap


# Reading the excerpt's image.


def tensor_reader(excerpt: Excerpt, tensor: Readable) -> Callable[[int, Shape], float]:
    return cache(lambda channel, place: value_at(tensor, (excerpt.image, channel, *place))[0])


def padded_reader(excerpt: Excerpt, source: PaddedInput) -> Reader:
    """Read a tensor with its padding. Padding that takes no part has no value."""

    @cache
    def read(channel: int, cell: Shape) -> float | None:
        return padded_value_at(source, (excerpt.image, channel, *cell))[0] if excerpt.takes_part(cell) else None

    return read


def unpadded_reader(excerpt: Excerpt, read: Reader) -> Reader:
    """Read a tensor whose padding has no values."""
    return lambda channel, cell: None if is_padding(excerpt.geometry, cell) else read(channel, cell)


# Rows, columns and tables.


def _table(rows: list[Line], columns: list[Line], box: Callable[[Shape, Shape], Box]) -> BoxTable:
    """Make a table. `box` takes a row's and a column's parts of the index."""
    boxes = [[box(row[1], column[1]) if row and column else None for column in columns] for row in rows]
    return BoxTable(_headings(rows), _headings(columns), boxes)


def _headings(lines: list[Line]) -> list[Heading | None]:
    return [None if line is None else line[0] for line in lines]


def _with_group_in_label(line: Line) -> Line:
    if line is None:
        return None
    heading, index = line
    return Heading(f"{heading.group} {heading.label}".strip()), index


def _page_size(positions: int, positions_across: int) -> int:
    """A page holds all positions, or some full rows of positions, or else half of such a row."""
    if positions <= _PAGE_ROWS:
        return positions
    if positions_across <= _PAGE_ROWS:
        return _PAGE_ROWS // positions_across * positions_across
    return ceil_div(positions_across, 2)


def _axis_lines(shown: Sequence[int], index_prefix: Shape = (), group: str = "") -> list[Line]:
    """Make a line for each cell that is shown along one axis, with gaps between those that are not neighbours."""
    numbers = with_gaps(shown, range(shown[0], shown[-1] + 1))
    return [None if number is None else (Heading(str(number), group), (*index_prefix, number)) for number in numbers]


def _plane_rows(noun: str, channels: Sequence[int], sides: Sequence[Sequence[int]]) -> list[Line]:
    """Make a row for each channel and each cell of all the axes but the last."""
    names_channels = len(channels) > 1
    if len(sides) == 1:
        return [(Heading(f"{noun[0]}{channel}" if names_channels else ""), (channel,)) for channel in channels]
    rows: list[Line] = []
    for channel, *depths in product(channels, *sides[:-2]):
        names = [f"{noun} {channel}"] if names_channels else []
        names += [f"depth {depth}" for depth in depths]
        rows += _axis_lines(sides[-2], (channel, *depths), ", ".join(names))
    return rows

"""All size and padding arithmetic, one axis at a time and without numpy."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from convcli.errors import MisfitError

Pair = tuple[int, int]
Shape = tuple[int, ...]
Padding = str | tuple[Pair, Pair]

NAMED_PADDINGS = ("valid", "same", "same-lower", "full")
PAD_MODES = ("zeros", "edge", "reflect", "symmetric", "wrap")


class Piece(NamedTuple):
    """Input cells to read for some of a window's taps; `stride` and `dilation` count within those cells."""

    taps: slice
    cells: range
    stride: int
    dilation: int


class Run(NamedTuple):
    """Consecutive requested cells (`target`) and the input cells that they show (`source`)."""

    target: slice
    source: slice


class Axis(NamedTuple):
    """A window sliding along one axis. Cells are in input coordinates, so padding is below 0 or past `length`."""

    length: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    outputs: int

    @property
    def span(self) -> int:
        return _span(self.kernel, self.dilation)

    @property
    def unread(self) -> int:
        """Input cells at the end that the stride leaves out."""
        return min(self.length, max(0, self.length - self.cells(range(self.outputs)).stop))

    def window(self, output: int) -> range:
        start = output * self.stride - self.before
        return range(start, start + self.span, self.dilation)

    def cells(self, outputs: range) -> range:
        """Everything from the first cell of the first window to the last cell of the last."""
        return range(self.window(outputs[0])[0], self.window(outputs[-1])[-1] + 1)

    def sources(self, outputs: range, mode: str) -> range:
        """The stretch of the input that these outputs' windows read, also through padding that copies cells."""
        cells = self.cells(outputs)
        ends = [min(max(cell, 0), self.length - 1) for cell in (cells[0], cells[-1])]
        for run in runs(cells, self.length, mode):
            copied = range(self.length)[run.source]
            ends += copied[0], copied[-1]
        return range(min(ends), max(ends) + 1)

    def outputs_within(self, cells: range) -> range:
        """The outputs whose windows lie wholly in `cells`."""
        first = -(-(cells.start + self.before) // self.stride)
        return range(first, (cells.stop + self.before - self.span) // self.stride + 1)

    def tap(self, tap: int, outputs: range) -> range:
        """The cell that one tap of the kernel reads for each output."""
        return range(self.window(outputs[0])[tap], self.window(outputs[-1])[tap] + 1, self.stride)

    @lru_cache(256)  # noqa: B019 - an axis is a few numbers
    def pieces(self, outputs: range, most_taps: int | None = None) -> list[Piece]:
        """How to read these outputs' windows without reading much that a large stride or dilation skips."""
        sparse = len(self.cells(outputs)) > 2 * self.kernel * len(outputs)
        if sparse or self.kernel == 1:
            return [Piece(slice(tap, tap + 1), self.tap(tap, outputs), 1, 1) for tap in range(self.kernel)]
        first, last, size = self.window(outputs[0]), self.window(outputs[-1]), most_taps or self.kernel
        chunks = [slice(tap, min(tap + size, self.kernel)) for tap in range(0, self.kernel, size)]
        return [Piece(taps, range(first[taps][0], last[taps][-1] + 1), self.stride, self.dilation) for taps in chunks]


class Plan(NamedTuple):
    """A window bound to an input's height and width."""

    rows: Axis
    columns: Axis

    @property
    def size(self) -> Pair:
        return self.rows.kernel, self.columns.kernel

    @property
    def taps(self) -> int:
        return self.rows.kernel * self.columns.kernel

    @property
    def outputs(self) -> Pair:
        return self.rows.outputs, self.columns.outputs

    @property
    def pad(self) -> tuple[int, int, int, int]:
        return self.rows.before, self.rows.after, self.columns.before, self.columns.after

    def col_shape(self, images: int, channels: int) -> Pair:
        return images * self.rows.outputs * self.columns.outputs, channels * self.taps


class Border(NamedTuple):
    """What the padding holds. Mode `zeros` is a constant: `value`, or the layer's own if that is None."""

    mode: str = "zeros"
    value: float | None = None


class Window(NamedTuple):
    """How a window slides, whatever its size and the input's."""

    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    pad: Padding = "valid"
    border: Border = Border()
    ceil: bool = False

    def bind(self, lengths: Shape, size: Shape) -> Plan:
        return Plan(*(self._axis(index, lengths[index], size[index]) for index in range(len(lengths))))

    def _axis(self, index: int, length: int, kernel: int) -> Axis:
        stride, dilation = self.stride[index], self.dilation[index]
        span = _span(kernel, dilation)
        before, after = _named_pad(self.pad, length, span, stride) if isinstance(self.pad, str) else self.pad[index]
        room = length + before + after - span
        outputs = (-(-room // stride) if self.ceil else room // stride) + 1
        if self.ceil and (outputs - 1) * stride >= length + before:
            outputs -= 1  # PyTorch's rule: the last window must not start in the padding.
        if outputs < 1:
            dilated = f" ({kernel} cells at dilation {dilation})" if span != kernel else ""
            padded = f" ({length} + {before + after} of padding)" if before + after else ""
            raise MisfitError(
                f"the window does not fit: it is {span} {('high', 'wide')[index]}{dilated} "
                f"and the input only {length + before + after}{padded}",
                f"Use a smaller window, or pad the input: --pad same, or --pad {(span - length + 1) // 2}.",
            )
        return Axis(length, kernel, stride, dilation, before, after, outputs)


class Costs(NamedTuple):
    """What one layer makes and what it takes."""

    name: str
    plan: Plan
    output: Shape
    col_shape: Pair
    parameters: int = 0
    macs: int = 0


def conv_costs(plan: Plan, images: int, channels: int, filters: int, groups: int = 1, bias: bool = True) -> Costs:
    col_shape = plan.col_shape(images, channels)
    weights = filters * col_shape[1] // groups
    output = (images, filters, *plan.outputs)
    return Costs("conv", plan, output, col_shape, weights + filters * bias, weights * col_shape[0])


def receptive_fields(plans: Iterable[Plan]) -> Iterator[Pair]:
    """The input cells (height, width) that one output can see, after each layer of a chain."""
    fields, jumps = [1, 1], [1, 1]
    for plan in plans:
        for index, axis in enumerate(plan):
            fields[index] += (axis.span - 1) * jumps[index]
            jumps[index] *= axis.stride
        yield fields[0], fields[1]


@lru_cache(256)
def runs(cells: range, length: int, mode: str) -> list[Run]:
    """Where each of `cells` comes from, as slices, longest first. Cells of constant padding are in no run."""
    found, done = [], 0
    while done < len(cells):
        count, source = _next_run(cells[done:], length, mode)
        if source is not None:
            found.append(Run(slice(done, done + count), source))
        done += count
    return sorted(found, key=lambda run: run.target.start - run.target.stop)


def _next_run(cells: range, length: int, mode: str) -> tuple[int, slice | None]:
    cell, step = cells[0], cells.step
    if length == 1 and mode != "zeros":
        return len(cells), slice(0, 1)
    if mode in ("zeros", "edge") and not 0 <= cell < length:
        count = min(len(cells), len(range(cell, 0, step))) if cell < 0 else len(cells)
        edge = 0 if cell < 0 else length - 1
        return count, slice(edge, edge + 1) if mode == "edge" else None
    period = {"reflect": 2 * length - 2, "symmetric": 2 * length}.get(mode, length)
    phase = cell % period
    if phase < length:
        sources = range(phase, length, step)[: len(cells)]
    else:
        turn = period - (mode == "symmetric")
        sources = range(turn - phase, turn - period, -step)[: len(cells)]
    return len(sources), as_slice(sources)


def as_slice(cells: range) -> slice:
    return slice(cells.start, cells.stop if cells.stop >= 0 else None, cells.step)


def _span(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def _named_pad(name: str, length: int, span: int, stride: int) -> Pair:
    if name == "valid":
        return 0, 0
    if name == "full":
        return span - 1, span - 1
    total = max(0, (-(-length // stride) - 1) * stride + span - length)
    less, more = total // 2, total - total // 2
    return (less, more) if name == "same" else (more, less)

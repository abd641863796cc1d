"""All size and padding arithmetic, for any number of axes and without numpy."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from convcli.errors import ConvError, MisfitError, setting

Shape = tuple[int, ...]
Run = tuple[slice, slice]
"""Consecutive cells of a patch, and the input cells that they show."""

NAMED_PADDINGS = ("valid", "same", "same-lower", "full", "causal")
PAD_MODES = ("zeros", "edge", "reflect", "symmetric", "wrap")
_EXTENTS = ("deep", "high", "wide")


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

    def tap(self, tap: int, outputs: range) -> range:
        """The cell that one tap of the kernel reads for each output."""
        return range(self.window(outputs[0])[tap], self.window(outputs[-1])[tap] + 1, self.stride)

    def cells(self, outputs: range) -> range:
        """Everything from the first cell of the first window to the last cell of the last."""
        return range(self.window(outputs[0])[0], self.window(outputs[-1])[-1] + 1)

    def sources(self, outputs: range, mode: str) -> range:
        """The stretch of the input that these outputs' windows read, also through padding that copies cells."""
        cells = self.cells(outputs)
        ends = [min(max(cell, 0), self.length - 1) for cell in (cells[0], cells[-1])]
        for _, source in runs((cells,), self.length, mode):
            copied = range(self.length)[source]
            ends += copied[0], copied[-1]
        return range(min(ends), max(ends) + 1)

    def outputs_within(self, cells: range) -> range:
        """The outputs whose windows lie wholly in `cells`."""
        first = -(-(cells.start + self.before) // self.stride)
        return range(first, (cells.stop + self.before - self.span) // self.stride + 1)

    def outputs_touching(self, cells: range) -> range:
        """The outputs whose windows reach into `cells`."""
        outputs = self.outputs_within(range(cells.start - self.span + 1, cells.stop + self.span - 1))
        return range(max(0, outputs.start), min(self.outputs, outputs.stop))

    def cropped(self, cells: range) -> Axis:
        """The same windows, with all but `cells` counted as padding."""
        return self._replace(length=len(cells), before=self.before + cells.start)

    def with_taps(self, taps: range) -> Axis:
        """The same windows, cut down to some of their taps."""
        return self._replace(kernel=len(taps), before=self.before - taps.start * self.dilation)

    @lru_cache(256)  # noqa: B019 - an axis is a few numbers
    def packed(self, outputs: range) -> tuple[tuple[range, ...], Axis]:
        """The cells to read for these outputs, and how the windows lie once those cells are put end to end.

        What a large stride or dilation skips is left out, by reading each tap's cells in turn.
        """
        cells, count = self.cells(outputs), len(outputs)
        if count == 1:
            return (self.window(outputs[0]),), Axis(self.kernel, self.kernel, 1, 1, 0, 0, 1)
        if self.kernel == 1 or len(cells) > 2 * self.kernel * count:
            by_tap = tuple(self.tap(tap, outputs) for tap in range(self.kernel))
            return by_tap, Axis(self.kernel * count, self.kernel, 1, count, 0, 0, count)
        return (cells,), Axis(len(cells), self.kernel, self.stride, self.dilation, 0, 0, count)


class WindowGeometry(tuple[Axis, ...]):
    """A window bound to an input: an `Axis` for each of the input's axes after images and channels."""

    @property
    def size(self) -> Shape:
        return tuple(axis.kernel for axis in self)

    @property
    def taps(self) -> int:
        return prod(self.size)

    @property
    def lengths(self) -> Shape:
        return tuple(axis.length for axis in self)

    @property
    def outputs(self) -> Shape:
        return tuple(axis.outputs for axis in self)

    @property
    def pad(self) -> Shape:
        """Before and after, for each axis in turn."""
        return tuple(side for axis in self for side in (axis.before, axis.after))

    def col_shape(self, images: int, channels: int) -> tuple[int, int]:
        return images * prod(self.outputs), channels * self.taps

    def with_taps(self, taps: tuple[range, ...]) -> WindowGeometry:
        return WindowGeometry(axis.with_taps(own) for axis, own in zip(self, taps, strict=True))


class Window(NamedTuple):
    """How a window slides, whatever its size and the input's. Each shape has a number for every axis."""

    stride: Shape
    dilation: Shape
    pad: str | Shape
    """A name, or before and after for each axis in turn."""
    output_padding: Shape
    ceil: bool = False

    def bind(self, lengths: Shape, size: Shape) -> WindowGeometry:
        return WindowGeometry(self._axis(index, lengths[index], size[index]) for index in range(-len(lengths), 0))

    def bind_transposed(self, lengths: Shape, size: Shape) -> WindowGeometry:
        """The plan of the convolution whose outputs have these `lengths`. Its input is the transposed one's output."""
        return WindowGeometry(
            self._transposed_axis(index, lengths[index], size[index]) for index in range(-len(lengths), 0)
        )

    def _axis(self, index: int, length: int, kernel: int) -> Axis:
        stride, dilation = self.stride[index], self.dilation[index]
        span = _span(kernel, dilation)
        before, after = self._sides(index, length, span)
        room = length + before + after - span
        outputs = (-(-room // stride) if self.ceil else room // stride) + 1
        if self.ceil and (outputs - 1) * stride >= length + before:
            outputs -= 1  # PyTorch's rule: the last window must not start in the padding.
        if outputs < 1:
            dilated = f" ({kernel} cells at dilation {dilation})" if span != kernel else ""
            padded = f" ({length} + {before + after} of padding)" if before + after else ""
            enough = setting("pad", (span - length + 1) // 2)
            raise MisfitError(
                f"the window does not fit: it is {span} {_EXTENTS[index]}{dilated} "
                f"and the input only {length + before + after}{padded}",
                f"Use a smaller window, or pad the input: {setting('pad', 'same')}, or {enough}.",
            )
        return Axis(length, kernel, stride, dilation, before, after, outputs)

    def _transposed_axis(self, index: int, outputs: int, kernel: int) -> Axis:
        stride, dilation, extra = self.stride[index], self.dilation[index], self.output_padding[index]
        if extra >= max(stride, dilation):
            raise ConvError(
                f"the output padding {extra} is not below the stride {stride} or the dilation {dilation}",
                f"It can be at most {max(stride, dilation) - 1}.",
            )
        span = _span(kernel, dilation)
        before, after = self._sides(index, outputs * stride, span)
        length = (outputs - 1) * stride + span - before - after + extra
        if self.pad in ("same", "same-lower"):
            if extra:
                message = f"{self.pad} padding makes the output {outputs * stride} {_EXTENTS[index]}"
                raise ConvError(f"{message}, so it has no use for an output padding of {extra}", "Leave one out.")
            length = outputs * stride
        if length < 1:
            raise MisfitError(
                f"the padding leaves no output: it crops {before + after} from {length + before + after}",
                "A transposed layer's padding is taken off its output. Use less.",
            )
        return Axis(length, kernel, stride, dilation, before, after, outputs)

    def _sides(self, index: int, length: int, span: int) -> tuple[int, int]:
        if not isinstance(self.pad, str):
            return self.pad[2 * index], self.pad[2 * index + 1]
        stride = self.stride[index]
        total = max(0, (-(-length // stride) - 1) * stride + span - length)
        less, more = total // 2, total - total // 2
        sides = {
            "same": (less, more),
            "same-lower": (more, less),
            "full": (span - 1, span - 1),
            "causal": (span - 1, 0),
        }
        return sides.get(self.pad, (0, 0))


@lru_cache(256)
def runs(cells: tuple[range, ...], length: int, mode: str) -> list[Run]:
    """Where each of `cells` comes from, as slices, longest first. Cells of constant padding are in no run."""
    found, done = [], 0
    for rest in cells:
        while rest:
            count, source = _next_run(rest, length, mode)
            if source is not None:
                found.append((slice(done, done + count), source))
            done, rest = done + count, rest[count:]
    return sorted(found, key=lambda run: run[0].start - run[0].stop)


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


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up."""
    return (dividend + divisor - 1) // divisor

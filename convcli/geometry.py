"""All size and padding arithmetic, for any number of axes and without numpy.

A *cell* is one element of an array. A *tap* is one position in the kernel, so a 3x3 kernel has nine taps. `Window`
holds a layer's settings. Binding it to the sizes of an input and a kernel gives a `WindowGeometry`, which has one
`Axis` for each spatial axis.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from convcli.errors import ConvError, MisfitError, setting

Shape = tuple[int, ...]
CellRun = tuple[slice, slice]
"""Consecutive cells of a padded patch, and the input cells that they are copied from."""

NAMED_PADDINGS = ("valid", "same", "same-lower", "full", "causal")
PAD_MODES = ("zeros", "edge", "reflect", "symmetric", "wrap")
_SIZE_ADJECTIVES = ("deep", "high", "wide")


class Axis(NamedTuple):
    """A window that slides along one axis of the input.

    Cells are numbered as in the unpadded input, so the padding lies below 0 and from `length` on.
    """

    length: int
    """The size of the input, without padding."""
    kernel: int
    stride: int
    dilation: int
    before: int
    """The cells of padding before the input."""
    after: int
    """The cells of padding after the input."""
    outputs: int
    """The size of the output."""

    @property
    def span(self) -> int:
        """The number of cells from a window's first tap to its last. With dilation, it exceeds `kernel`."""
        return _span(self.kernel, self.dilation)

    @property
    def unread(self) -> int:
        """The number of cells at the end of the input that no window reaches, because of the stride."""
        return min(self.length, max(0, self.length - self.cells(range(self.outputs)).stop))

    def window(self, output: int) -> range:
        """Return the cells that the window of one output reads."""
        start = output * self.stride - self.before
        return range(start, start + self.span, self.dilation)

    def tap(self, tap: int, outputs: range) -> range:
        """Return the cell that one tap of the kernel reads for each of the `outputs`."""
        return range(self.window(outputs[0])[tap], self.window(outputs[-1])[tap] + 1, self.stride)

    def cells(self, outputs: range) -> range:
        """Return all cells from the start of the first output's window to the end of the last one's."""
        return range(self.window(outputs[0])[0], self.window(outputs[-1])[-1] + 1)

    def sources(self, outputs: range, mode: str) -> range:
        """Return the range of the input that these outputs read, directly or through padding that copies cells."""
        cells = self.cells(outputs)
        ends = [min(max(cell, 0), self.length - 1) for cell in (cells[0], cells[-1])]
        for _, source in runs((cells,), self.length, mode):
            copied = range(self.length)[source]
            ends += copied[0], copied[-1]
        return range(min(ends), max(ends) + 1)

    def outputs_within(self, cells: range) -> range:
        """Return the outputs whose windows lie entirely in `cells`."""
        first = ceil_div(cells.start + self.before, self.stride)
        last = (cells.stop + self.before - self.span) // self.stride
        return range(first, last + 1)

    def outputs_touching(self, cells: range) -> range:
        """Return the outputs whose windows overlap `cells`."""
        outputs = self.outputs_within(range(cells.start - self.span + 1, cells.stop + self.span - 1))
        return range(max(0, outputs.start), min(self.outputs, outputs.stop))

    def cropped(self, cells: range) -> Axis:
        """Return the same windows over just `cells` of the input. All other cells count as padding."""
        return self._replace(length=len(cells), before=self.before + cells.start)

    def with_taps(self, taps: range) -> Axis:
        """Return the same windows, cut down to some of their taps."""
        return self._replace(kernel=len(taps), before=self.before - taps.start * self.dilation)

    @lru_cache(256)  # noqa: B019 - an axis is a few numbers
    def packed(self, outputs: range) -> tuple[tuple[range, ...], Axis]:
        """Return the cells to read for these outputs, and the `Axis` that applies once they are put end to end.

        A large stride or dilation skips many cells. To leave those out, the cells are then read one tap at a time.
        """
        cells = self.cells(outputs)
        count = len(outputs)
        if count == 1:
            return (self.window(outputs[0]),), Axis(self.kernel, self.kernel, 1, 1, 0, 0, 1)
        if self.kernel == 1 or len(cells) > 2 * self.kernel * count:
            by_tap = tuple(self.tap(tap, outputs) for tap in range(self.kernel))
            return by_tap, Axis(self.kernel * count, self.kernel, 1, count, 0, 0, count)
        return (cells,), Axis(len(cells), self.kernel, self.stride, self.dilation, 0, 0, count)


class WindowGeometry(tuple[Axis, ...]):
    """A window bound to an input: one `Axis` for each spatial axis, which follow the images and the channels."""

    @property
    def size(self) -> Shape:
        """The shape of the kernel, such as (FH, FW)."""
        return tuple(axis.kernel for axis in self)

    @property
    def taps(self) -> int:
        """The number of cells in the kernel, such as FH * FW."""
        return prod(self.size)

    @property
    def lengths(self) -> Shape:
        """The spatial shape of the input, such as (H, W)."""
        return tuple(axis.length for axis in self)

    @property
    def outputs(self) -> Shape:
        """The spatial shape of the output, such as (OH, OW)."""
        return tuple(axis.outputs for axis in self)

    @property
    def pad(self) -> Shape:
        """The padding before and after each axis in turn, such as (top, bottom, left, right)."""
        return tuple(side for axis in self for side in (axis.before, axis.after))

    def col_shape(self, images: int, channels: int) -> tuple[int, int]:
        """Return the shape of the im2col matrix."""
        return images * prod(self.outputs), channels * self.taps

    def with_taps(self, taps: tuple[range, ...]) -> WindowGeometry:
        """Return the same windows, cut down to a range of taps along each axis."""
        return WindowGeometry(axis.with_taps(axis_taps) for axis, axis_taps in zip(self, taps, strict=True))


class Window(NamedTuple):
    """The settings that say how a window slides. Each `Shape` has one number for each spatial axis."""

    stride: Shape
    dilation: Shape
    pad: str | Shape
    """One of `NAMED_PADDINGS`, or the padding before and after each axis in turn."""
    output_padding: Shape
    ceil: bool = False
    """Whether the output size is rounded up, like PyTorch's `ceil_mode`."""

    def bind(self, lengths: Shape, size: Shape) -> WindowGeometry:
        """Return the geometry of a kernel of this `size` on an input of these `lengths`."""
        return WindowGeometry(self._bind_axis(index, lengths[index], size[index]) for index in range(-len(lengths), 0))

    def bind_transposed(self, lengths: Shape, size: Shape) -> WindowGeometry:
        """Return the geometry of a transposed convolution on an input of these `lengths`.

        It is described as the ordinary convolution that goes the other way, so input and output change places.
        """
        return WindowGeometry(
            self._bind_transposed_axis(index, lengths[index], size[index]) for index in range(-len(lengths), 0)
        )

    def _bind_axis(self, index: int, length: int, kernel: int) -> Axis:
        """`index` counts from the end, so -1 is the width whatever the number of axes."""
        stride = self.stride[index]
        dilation = self.dilation[index]
        span = _span(kernel, dilation)
        before, after = self._padding(index, length, span)
        room = length + before + after - span
        outputs = (ceil_div(room, stride) if self.ceil else room // stride) + 1
        if self.ceil and (outputs - 1) * stride >= length + before:
            outputs -= 1  # PyTorch's rule: the last window must not start in the padding.
        if outputs < 1:
            dilated = f" ({kernel} cells at dilation {dilation})" if span != kernel else ""
            padded = f" ({length} plus {before + after} of padding)" if before + after else ""
            sufficient_pad = setting("pad", (span - length + 1) // 2)
            raise MisfitError(
                f"the window does not fit: it is {span} {_SIZE_ADJECTIVES[index]}{dilated}, "
                f"but the input is only {length + before + after} {_SIZE_ADJECTIVES[index]}{padded}",
                f"Use a smaller window, or add padding with {setting('pad', 'same')} or {sufficient_pad}.",
            )
        return Axis(length, kernel, stride, dilation, before, after, outputs)

    def _bind_transposed_axis(self, index: int, outputs: int, kernel: int) -> Axis:
        stride = self.stride[index]
        dilation = self.dilation[index]
        output_padding = self.output_padding[index]
        if output_padding >= max(stride, dilation):
            raise ConvError(
                f"the output padding must be smaller than the stride ({stride}) or the dilation ({dilation}), "
                f"but it is {output_padding}",
                f"Use an output padding of at most {max(stride, dilation) - 1}.",
            )
        span = _span(kernel, dilation)
        before, after = self._padding(index, outputs * stride, span)
        length = (outputs - 1) * stride + span - before - after + output_padding
        if self.pad in ("same", "same-lower"):
            if output_padding:
                message = f"the padding '{self.pad}' makes the output {outputs * stride} {_SIZE_ADJECTIVES[index]}"
                raise ConvError(
                    f"{message}, so an output padding of {output_padding} cannot be added",
                    f"Remove {setting('output_padding')}, or give the padding as a number.",
                )
            length = outputs * stride
        if length < 1:
            raise MisfitError(
                f"the padding leaves no output: it removes {before + after} cells, "
                f"but the output is only {length + before + after} {_SIZE_ADJECTIVES[index]}",
                "Use less padding. In a transposed convolution, padding removes cells from the output.",
            )
        return Axis(length, kernel, stride, dilation, before, after, outputs)

    def _padding(self, index: int, length: int, span: int) -> tuple[int, int]:
        """Return the padding before and after one axis."""
        if not isinstance(self.pad, str):
            return self.pad[2 * index], self.pad[2 * index + 1]
        stride = self.stride[index]
        total = max(0, (ceil_div(length, stride) - 1) * stride + span - length)
        smaller_half = total // 2
        larger_half = total - smaller_half
        by_name = {
            "same": (smaller_half, larger_half),
            "same-lower": (larger_half, smaller_half),
            "full": (span - 1, span - 1),
            "causal": (span - 1, 0),
        }
        return by_name.get(self.pad, (0, 0))


@lru_cache(256)
def runs(cells: tuple[range, ...], length: int, mode: str) -> list[CellRun]:
    """Return the slice copies that gather `cells`, end to end, from an axis of this `length`. The longest comes first.

    `mode` is one of `PAD_MODES`. Constant padding is copied from nowhere, so its cells are in no run.
    """
    copies = []
    position = 0
    for remaining in cells:
        while remaining:
            count, source = _next_run(remaining, length, mode)
            if source is not None:
                copies.append((slice(position, position + count), source))
            position += count
            remaining = remaining[count:]
    return sorted(copies, key=lambda run: run[0].stop - run[0].start, reverse=True)


def as_slice(cells: range) -> slice:
    """Convert a range to a slice. A range that runs backwards to cell 0 has a negative stop, and a slice must not."""
    return slice(cells.start, cells.stop if cells.stop >= 0 else None, cells.step)


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up."""
    return (dividend + divisor - 1) // divisor


def _next_run(cells: range, length: int, mode: str) -> tuple[int, slice | None]:
    """Return how many of the first `cells` one slice of the input supplies, and that slice (None for a constant)."""
    cell = cells[0]
    step = cells.step
    if length == 1 and mode != "zeros":
        return len(cells), slice(0, 1)
    if mode in ("zeros", "edge") and not 0 <= cell < length:
        count = min(len(cells), len(range(cell, 0, step))) if cell < 0 else len(cells)
        edge = 0 if cell < 0 else length - 1
        return count, slice(edge, edge + 1) if mode == "edge" else None
    # The padded axis repeats. Each period is the input, followed in the mirroring modes by the input backwards.
    period = {"reflect": 2 * length - 2, "symmetric": 2 * length}.get(mode, length)
    phase = cell % period
    if phase < length:
        sources = range(phase, length, step)[: len(cells)]
    else:
        mirror = period - 1 if mode == "symmetric" else period
        sources = range(mirror - phase, mirror - period, -step)[: len(cells)]
    return len(sources), as_slice(sources)


def _span(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1

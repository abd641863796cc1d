"""Sliding windows: where they lie, the padded input that they see, and that input unfolded into `col`."""

from math import prod

import numpy as np

from convcli import limits, notation
from convcli.engine import patches, pooling
from convcli.engine.arrays import Allocate, Array, Readable, in_memory
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape, WindowGeometry
from convcli.layers.dtypes import choose_types, is_integer_valued, magnitude
from convcli.layers.layer import Layer, SubtractZeroPoint, after_steps
from convcli.layers.records import ArrayInfo, Padding
from convcli.layers.settings import Description
from convcli.layout import window_letters


class Sliding(Layer):
    """What convolution, pooling and edge strength have in common."""

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        if not self.input.rank and description.kind != "dense":
            raise MisfitError(f"the input has shape {self.input.shape}, with no axis for a window to slide along")
        self.padding = Padding(description.pad_mode, description.pad_value)
        if self.input_zeros[0]:
            self.steps = (SubtractZeroPoint(),)

    def _needs(self, region: Tile) -> list[Tile]:
        axes = zip(self.geometry, region.sides, strict=True)
        sides = (axis.sources(outputs, self.padding.mode) for axis, outputs in axes)
        return [Tile((region.images, range(self.input.shape[1]), *sides))]


def window_size(size: Shape, x: ArrayInfo) -> Shape:
    """One number is a square, but on an input of one row it lies along that row."""
    return notation.per_axis(size, "size", x.rank, along_row=x.is_row)


def place_windows(description: Description, x: ArrayInfo, size: Shape) -> WindowGeometry:
    """Work out where windows of this size lie. A pooling window moves by its own size, unless a stride is given."""
    stride = description.stride or (size if description.kind == "pool" else 1)
    along_row = x.is_row and size[0] == 1
    window = notation.window(
        len(size),
        stride,
        description.pad,
        description.dilation,
        description.output_padding,
        description.ceil,
        along_row,
    )
    if description.transposed:
        return window.bind_transposed(x.shape[2:], size)
    try:
        return window.bind(x.shape[2:], size)
    except MisfitError as error:
        if x.signal_axis is None or size[1 - x.signal_axis] == 1:
            raise
        # The usual advice is to pad, which would mix a signal with zeros on both sides of it.
        raise MisfitError(error.message, _advice_for_a_signal(description, x.signal_axis, max(size))) from None


def _advice_for_a_signal(description: Description, axis: int, length: int) -> str:
    line, size, kernel = ("row", (1, length), "1,2,1") if axis else ("column", (length, 1), "'1;2;1'")
    if "kernel" in description.given or description.kind == "edges":
        return (
            f"The input is a single {line}. Give a kernel that is also a {line}, such as {kernel}, "
            "box5 or 'gaussian(2)'."
        )
    return f"The input is a single {line}. To slide along it, give {setting('size', notation.commas(size))}."


def pad_fill(layer: Layer) -> float:
    """What the sums see in constant padding. Unless that has a value, it holds the zero point, which they see as 0."""
    value, zero = layer.padding.value, layer.input_zeros[0]
    if value is None:
        return 0
    return int(value) - zero if zero else value or 0


def input_range(layer: Layer) -> tuple[int, int]:
    """For integers, bounds on what the windows see."""
    low, high = layer.input.extent
    zero, fill = layer.input_zeros[0], int(pad_fill(layer))
    return min(low - zero, fill), max(high - zero, fill)


def padded(layer: Layer, x: Readable, dtype: np.dtype | None = None) -> PaddedInput:
    """Add the layer's padding to an input that has been through its steps. It is read as `dtype`, or the work's."""
    dtype = layer.types.work if dtype is None else dtype
    if layer.padding.counts:
        return PaddedInput(x, layer.geometry, dtype, layer.padding.mode, pad_fill(layer))
    neutral = 0 if layer.reduction.is_average else pooling.lowest(dtype)
    return PaddedInput(x, layer.geometry, dtype, "zeros", neutral)


def padded_input(layer: Layer, x: Readable) -> PaddedInput:
    """What the layer's windows see of its input."""
    return padded(layer, after_steps(layer, x))


def window_sums(layer: Layer, xs: list[Readable], region: Tile) -> Array:
    """What the windows themselves give, before any step changes their sums."""
    return layer.replace(steps=()).sums([after_steps(layer, x) for x in xs], region)


def window_cells(geometry: WindowGeometry, cell: Tile) -> tuple[range, ...]:
    """The input cells under the window of one output, along each axis."""
    return tuple(axis.window(side[0]) for axis, side in zip(geometry, cell.sides, strict=True))


def centre_cells(geometry: WindowGeometry, tile: Tile) -> Tile:
    """The input cells at the centres of a tile's windows."""
    sides = []
    for axis, outputs in zip(geometry, tile.sides, strict=True):
        # An even window has two centres: take the one that `same` or `same-lower` leaves in place.
        offset = axis.span // 2 if axis.before > axis.after else (axis.span - 1) // 2
        starts = axis.tap(0, outputs)
        sides.append(range(starts.start + offset, starts.stop + offset, starts.step))
    return Tile((tile.images, tile.channels, *sides))


def col_row(geometry: WindowGeometry, cell: Tile) -> int:
    """The row of `col` for one output's position."""
    row = cell.images[0]
    for axis, side in zip(geometry, cell.sides, strict=True):
        row = row * axis.outputs + side[0]
    return row


def axis_names(geometry: WindowGeometry, prefix: str = "") -> list[str]:
    return [prefix + letter for letter in window_letters(len(geometry))]


def describe_window(layer: Layer) -> str:
    words = notation.describe_window(layer.geometry)
    if any(layer.geometry.pad):
        words += notation.describe_border(layer.padding.mode, layer.padding.value)
    return words


# The whole `col` matrix and its adjoint, with their shapes and types checked.


def bare_window(description: Description) -> Description:
    """Describe a layer that is never run, and only places windows as a convolution would."""
    return description.replace(kind="pool", mode="avg", count_pad=True, stride=description.stride or 1)


def in_own_type(source: PaddedInput) -> PaddedInput:
    """Read the input in its own type, unless that cannot hold the pad value."""
    dtype, value = source.x.dtype.newbyteorder("="), source.fill
    if value and dtype.kind != "f":
        dtype = np.promote_types(dtype, np.min_scalar_type(int(value)) if is_integer_valued(value) else np.float64)
    return source._replace(dtype=np.dtype(float) if dtype.kind == "O" else dtype)


def unfold(source: PaddedInput, allocate: Allocate = in_memory) -> Array:
    """Make `col`."""
    shape = source.geometry.col_shape(*source.x.shape[:2])
    limits.enforce(prod(shape) * source.dtype.itemsize, limits.RESULT_BYTES, "bytes in col")
    col = allocate(shape, source.dtype)
    patches.unfold(source, col)
    return col


def require_col(col: Array, shape: Shape, geometry: WindowGeometry) -> None:
    if col.ndim != 2:
        raise ConvError(f"col must be a matrix, but its shape is {col.shape}")
    expected = geometry.col_shape(*shape[:2])
    if col.shape != expected:
        raise MisfitError(
            f"col has shape {col.shape}, but for this input and window it must have shape {expected}",
            "col needs N*OH*OW rows and C*FH*FW columns. Give the same shape, size, stride and padding as for im2col.",
        )


def fold(col: Array, layer: Layer, allocate: Allocate = in_memory) -> Array:
    """col2im: add each cell of `col` to the cell of the layer's input, (N, C, ...), that it came from."""
    geometry, mode = layer.geometry, layer.padding.mode
    require_col(col, layer.input.shape, geometry)
    overlaps = geometry.taps * (1 if mode == "zeros" else prod(geometry.outputs))
    bound = None if col.dtype.kind == "f" else magnitude(col) * overlaps
    x = allocate(layer.input.shape, choose_types(col.dtype, bound).result)
    patches.fold(col, geometry, mode, x)
    return x

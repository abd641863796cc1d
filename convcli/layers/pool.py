"""Max, average and median pooling, and the mean of each whole map that model files have."""

from math import prod
from typing import cast

import numpy as np

from convcli import backends, limits
from convcli.costs import Costs
from convcli.engine import pooling
from convcli.engine.arrays import Allocate, Array, Readable, Scratch, empty_in_order, memory_order
from convcli.engine.backend import Backend, stored, without_axes, without_overflow
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, setting
from convcli.geometry import Axis, Shape, WindowGeometry
from convcli.layers import sliding
from convcli.layers.dtypes import FLOAT64, Types, choose_types, fits, is_integer_valued, magnitude, precision
from convcli.layers.layer import Layer, SubtractZeroPoint, after_steps, types_for_sums, wanted_dtype
from convcli.layers.quantizing import centred_type
from convcli.layers.records import ArrayInfo, Gradients, Reduction, Terms, UnfoldedMatrix
from convcli.layers.settings import Description, settings_of
from convcli.layers.sliding import Sliding
from convcli.notation import times

_FLOAT32_TERMS = 256  # Longer sums are done in float64, which keeps them as accurate as the result's type.
_EXACT_AVERAGES = 2**40  # The average of a smaller sum rounds from its float64 as it does from its true value.
_OPERATIONS: dict[str, pooling.Operation] = {"max": "max", "avg": "average", "average": "average", "median": "median"}


class Pool(Sliding):
    settings = settings_of("pool")

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        operation = _OPERATIONS[description.mode]
        is_average = operation == "average"
        self.geometry = sliding.place_windows(description, self.input, self._size())
        limits.enforce(self.geometry.taps, max(limits.KERNEL_CELLS, prod(self.input.shape[2:])), "window cells")
        self.reduction = Reduction(operation, self.geometry.taps if is_average else 0)
        # Padding counts once it is given values of its own.
        counts = self.padding.mode != "zeros" or self.padding.value is not None
        if is_average and description.count_pad is not None:
            counts = description.count_pad
        self.padding = self.padding._replace(counts=counts)
        types = self._average_types() if is_average else self._picking_types()
        self._set_output((*self.input.shape[:2], *self.geometry.outputs), types)
        self._refuse_empty_windows()

    @property
    def costs(self) -> Costs:
        return Costs("pool", self.output.shape, self.geometry, (prod(self.output.shape), self.geometry.taps))

    def describe(self) -> str:
        taken = self.reduction.noun
        size = times(self.geometry.size)
        if self.description.global_:
            return f"{taken} of each whole {size} channel"
        words = f"{taken} of each {size} window, {sliding.describe_window(self)}"
        if self.reduction.is_average and any(self.geometry.pad):
            words += ", which counts as input" if self.padding.counts else ", which is ignored"
        return words

    def matrices(self) -> dict[str, UnfoldedMatrix]:
        def col(x: Readable, allocate: Allocate) -> Array:
            return sliding.unfold(sliding.padded_input(self, x), allocate).reshape(-1, self.geometry.taps)

        positions = " ".join(sliding.axis_names(self.geometry, "o"))
        cells = " ".join(sliding.axis_names(self.geometry))
        return {"col": UnfoldedMatrix(f"(n {positions} c) by ({cells})", col)}

    def divisors(self, tile: Tile) -> Array | None:
        if not self.reduction.is_average:
            return None
        blank = _pooled(self, np.broadcast_to(0, self.input.shape))
        return np.atleast_1d(blank.divisors(tile, np.dtype(np.int64)))

    def accumulator_range(self) -> tuple[int, int]:
        low, high = sliding.input_range(self)
        terms = max(1, self.reduction.length)
        return low * terms, high * terms

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        pooled = _pooled(self, xs[0])

        def backend_for(source: PaddedInput) -> Backend:
            return backends.pool(pooled._replace(source=source), region, self.epilogue.activation.whole_channels)

        if self.reduction.is_average and self.input.dtype.kind == "f":
            return without_overflow(backend_for, pooled.source, pooled.source.needs, lambda: self.geometry.taps)
        return backend_for(pooled.source)

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        pooled, size = _pooled(self, xs[0]), self.geometry.size
        cells = sliding.window_cells(self.geometry, cell)
        mask = pooled.takes_part(cell, Tile.whole(size))
        takes_part = np.broadcast_to(mask, (*size, *cell.shape[2:])).reshape(size)
        return Terms(
            pooled.source.read(Tile((*cell[:2], *cells)))[0],
            [f"channel {cell.channels[0]}"],
            cells=cells,
            takes_part=takes_part,
            winner=None if self.reduction.is_average else pooling.winners(pooled, cell, Scratch()).item(),
            divisor=int(takes_part.sum()) if self.reduction.is_average else None,
            col_row=sliding.col_row(self.geometry, cell) * self.output.shape[1] + cell.channels[0],
        )

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        dx = empty_in_order(self.input.shape, types.result, memory_order(xs[0]), allocate)
        pooling.backward(_pooled(self, xs[0]), dsums, dx)
        return Gradients([dx])

    def _gradient_types(self, dout: Readable) -> Types:
        if self.reduction.is_average:
            dtype = choose_types(self.input.dtype, None, wanted_dtype(self.description)).work
        elif self.input.dtype.kind != "f" and dout.dtype.kind != "f":
            bound = magnitude(dout) * prod(self.geometry.outputs)
            dtype = choose_types(dout.dtype, bound).result if bound < 2**63 else FLOAT64
        else:
            dtype = precision(self.input.dtype)
        return Types(dtype, dtype)

    def _size(self) -> Shape:
        description = self.description
        if not description.global_:
            return sliding.window_size(description.size or (2,), self.input)
        if unused := [name for name in description.given if name in ("size", "stride", "pad", "dilation")]:
            raise ConvError(
                f"global pooling uses each whole channel as its window, so {setting(unused[0])} does not apply",
                f"Remove {setting(unused[0])}.",
            )
        return self.input.shape[2:]

    def _average_types(self) -> Types:
        description, wanted = self.description, wanted_dtype(self.description)
        pad_value = self.padding.value or 0
        if self.input.dtype.kind != "f" and is_integer_valued(pad_value) and not self.input.extra:
            bound = max(map(abs, self.accumulator_range()))
            is_hardware = description.is_quantized or description.rounding or description.overflow
            is_past_floats = wanted is not None and wanted.kind != "f" and _EXACT_AVERAGES < bound < 2**63
            if is_hardware or is_past_floats:
                return self._in_the_input_s_type(choose_types(self.input.dtype, bound, wanted))
        types = choose_types(self.input.dtype, None, wanted)
        needs_float64 = self.geometry.taps > _FLOAT32_TERMS or not fits(pad_value, types.work)
        return types._replace(work=FLOAT64) if needs_float64 else types

    def _picking_types(self) -> Types:
        dtype, wanted = self.input.dtype, wanted_dtype(self.description)
        result = dtype if wanted is None else wanted
        if dtype.kind == "f":
            return Types(precision(dtype), result)
        value = self.padding.value
        if value is not None and not (is_integer_valued(value) and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max):
            raise ConvError(
                f"the pad value {value} does not fit in the input's type, {dtype}",
                f"Use another value, or remove {setting('pad_value')}.",
            )
        work = centred_type(self.input_zeros[0], self.input.magnitude) if self.input_zeros[0] else dtype
        bound = max(map(abs, sliding.input_range(self)))
        if self.description.is_quantized:
            return self._in_the_input_s_type(choose_types(dtype, bound, wanted)._replace(work=work))
        return Types(work, result, bound, self.input.word)

    def _in_the_input_s_type(self, types: Types) -> Types:
        """Pooled values are like the input's, unless a type is given or a shift changes them."""
        if self.description.dtype is None and self.description.right_shift is None:
            return types._replace(result=self.input.dtype, stated=self.input.word)
        return types

    def _refuse_empty_windows(self) -> None:
        if self.padding.counts or not any(self.geometry.pad):
            return
        for axis in self.geometry:
            # Only a dilation wider than the input can leave a window in the middle without a cell.
            ends = [range(1), range(axis.outputs - 1, axis.outputs)]
            suspects = [range(axis.outputs)] if axis.dilation > axis.length else ends
            if not all(pooling.counts(axis, outputs, range(axis.length)).all() for outputs in suspects):
                raise ConvError(
                    f"with {axis.before} cells of padding before the input and {axis.after} after it, "
                    f"a window of size {axis.kernel} holds only padding",
                    f"Use less padding, or give the padding a value with {setting('pad_value')}.",
                )


def pooled_input(layer: Layer, x: Readable) -> pooling.PoolingInput:
    """A pooling layer's input, as the engine's pooling takes it."""
    return _pooled(layer, after_steps(layer, x))


def _pooled(layer: Layer, x: Readable) -> pooling.PoolingInput:
    """Exact sums are not divided here, but while the epilogue rounds them."""
    source = sliding.padded(layer, x)
    operation = cast(pooling.Operation, layer.reduction.operation)
    skips_nan = layer.reduction.picks and layer.input.missing is not None
    return pooling.PoolingInput(source, operation, layer.padding.counts, not layer.types.exact, skips_nan)


class Mean(Layer):
    """A model's mean of each whole map. Unlike global pooling, it may drop the maps' axes.

    With integers it only sums: runtimes fold the division into the factor, each in its own way.
    """

    settings = settings_of("activation") - {"activation"} | {"flattens"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        images, channels, *sides = self.input.shape
        self.reduction = Reduction("mean", prod(sides))
        bound = None
        if description.is_quantized:
            self.steps = (SubtractZeroPoint(),)
            bound = (self.input.magnitude + abs(self.input_zeros[0])) * prod(sides)
        kept_axes = [] if description.flattens else [1] * len(sides)
        self._set_output((images, channels, *kept_axes), types_for_sums(description, self.input.dtype, bound))

    def describe(self) -> str:
        return f"the mean of each whole {times(self.input.shape[2:])} channel"

    def _needs(self, region: Tile) -> list[Tile]:
        return [Tile((region.images, *Tile.whole(self.input.shape)[1:]))]

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        sides = self.input.shape[2:]
        whole_map = WindowGeometry(Axis(side, side, 1, 1, 0, 0, 1) for side in sides)
        is_accurate_in_work_type = self.description.is_quantized or self.reduction.length <= _FLOAT32_TERMS
        source = PaddedInput(xs[0], whole_map, self.types.work if is_accurate_in_work_type else FLOAT64)
        pooled = pooling.PoolingInput(source, "average", False, divides=not self.description.is_quantized)
        if len(region) == len(self.input.shape):
            return backends.pool(pooled, region, False)
        with_axes = backends.pool(pooled, Tile((*region, *[range(1)] * len(sides))), False)
        return without_axes(with_axes, range(2, len(self.input.shape)))

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        values = self._maps(xs[0], cell)[0]
        labels, cells = [f"channel {cell.channels[0]}"], Tile.whole(self.input.shape).sides
        if self.description.is_quantized:
            return Terms(values.astype(np.int64), labels, None, cells)
        return Terms(values.astype(FLOAT64), labels, np.full(values.shape, 1 / self.reduction.length), cells)

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        shares = stored(dsums, dtype=types.result).reshape(*self.input.shape[:2], *[1] * self.input.rank)
        return Gradients([np.broadcast_to(shares / self.reduction.length, self.input.shape).copy()])

    def _maps(self, x: Readable, tile: Tile) -> Array:
        return x[Tile((*tile[:2], *Tile.whole(self.input.shape).sides)).slices]

"""Max and average pooling."""

from math import prod

import numpy as np

from convcli import backends, limits
from convcli.costs import Costs
from convcli.engine import pooling
from convcli.engine.arrays import Allocate, Array, Readable, Scratch, memory_order, ordered
from convcli.engine.backend import Backend, without_overflow
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, setting
from convcli.geometry import Shape
from convcli.layers import unfolding
from convcli.layers.description import Description
from convcli.layers.dtypes import FLOAT64, Types, choose_types, fits, is_whole, magnitude, precision
from convcli.layers.quantizing import centred_type
from convcli.layers.records import ArrayInfo, Gradients, Terms
from convcli.layers.sliding import Sliding
from convcli.notation import times

_FLOAT32_TERMS = 256  # Longer sums are done in float64, which keeps them as accurate as the result's type.
_EXACT_AVERAGES = 2**40  # The average of a smaller sum rounds from its float64 as it does from its true value.


class Pool(Sliding):
    settings = Sliding.settings - {"activation"} | {"mode", "global_", "ceil", "count_pad"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        self.average, size = description.parsed("mode") != "max", self._size()
        self.geometry = self.geometry_for(size, description)
        limits.enforce(self.geometry.taps, max(limits.KERNEL_CELLS, prod(self.input.shape[2:])), "window cells")
        valued = self.pad_mode != "zeros" or self.pad_value is not None
        self.padding_counts = valued if description.count_pad is None or not self.average else description.count_pad
        self.sum_length = self.geometry.taps if self.average else 0
        self.types = self._average_types() if self.average else self._maximum_types()
        self._set_output((*self.input.shape[:2], *self.geometry.outputs))
        self._refuse_empty_windows()

    @property
    def costs(self) -> Costs:
        return Costs("pool", self.output.shape, self.geometry, (prod(self.output.shape), self.geometry.taps))

    def describe(self) -> str:
        taken, size = "average" if self.average else "maximum", times(self.geometry.size)
        if self.description.global_:
            return f"{taken} of each whole {size} map"
        counts = f", which {'counts' if self.padding_counts else 'does not count'}" * (
            self.average and any(self.geometry.pad)
        )
        return f"{taken} of each {size} window, {self.describe_window()}{counts}"

    def source(self, x: Readable) -> PaddedInput:
        source = super().source(x)
        if self.padding_counts:
            return source
        return source._replace(mode="zeros", fill=0 if self.average else pooling.lowest(source.dtype))

    def pooled(self, x: Readable) -> pooling.Pooled:
        return pooling.Pooled(self.source(x), self.average, self.padding_counts, divides=not self.types.exact)

    def counts(self, tile: Tile) -> Array | None:
        if not self.average:
            return None

        def divisors() -> Array:
            return np.atleast_1d(self.pooled(np.broadcast_to(0, self.input.shape)).divisors(tile, np.dtype(np.int64)))

        return self.once(("counts", tile.sides), divisors)

    @property
    def accumulator_extent(self) -> tuple[int, int]:
        low, high = self.seen_extent
        return low * max(1, self.sum_length), high * max(1, self.sum_length)

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        pooled = self.pooled(xs[0])

        def backend_for(source: PaddedInput) -> Backend:
            return backends.pool(pooled._replace(source=source), region, self.activation.whole_channels)

        if self.average and self.input.dtype.kind == "f":
            return without_overflow(backend_for, pooled.source, pooled.source.needs, lambda: self.geometry.taps)
        return backend_for(pooled.source)

    @property
    def matrix_axes(self) -> dict[str, str]:
        return {"col": f"(n {' '.join(self._axis_names('o'))} c) by ({' '.join(self._axis_names())})"}

    def col(self, x: Readable, allocate: Allocate) -> Array:
        return unfolding.im2col(self.source(x), allocate).reshape(-1, self.geometry.taps)

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        pooled, cells = self.pooled(xs[0]), self.window_cells(cell)
        values = pooled.source.read(Tile((*cell[:2], *cells)))[0]
        mask = pooled.takes_part(cell, Tile.whole(self.geometry.size))
        takes_part = np.broadcast_to(mask, (*self.geometry.size, *cell.shape[2:])).reshape(self.geometry.size)
        return Terms(
            values,
            [f"channel {cell.channels[0]}"],
            cells=cells,
            takes_part=takes_part,
            winner=None if self.average else pooling.winners(pooled, cell, Scratch()).item(),
            divisor=int(takes_part.sum()) if self.average else None,
            col_row=self.col_row(cell) * self.output.shape[1] + cell.channels[0],
        )

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        dx = ordered(self.input.shape, types.result, memory_order(xs[0]), allocate)
        pooling.backward(self.pooled(xs[0]), dsums, dx)
        return Gradients([dx])

    def _gradient_types(self, dout: Readable) -> Types:
        dtype = precision(self.input.dtype)
        if not self.average and self.input.dtype.kind != "f" and dout.dtype.kind != "f":
            bound = magnitude(dout) * prod(self.geometry.outputs)
            dtype = choose_types(dout.dtype, bound).result if bound < 2**63 else FLOAT64
        elif self.average:
            dtype = choose_types(self.input.dtype, None, self.description.parsed("dtype")).work
        return Types(dtype, dtype)

    def _size(self) -> Shape:
        given = self.description
        if not given.global_:
            return self.size_of(2 if given.size is None else given.size)
        if unused := [name for name in given.given if name in ("size", "stride", "pad", "dilation")]:
            raise ConvError(f"global pooling takes each whole map, so it has no use for {setting(unused[0])}")
        return self.input.shape[2:]

    @property
    def _requantizes(self) -> bool:
        return self.is_quantized or (self.average and self.types.exact)

    def _average_types(self) -> Types:
        given, wanted = self.description, self.description.parsed("dtype")
        if self.input.dtype.kind != "f" and is_whole(self.pad_value or 0) and not self.input.extra:
            bound = max(map(abs, self.accumulator_extent))
            is_hardware = self.is_quantized or given.rounding is not None or given.overflow is not None
            is_past_floats = wanted is not None and wanted.kind != "f" and _EXACT_AVERAGES < bound < 2**63
            if is_hardware or is_past_floats:
                return self._keeping_the_word(choose_types(self.input.dtype, bound, wanted))
        types = choose_types(self.input.dtype, None, wanted)
        needs_float64 = self.geometry.taps > _FLOAT32_TERMS or not fits(self.pad_value or 0, types.work)
        return types._replace(work=FLOAT64) if needs_float64 else types

    def _maximum_types(self) -> Types:
        dtype, value, wanted = self.input.dtype, self.pad_value, self.description.parsed("dtype")
        result = dtype if wanted is None else wanted
        if dtype.kind == "f":
            return Types(precision(dtype), result)
        if value is not None and not (is_whole(value) and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max):
            raise ConvError(f"the pad value {value} does not fit the input's type, {dtype}", "Use another, or none.")
        work = centred_type(self.input_zeros[0], self.input.magnitude) if self.input_zeros[0] else dtype
        bound = max(map(abs, self.seen_extent))
        if self.is_quantized:
            return self._keeping_the_word(choose_types(dtype, bound, wanted)._replace(work=work))
        return Types(work, result, bound, self.input.word)

    def _keeping_the_word(self, types: Types) -> Types:
        """Pooled values are like the input's, unless a shift has made them others."""
        keeps_word = self.description.dtype is None and self.description.right_shift is None
        return types._replace(result=self.input.dtype, stated=self.input.word) if keeps_word else types

    def _refuse_empty_windows(self) -> None:
        if self.padding_counts or not any(self.geometry.pad):
            return
        for axis in self.geometry:
            ends = (range(1), range(axis.outputs - 1, axis.outputs))
            # Only a dilation wider than the input can leave a window in the middle without a cell.
            suspects = [range(axis.outputs)] if axis.dilation > axis.length else ends
            if not all(pooling.counts(axis, outputs, range(axis.length)).all() for outputs in suspects):
                raise ConvError(
                    f"with padding {axis.before} and {axis.after}, a window of {axis.kernel} holds only padding",
                    f"Use less padding, or give it a value with {setting('pad_value')}.",
                )

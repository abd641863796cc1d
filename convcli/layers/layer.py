"""The questions that every kind of layer answers.

A layer makes sums from its inputs. What follows them is data: a bias, an activation and the result's type or, in an
integer layer, a `Requantization`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from functools import partial
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from convcli import backends, limits
from convcli.costs import Costs
from convcli.engine import workers
from convcli.engine.arrays import (
    Allocate,
    Array,
    Readable,
    along_channels,
    by_tile,
    in_memory,
    memory_order,
    order_like,
    ordered,
)
from convcli.engine.backend import Backend, Program, TileTransform, fill, program, stored
from convcli.engine.convolution import once
from convcli.engine.rounding import Factor, Requantization, Seen
from convcli.engine.tiles import Tile, Tiling, tile_shape
from convcli.errors import ConvError, setting
from convcli.geometry import Shape, WindowGeometry
from convcli.layers import quantizing
from convcli.layers.activations import LINEAR, Activation, Function
from convcli.layers.description import Description
from convcli.layers.dtypes import FLOAT64, Types, choose_types, magnitude, precision
from convcli.layers.quantizing import QUANTIZING, STORING
from convcli.layers.records import ArrayInfo, Gradients, Terms
from convcli.layers.training import Training
from convcli.layers.weights import Weights

_HELD_GRADIENT_BYTES = 2**26  # A larger gradient of the sums is worked out again each time that it is read.
_REQUANTIZED_AT_ONCE = 2**15


class Layer(ABC):
    settings: ClassVar[frozenset[str]] = frozenset({"from_", "activation", "dtype", "name", "may_use_floats"}) | STORING
    """The fields of a description that this kind reads."""

    output: ArrayInfo
    types: Types
    geometry = WindowGeometry()
    weights: Weights | None = None
    bias: Array | None = None
    requantization: Requantization | None = None
    sum_length = 0
    """How many terms each sum has; 0 if values are only moved or picked."""
    average = False
    """Its sums are divided by the number of their terms."""
    is_definite = False
    """Even its floats are defined to the bit, or else to this `slack`."""
    slack: float = 0
    prepared: dict[object, Any] | None = None
    """Where its weights never change, what the engine makes of them is kept here."""
    channel_unit = 1
    """Its output channels are computed in groups of this many."""

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        given = description.given
        if unused := [name for name in given if name not in self.settings]:
            raise ConvError(f"{setting(unused[0])} does not apply to this {description.kind} layer", "Leave it out.")
        self.description, self.inputs, self.input = description, inputs, inputs[0]
        self.activation: Activation = description.parsed("activation")
        self.training = Training.of(description)
        self.is_quantized = not QUANTIZING.isdisjoint(given)
        self.input_zeros = quantizing.input_zeros(description, [each.word for each in inputs], self.is_quantized)

    @abstractmethod
    def describe(self) -> str:
        """What it does, for the summary."""

    @abstractmethod
    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        """The way to compute the sums."""

    @abstractmethod
    def terms(self, xs: list[Readable], cell: Tile) -> Terms: ...

    @abstractmethod
    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        """Of the inputs and the weights."""

    @property
    def costs(self) -> Costs:
        return Costs(self.description.kind, self.output.shape)

    @property
    def notes(self) -> list[tuple[str, str]]:
        """Further lines for the summary, each with a label."""
        return []

    @property
    def biased(self) -> bool:
        return self.bias is not None and bool(self.bias.any())

    @property
    def matrix_axes(self) -> dict[str, str]:
        """Which of `col` and `col_W` it has, each with what its rows and its columns count."""
        return {}

    def col(self, x: Readable, allocate: Allocate) -> Array:
        raise NotImplementedError

    def col_w(self) -> Readable:
        raise NotImplementedError

    def needs(self, region: Tile) -> list[Tile]:
        """The block of each input that a region of the output depends on."""
        return [region.with_channels(range(each.shape[1])) for each in self.inputs]

    def forward(self, xs: list[Readable], out: Array, region: Tile) -> None:
        """Compute `region` of the output into `out`."""
        self.planned(xs, out, region, None, []).run()

    def planned(
        self, xs: list[Readable], out: Array, region: Tile, then: TileTransform | None, seen: list[Seen]
    ) -> Program:
        """`forward`, not yet run. `then` changes each finished tile, and `seen` collects what the tiles show."""

        def finish(sums: Array, tile: Tile) -> Array:
            if self.requantization:
                values = self._requantized(self.requantization, sums, tile, prod(region.shape), seen)
            else:
                values = self.types.checked(self.activation.overwriting(self.add_bias(sums, tile)), seen)
            return then(values, tile) if then else values

        return program(out, region, self.backend(xs, region), finish)

    def _requantized(self, how: Requantization, sums: Array, tile: Tile, cells: int, seen: list[Seen]) -> Array:
        """`cells` is the size of the whole job."""
        job = cells if self.prepared is None else None
        make = partial(backends.requantizer, self.bias, how, self.types.bound or 0, sums, tile.slices[1], job)
        compiled = (
            None if self.average else self.once(("requantizer", tile.channels, sums.shape, memory_order(sums)), make)
        )
        if compiled:
            values, found = compiled(sums)
            if not (found.misfits and how.overflow == "error"):  # NumPy finds the value that the error names.
                seen.append(found)
                return values
        values = np.empty_like(sums, self.types.result)
        for part in Tiling(tile, tile_shape(tile.shape, _REQUANTIZED_AT_ONCE, memory_order(sums))):
            totals = self.accumulators(sums[part.within(tile)], part)
            seen.append(Seen(0, (int(totals.min()), int(totals.max()))))
            activated = how.activated(totals, part.slices[1], self.counts(part))
            values[part.within(tile)] = self.types.in_word(activated, seen)
        return values

    def once[Made](self, what: object, make: Callable[[], Made]) -> Made:
        return once(self.prepared, what, make)

    def sums(self, xs: list[Readable], region: Tile) -> Array:
        out = ordered(region.shape, self.types.work, order_like(xs[0], len(region)))
        fill(out, region, self.backend(xs, region))
        return out

    def add_bias(self, sums: Array, tile: Tile) -> Array:
        def spread() -> Array | None:
            if self.bias is None or not self.biased:
                return None
            return along_channels(self.bias[tile.slices[1]].astype(sums.dtype), sums)

        bias = self.once(("bias", tile.channels, sums.shape[-1], sums.dtype, memory_order(sums)), spread)
        if bias is not None:
            sums += bias
        return sums

    def accumulators(self, sums: Array, tile: Tile) -> Array:
        """Exact sums with their bias, as int64."""
        return self.add_bias(sums.astype(np.int64), tile)

    def counts(self, tile: Tile) -> Array | None:
        """What an integer layer divides its sums by, if it averages."""
        return None

    @property
    def accumulator_extent(self) -> tuple[int, int]:
        """For exact work: the least and the greatest that any input could give."""
        bound = self.types.bound or 0
        return -bound, bound

    def backward(self, xs: list[Readable], dout: Readable, allocate: Allocate = in_memory) -> Gradients:
        quantizing.require_gradient(self.description)
        types, training = self._gradient_types(dout), self.training
        dsums = self.sums_gradient(xs, dout, types.work)
        if dsums is not dout and prod(dsums.shape) * dsums.dtype.itemsize <= _HELD_GRADIENT_BYTES:
            dsums = stored(dsums)
        found = self.gradients(xs, dsums, types, allocate)
        if self.weights is not None and found.dW is not None:
            dW = found.dW + training.kernel.gradient(self.weights.values) if training.kernel else found.dW
            found = found._replace(dW=np.ascontiguousarray(dW, types.result))
        if self.bias is not None:
            db = channel_totals(dsums, types.work) + (training.bias.gradient(self.bias) if training.bias else 0)
            found = found._replace(db=db.astype(types.result))
        return found

    def sums_gradient(self, xs: list[Readable], dout: Readable, dtype: np.dtype) -> Readable:
        """`dout`, taken back through the activation. The sums are computed again, so that none has to be kept."""
        activity = self.training.activity
        if self.activation is LINEAR and not activity:
            return dout

        def compute(tile: Tile) -> Array:
            unit = dout.shape[1] if self.activation.whole_channels else self.channel_unit
            whole = tile.with_channels(range(tile.channels.start // unit * unit, -(-tile.channels.stop // unit) * unit))
            z = self.add_bias(self.sums(xs, whole).astype(dtype, copy=False), whole)
            gradient = dout[whole.slices].astype(dtype, copy=False)
            if activity:
                gradient = gradient + activity.gradient(self.activation.forward(z)) / dout.shape[0]
            return self.activation.backward(z, gradient)[tile.within(whole)]

        return by_tile(dout.shape, dtype, memory_order(dout), compute)

    def penalty(self, out: Array | None) -> float | None:
        return None if self.weights is None else self.training.penalty(self.weights.values, self.bias, out)

    def in_float64(self, weights: Function, constants: Function) -> Self:
        """A twin for bounding errors, with one change made to its weights and another to what it adds or pads with."""
        twin = copy(self)
        twin.types, twin.requantization, twin.prepared = Types(FLOAT64, FLOAT64), None, None
        twin.bias = None if self.bias is None else constants(self.bias.astype(FLOAT64))
        return twin

    def _gradient_growth(self, dout: Readable) -> int:
        """For exact work: no gradient is more than this many times the largest of `dout`."""
        return 1

    def _gradient_types(self, dout: Readable) -> Types:
        inexact = choose_types(self.input.dtype, None, self.description.parsed("dtype")).work
        if not self.types.exact:
            return Types(np.promote_types(inexact, self.types.work), inexact)
        if dout.dtype.kind != "f" and not self.training.regularized:
            bound = max(magnitude(dout) * self._gradient_growth(dout), self.types.bound or 0)
            if bound < 2**63:
                return choose_types(self.input.dtype, bound)
        work = FLOAT64 if self.types.work.itemsize == 8 else inexact
        return Types(work, work)

    def _choose_types(self, dtype: np.dtype, bound: int | None) -> None:
        """`bound` limits every partial sum if all of them are whole."""
        stays_whole = self.activation.keeps_whole or self.is_quantized
        self.types = choose_types(dtype, bound if stays_whole else None, self.description.parsed("dtype"))

    def _choose_types_for_moving(self, dtype: np.dtype, bound: int) -> None:
        """Values that are only moved keep their type."""
        wanted = self.description.parsed("dtype")
        if self.activation is not LINEAR:
            self._choose_types(dtype, None if dtype.kind == "f" else bound)
        elif dtype.kind == "f":
            self.types = Types(precision(dtype), dtype if wanted is None else wanted)
        else:
            self.types = Types(dtype, dtype if wanted is None else wanted, bound, self.input.word)

    def _factor(self, channels: int) -> Factor:
        scales = quantizing.input_scales(self.description, 1)
        return quantizing.factor_of(self.description, channels, None if scales is None else scales[0])

    @property
    def _requantizes(self) -> bool:
        """Exact sums count as a hardware's accumulators once a setting speaks of hardware."""
        given = self.description
        speaks_of_words = given.rounding is not None or given.overflow is not None or self.types.word.is_narrow
        has_accumulators = self.types.exact and self.sum_length > 0 and self.types.result.kind != "f"
        is_plain = self.activation.clamp is not None and not self.input.extra
        return self.is_quantized or (speaks_of_words and has_accumulators and is_plain)

    def _set_output(self, shape: Shape) -> None:
        form = quantizing.factor_form(self.description, self.settings) if self.is_quantized else ()
        self.types = quantizing.stored_types(self.types, self.description, form, [each.word for each in self.inputs])
        magnitude = self.types.magnitude
        if self._requantizes:
            factor = self._factor(shape[1])
            self.requantization = quantizing.requantization(self.description, self.types, factor, bool(form))
            magnitude = self.types._replace(bound=self.requantization.largest(self.types.bound or 0)).magnitude
        limit_result(shape, self.types.result)
        is_row = self.input.is_row and len(shape) == 4 and shape[2] == 1
        self.output = self.input._replace(
            shape=shape,
            dtype=np.dtype(self.types.result),
            stated=self.types.word,
            magnitude=magnitude,
            is_row=is_row,
            extra=None,
        )

    def after_sums(self, bias: str = "bias", activation: str = "{}") -> list[str]:
        """What follows the sums, in these words."""
        is_activated = self.activation.name != LINEAR.name
        return [bias] * self.biased + [activation.format(self.activation.name)] * is_activated


def limit_result(shape: Shape, dtype: np.dtype) -> None:
    remedy = "Check the padding and the number of filters."
    limits.enforce(prod(shape) * dtype.itemsize, limits.RESULT_BYTES, "bytes of result", remedy)


def channel_totals(values: Readable, dtype: np.dtype) -> Array:
    wide, others = FLOAT64 if dtype.kind == "f" else dtype, (0, *range(2, len(values.shape)))
    tiles = Tiling(Tile.whole(values.shape), tile_shape(values.shape, 2**19, least=(1, values.shape[1])))
    parts: list[Array] = []
    workers.run(tiles, lambda tile, scratch: values[tile.slices].sum(others, wide), parts.append, 2**24)
    return np.sum(parts, 0).astype(dtype)

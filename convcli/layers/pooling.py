"""Max and average pooling."""

from math import prod
from typing import NamedTuple

import numpy as np

from convcli import limits
from convcli.engine import pooling
from convcli.engine.arrays import Allocate, Readable, memory_order, ordered
from convcli.engine.job import Path
from convcli.engine.overflow import OverflowProof
from convcli.engine.source import Source
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.geometry import Costs, Pair, Window
from convcli.layers.frames import Signal, magnitude
from convcli.layers.numbers import FLOAT64, Types, choose_types, fits, is_whole, precision
from convcli.layers.step import Gradients, Step

_FLOAT32_TERMS = 256  # Longer sums are done in float64, which keeps them as accurate as the result's type.


class Pool(NamedTuple):
    """Pooling as the user describes it."""

    size: Pair
    window: Window
    average: bool = False
    count_pad: bool | None = None
    """Whether padding counts in an average. If None, it does where the border gives it a value."""
    dtype: np.dtype | None = None

    def bind(self, signal: Signal) -> "PoolStep":
        return PoolStep(self, signal)


class PoolStep(Step):
    layer: Pool

    def __init__(self, layer: Pool, signal: Signal) -> None:
        self.layer, self.input = layer, signal
        self.plan = layer.window.bind(signal.shape[2:], layer.size)
        limits.enforce(self.plan.taps, max(limits.KERNEL_CELLS, prod(signal.shape[2:])), "window cells")
        mode, value = layer.window.border
        valued = mode != "zeros" or value is not None
        self.padding_counts = valued if layer.count_pad is None or not layer.average else layer.count_pad
        self.alpha = "none" if not signal.opaque else "weighted" if layer.average else "kept"
        self.types = self._average_types() if layer.average else self._maximum_types()
        self._describe_output(signal.shape[1])
        self._refuse_empty_windows()

    @property
    def costs(self) -> Costs:
        return Costs("pool", self.plan, self.output.shape, (prod(self.output.shape), self.plan.taps))

    def source(self, x: Readable) -> Source:
        mode, value = self.layer.window.border
        if self.padding_counts:
            return Source(self._seen(x), self.plan, self.types.work, mode, value or 0)
        return Source(
            self._seen(x), self.plan, self.types.work, fill=0 if self.layer.average else pooling.lowest(self.types.work)
        )

    def job(self, x: Readable) -> pooling.PoolJob:
        return pooling.PoolJob(self.source(x), self.layer.average, self.padding_counts, bool(self.input.opaque))

    def path(self, x: Readable, region: Tile) -> Path:
        job = self.job(x)

        def path_for(source: Source) -> Path:
            return pooling.Pool(job._replace(source=source), region)

        if self.layer.average and self.input.dtype.kind == "f":
            return OverflowProof(path_for, job.source, lambda: self.plan.taps)
        return path_for(job.source)

    def _backward(self, x: Readable, dout: Readable, allocate: Allocate) -> Gradients:
        dtype = np.promote_types(precision(self.input.dtype), self.types.work if self.layer.average else np.float32)
        if not self.layer.average and self.input.dtype.kind != "f" and dout.dtype.kind != "f":
            dtype = choose_types(dout.dtype, magnitude(dout) * prod(self.plan.outputs)).result
        dx = ordered(self.input.shape, dtype, memory_order(x), allocate)
        pooling.backward(self.job(x), dout, dx)
        return Gradients(dx)

    def _average_types(self) -> Types:
        types = choose_types(self.input.dtype, None, self.layer.dtype)
        needs_float64 = self.plan.taps > _FLOAT32_TERMS or not fits(self.layer.window.border.value or 0, types.work)
        return types._replace(work=FLOAT64) if needs_float64 else types

    def _maximum_types(self) -> Types:
        dtype, value = self.input.dtype, self.layer.window.border.value
        result = dtype if self.layer.dtype is None else self.layer.dtype
        if dtype.kind == "f":
            return Types(precision(dtype), result)
        if value is not None and not (is_whole(value) and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max):
            raise ConvError(f"the pad value {value} does not fit the input's type, {dtype}", "Use another, or none.")
        return Types(dtype, result, max(self.input.magnitude, abs(int(value or 0))))

    def _refuse_empty_windows(self) -> None:
        if self.padding_counts or not any(self.plan.pad):
            return
        for axis in self.plan:
            ends = (range(1), range(axis.outputs - 1, axis.outputs))
            # Only a dilation wider than the input can leave a window in the middle without a cell.
            suspects = [range(axis.outputs)] if axis.dilation > axis.length else ends
            if not all(pooling.counts(axis, outputs, range(axis.length)).all() for outputs in suspects):
                raise ConvError(
                    f"with padding {axis.before} and {axis.after}, a window of {axis.kernel} holds only padding",
                    "Use less padding, or give it a value with --pad-value.",
                )

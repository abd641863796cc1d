"""What follows a layer's sums: the bias, then the activation or the requantisation, then the result's type."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convcli import backends
from convcli.engine.arrays import Array, along_channels, memory_order
from convcli.engine.convolution import once
from convcli.engine.rounding import Requantization, TileStatistics
from convcli.engine.tiles import Tile, Tiling, tile_shape
from convcli.layers.activations import LINEAR, Activation
from convcli.layers.dtypes import Types
from convcli.layers.quantizing import FloatForm

_REQUANTIZED_AT_ONCE = 2**15

Cache = dict[object, object] | None
"""Where a layer keeps what it has prepared, if it will be run again with the same weights."""


class Epilogue(NamedTuple):
    types: Types
    bias: Array | None = None
    activation: Activation = LINEAR
    requantization: Requantization | None = None
    """How an integer layer scales and clamps its sums. It then includes the activation."""
    is_definite: bool = False
    """Even the layer's floats are defined to the bit, or else to within `slack`."""
    slack: float = 0
    float_form: FloatForm | None = None
    """How the values were quantised, if the layer has done that itself in float32."""

    @property
    def has_bias(self) -> bool:
        """A bias of zeros counts as none."""
        return self.bias is not None and bool(self.bias.any())

    def describe(self, bias: str = "bias", activation: str = "{}") -> list[str]:
        """The words for each step that does something."""
        words = [bias] if self.has_bias else []
        if self.activation.name != LINEAR.name:
            words.append(activation.format(self.activation.name))
        return words

    def add_bias(self, sums: Array, tile: Tile, cache: Cache = None) -> Array:
        """The bias is added in place."""
        if self.bias is None:
            return sums
        bias = self.bias

        def spread() -> Array | None:
            return along_channels(bias[tile.slices[1]].astype(sums.dtype), sums) if self.has_bias else None

        addend = once(cache, ("bias", tile.channels, sums.shape[-1], sums.dtype, memory_order(sums)), spread)
        if addend is not None:
            sums += addend
        return sums

    def accumulators(self, sums: Array, tile: Tile, cache: Cache = None) -> Array:
        """Exact sums with their bias, as int64."""
        return self.add_bias(sums.astype(np.int64), tile, cache)

    def apply(
        self,
        sums: Array,
        tile: Tile,
        seen: list[TileStatistics],
        divisors: Callable[[Tile], Array] | None,
        job_size: int,
        cache: Cache,
    ) -> Array:
        """Turn a tile's sums into its output. The sums may be overwritten.

        `seen` collects the range of the accumulators and the number of overflows. An integer average is divided by its
        `divisors` while it is rounded. `job_size` is the number of values in all tiles together.
        """
        rule = self.requantization
        if rule is None:
            return self.types.checked(self.activation.forward_in_place(self.add_bias(sums, tile, cache)), seen)
        values = None if divisors else self._requantize_compiled(rule, sums, tile, seen, job_size, cache)
        if values is not None:
            return values
        values = np.empty_like(sums, self.types.result)
        for part in Tiling(tile, tile_shape(tile.shape, _REQUANTIZED_AT_ONCE, memory_order(sums))):
            totals = self.accumulators(sums[part.within(tile)], part, cache)
            seen.append(TileStatistics(0, (int(totals.min()), int(totals.max()))))
            activated = rule.activated(totals, part.slices[1], divisors(part) if divisors else None)
            values[part.within(tile)] = self.types.apply_overflow(activated, seen)
        return values

    def _requantize_compiled(
        self, rule: Requantization, sums: Array, tile: Tile, seen: list[TileStatistics], job_size: int, cache: Cache
    ) -> Array | None:
        """None if NumPy has to do it: compiling does not pay, or an error must name the value that does not fit."""

        def compile_kernel() -> Callable[[Array], tuple[Array, TileStatistics]] | None:
            size = job_size if cache is None else None  # Compiling always pays for a layer that is kept.
            return backends.requantizer(self.bias, rule, self.types.bound or 0, sums, tile.slices[1], size)

        kernel = once(cache, ("requantizer", tile.channels, sums.shape, memory_order(sums)), compile_kernel)
        if kernel is None:
            return None
        values, tile_seen = kernel(sums)
        if tile_seen.misfits and rule.overflow == "error":
            return None
        seen.append(tile_seen)
        return values

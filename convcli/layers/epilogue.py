"""What follows a layer's sums: the bias, then the activation or the requantisation, then the result's type."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convcli import backends
from convcli.engine.arrays import Array, along_channels, memory_order
from convcli.engine.rounding import Requantization, TileStatistics
from convcli.engine.tiles import Tile, Tiling, tile_shape
from convcli.layers.activations import LINEAR, Activation
from convcli.layers.dtypes import Types
from convcli.layers.quantizing import FloatForm

_REQUANTIZED_AT_ONCE = 2**15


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

    def add_bias(self, sums: Array, tile: Tile) -> Array:
        """The bias is added in place."""
        if self.bias is not None and self.has_bias:
            sums += along_channels(self.bias[tile.slices[1]].astype(sums.dtype), sums)
        return sums

    def accumulators(self, sums: Array, tile: Tile) -> Array:
        """Exact sums with their bias, as int64."""
        return self.add_bias(sums.astype(np.int64), tile)

    def apply(
        self,
        sums: Array,
        tile: Tile,
        seen: list[TileStatistics],
        divisors: Callable[[Tile], Array] | None,
        job_size: int,
    ) -> Array:
        """Turn a tile's sums into its output. The sums may be overwritten.

        `seen` collects the range of the accumulators and the number of overflows. An integer average is divided by its
        `divisors` while it is rounded. `job_size` is the number of values in all tiles together.
        """
        rule = self.requantization
        if rule is None:
            return self.types.checked(self.activation.forward_in_place(self.add_bias(sums, tile)), seen)
        values = None if divisors else self._requantize_compiled(rule, sums, tile, seen, job_size)
        if values is not None:
            return values
        values = np.empty_like(sums, self.types.result)
        for part in Tiling(tile, tile_shape(tile.shape, _REQUANTIZED_AT_ONCE, memory_order(sums))):
            totals = self.accumulators(sums[part.within(tile)], part)
            seen.append(TileStatistics(0, (int(totals.min()), int(totals.max()))))
            activated = rule.activated(totals, part.slices[1], divisors(part) if divisors else None)
            values[part.within(tile)] = self.types.apply_overflow(activated, seen)
        return values

    def _requantize_compiled(
        self, rule: Requantization, sums: Array, tile: Tile, seen: list[TileStatistics], job_size: int
    ) -> Array | None:
        """None if NumPy has to do it: compiling does not pay, or an error must name the value that does not fit."""
        result = backends.requantized(sums, self.bias, rule, self.types.bound or 0, tile.slices[1], job_size)
        if result is None:
            return None
        values, tile_seen = result
        if tile_seen.misfits and rule.overflow == "error":
            return None
        seen.append(tile_seen)
        return values

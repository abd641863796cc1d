"""Making a bound layer go wrong in ways that no setting describes."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable, mapped, order_like
from convcli.engine.backend import Backend, elementwise_backend
from convcli.engine.tiles import Tile
from convcli.engine.word_type import WordType
from convcli.layers.activations import Function
from convcli.layers.dtypes import Types
from convcli.layers.layer import Layer
from convcli.layers.records import Gradients

_ROOM = 2**8  # No slip makes an exact sum grow by more, but one that is never reset.


def patched[Kind: Layer](layer: Kind, **attributes: Any) -> Kind:
    twin = copy(layer)
    twin.prepared = None
    for name, value in attributes.items():
        setattr(twin, name, value)
    return twin


def roomy[Kind: Layer](layer: Kind) -> Kind:
    """Exact work is done in types that were chosen for the right sums, and wrong ones may be larger."""
    if layer.types.bound is None or layer.input.dtype.kind == "f":
        return layer
    bound = min(max(layer.types.bound * _ROOM, 2**52), 2**63 - 1)
    types = layer.types._replace(work=np.dtype(np.float64 if bound <= 2**53 else np.int64), bound=bound)
    wide = layer.input._replace(magnitude=2 * layer.input.magnitude + 2**16, stated=WordType("int", 64))
    return patched(layer, types=types, input=wide)


def with_sums(slip: Callable[[Any, list[Readable], Tile], Array]) -> Callable[[Layer], Layer]:
    """`slip` makes a tile's sums from the right layer and its inputs, of which it may read any part."""

    def slipped(layer: Layer) -> Layer:
        right: Any = type(layer)

        class Slipped(right):  # type: ignore[misc]
            def backend(self, xs: list[Readable], region: Tile) -> Backend:
                plain = patched(self, __class__=right)
                return elementwise_backend(
                    lambda tile: slip(plain, xs, tile), region.shape, self.types.work, order_like(xs[0], len(region))
                )

            def needs(self, region: Tile) -> list[Tile]:
                return [Tile.whole(each.shape) for each in self.inputs]

        return patched(roomy(layer), __class__=Slipped)

    return slipped


def with_inputs(change: Function, dtype: np.dtype | None = None) -> Callable[[Layer], Layer]:
    """Each cell is changed as it is read, to a value of this type or else of its own."""
    return with_sums(lambda layer, xs, tile: layer.sums([mapped(x, change, dtype or x.dtype) for x in xs], tile))


def with_gradients(slip: Callable[[Any, list[Readable], Readable, Types], Gradients]) -> Callable[[Layer], Layer]:
    """`slip` makes the gradients from the right layer, its inputs and the gradient of its sums."""

    def slipped(layer: Layer) -> Layer:
        right: Any = type(layer)

        class Slipped(right):  # type: ignore[misc]
            def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
                return slip(patched(self, __class__=right), xs, dsums, types)

        return patched(layer, __class__=Slipped)

    return slipped


def indices(tile: Tile) -> tuple[Array, ...]:
    """Each axis's indices, in a form that broadcasts to the tile."""
    return np.ix_(*(np.arange(side.start, side.stop) for side in tile))

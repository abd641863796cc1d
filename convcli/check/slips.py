"""Planting bugs that no setting describes in a bound layer, to see whether one of them explains a file."""

from collections.abc import Callable

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable, mapped, order_like
from convcli.engine.backend import Backend, elementwise_backend
from convcli.engine.tiles import Tile
from convcli.engine.word_type import WordType
from convcli.layers.activations import Function
from convcli.layers.dtypes import Types
from convcli.layers.layer import Layer, Step
from convcli.layers.records import Gradients

type Bug = Callable[[Layer], Layer]
type WrongSums = Callable[[Layer, list[Readable], Tile], Array]
"""It makes a tile's sums from the right layer and its inputs, of which it may read any part."""
type WrongGradients = Callable[[Layer, list[Readable], Readable, Types], Gradients]
"""It makes the gradients from the right layer, its inputs and the gradient of its sums."""

_HEADROOM = 2**8  # No bug makes an exact sum grow by more, except a sum that is never reset.


class _ReplaceSums(Step):
    def __init__(self, wrong_sums: WrongSums) -> None:
        self.wrong_sums = wrong_sums

    def needs(self, layer: Layer, region: Tile) -> list[Tile]:
        return [Tile.whole(info.shape) for info in layer.inputs]

    def backend(self, layer: Layer, xs: list[Readable], region: Tile) -> Backend:
        order = order_like(xs[0], len(region))
        return elementwise_backend(lambda tile: self.wrong_sums(layer, xs, tile), region.shape, layer.types.work, order)


class _ReplaceGradients(Step):
    def __init__(self, wrong_gradients: WrongGradients) -> None:
        self.wrong_gradients = wrong_gradients

    def gradients(
        self, layer: Layer, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate
    ) -> Gradients:
        return self.wrong_gradients(layer, xs, dsums, types)


def with_sums(wrong_sums: WrongSums) -> Bug:
    return lambda layer: with_headroom(layer).replace(steps=(_ReplaceSums(wrong_sums), *layer.steps))


def with_inputs(change: Function, dtype: np.dtype | None = None) -> Bug:
    """Each cell is changed as it is read, to a value of this type or else of its own."""
    return with_sums(lambda layer, xs, tile: layer.sums([mapped(x, change, dtype or x.dtype) for x in xs], tile))


def with_gradients(wrong_gradients: WrongGradients) -> Bug:
    return lambda layer: layer.replace(steps=(_ReplaceGradients(wrong_gradients), *layer.steps))


def with_kernels(layer: Layer, kernels: Array) -> Layer:
    return layer.replace(parameters=layer.parameters._replace(kernels=kernels))


def with_epilogue(layer: Layer, **changes: object) -> Layer:
    return layer.replace(epilogue=layer.epilogue._replace(**changes))  # type: ignore[arg-type]


def with_headroom(layer: Layer) -> Layer:
    """Exact work is done in types that were chosen for the right sums, and wrong sums may be larger."""
    if layer.types.bound is None or layer.input.dtype.kind == "f":
        return layer
    bound = min(max(layer.types.bound * _HEADROOM, 2**52), 2**63 - 1)
    types = layer.types._replace(work=np.dtype(np.float64 if bound <= 2**53 else np.int64), bound=bound)
    wide = layer.input._replace(magnitude=2 * layer.input.magnitude + 2**16, stated=WordType("int", 64))
    return with_epilogue(layer, types=types).replace(input=wide)


def indices(tile: Tile) -> tuple[Array, ...]:
    """Each axis's indices, in a form that broadcasts to the tile."""
    return np.ix_(*(np.arange(side.start, side.stop) for side in tile))

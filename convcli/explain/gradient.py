"""One value of a gradient, worked out.

It is the sum over all outputs of their gradient times their slope against this one cell. The sums are linear, so those
slopes are the layer's own sums for an input, or weights, that are 1 in this cell and 0 elsewhere.
"""

from typing import NamedTuple

import numpy as np

from convcli.engine import pooling
from convcli.engine.arrays import Array, Readable, Scratch, by_tile, in_memory, memory_order
from convcli.engine.backend import stored
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, setting
from convcli.explain.matrices import named_sums_gradient
from convcli.explain.output import index_in
from convcli.explain.stages import find_stage, gradient_stages, prefix
from convcli.files.outbox import allocate_anywhere
from convcli.geometry import Shape
from convcli.layers.conv import weights_of
from convcli.layers.dtypes import FLOAT64
from convcli.layers.elementwise import Multiply, operands, product_slopes
from convcli.layers.layer import Layer, in_float64
from convcli.layers.pool import Pool, pooled_input
from convcli.layers.training import Training
from convcli.network.network import Network
from convcli.network.run import Run


class Part(NamedTuple):
    """What one layer's outputs give to the gradient. Both arrays have the shape of those outputs."""

    name: str
    """dout, or dz if that went back through an activation."""
    dsums: Array
    slopes: Array


class WorkedGradient(NamedTuple):
    stage: str
    place: Shape
    parts: list[Part]
    total: float
    value: float
    """The total and what a regularizer adds."""
    is_regularized: bool


@np.errstate(all="ignore")
def explain_gradient(network: Network, dout: Readable | None, stage: str, text: str) -> WorkedGradient:
    run = Run(network, dout, allocate_anywhere)
    stage = find_stage(run, stage).name
    own_prefix, _, name = stage.rpartition(".")
    if name not in ("dx", "dW", "db") or dout is None:
        raise ConvError(
            f"{setting('explain')} cannot work out {stage}",
            f"It takes the output, dx, dW or db. {setting('until')} makes an earlier layer's the output.",
        )
    backward = run.backward
    tensors = run.tensors
    values = next(each for each in gradient_stages(network, lambda: backward) if each.name == stage).values()
    place, parts, number = index_in(text, values.shape, stage), [], int(own_prefix or 1)
    readers = [each for each, sources in enumerate(network.sources, 1) if 0 in sources]
    for reader in readers if name == "dx" else [number]:
        layer, sources = network.layers[reader - 1], network.sources[reader - 1]
        xs = [tensors[source] for source in sources]
        if name == "dx":
            cell = network.layout.engine(place, missing=0)
            slopes = _of_input(
                layer, xs, [_one_at(x, None if source else cell) for x, source in zip(xs, sources, strict=True)]
            )
        else:
            slopes = _of_weight(layer, xs, place) if name == "dW" else _in_channel(layer, place[0])
        word, dsums = named_sums_gradient(layer, xs, backward.tensors[reader])
        shown = np.int64 if values.dtype.kind != "f" else FLOAT64
        parts.append(Part(prefix(network, reader) + word, stored(dsums).astype(shown), slopes.astype(shown)))
    total = sum((part.dsums * part.slopes).sum(where=part.slopes != 0).item() for part in parts)
    training = Training.of(network.layers[number - 1].description)
    is_regularized = bool({"dW": training.kernel, "db": training.bias}.get(name))
    return WorkedGradient(stage, place, parts, total, values[place].item(), is_regularized)


def _one_at(like: Readable, cell: Shape | None) -> Readable:
    def read(tile: Tile) -> Array:
        values = np.zeros(tile.shape)
        if cell is not None and all(place in side for place, side in zip(cell, tile, strict=True)):
            values[Tile.at(cell).within(tile)] = 1
        return values

    return by_tile(like.shape, FLOAT64, memory_order(like), read)


def _in_channel(layer: Layer, channel: int) -> Array:
    ones = np.zeros(layer.output.shape)
    ones[:, channel] = 1
    return ones


def _of_input(layer: Layer, xs: list[Readable], ones: list[Readable]) -> Array:
    twin, whole = in_float64(layer, np.asarray, np.zeros_like), Tile.whole(layer.output.shape)
    if isinstance(layer, Pool) and not layer.reduction.is_average:
        won = np.moveaxis(pooling.winners(pooled_input(layer, xs[0]), whole, Scratch()), 1, -1)
        picked = np.take_along_axis(np.asarray(twin.matrices()["col"].make(ones[0], in_memory)), won.reshape(-1, 1), 1)
        return np.moveaxis(picked.reshape(won.shape), -1, 1)
    if isinstance(layer, Multiply):
        return np.broadcast_to(
            sum(map(np.multiply, operands(layer, ones, whole), product_slopes(layer, xs, whole), strict=False)),
            whole.shape,
        )
    return twin.sums(ones, whole)


def _of_weight(layer: Layer, xs: list[Readable], place: Shape) -> Array:
    one = np.zeros(weights_of(layer).values.shape)
    one[place] = 1
    return in_float64(layer.with_weights(one), np.asarray, np.asarray).sums(xs, Tile.whole(layer.output.shape))

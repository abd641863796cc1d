"""A whole network in float64, with the interval in which each correct value lies."""

from collections.abc import Callable

import numpy as np

from convcli.check.interval import Interval, finite_size
from convcli.check.tolerance import Arithmetic, Bounded, finished, requantized, sums_of
from convcli.engine import workers
from convcli.engine.arrays import Scratch, mapped, placed
from convcli.engine.tiles import Tile, Tiling, tile_shape
from convcli.files.outbox import allocate_anywhere
from convcli.layers.dtypes import FLOAT64
from convcli.layers.layer import Layer
from convcli.network.network import Network

# A layer's mean uncertainty, as a share of its mean value. Deep networks would pass any share, and then any file.
_MOST_UNCERTAINTY = 2**-9
_MOST_UNCERTAIN_STEPS = 4  # The same for integers, as a mean number of steps.


def reference(network: Network, arithmetic: Arithmetic, region: Tile) -> Callable[[Tile], Interval]:
    """What is expected for each tile of `region`. Only the last layer's inputs are held, as far as they are needed."""
    regions, layer = network.regions(len(network.layers), region), network.layers[-1]
    step, earlier = _stepper(network, arithmetic), list(regions)[:-1]
    last_inputs = network.graph.sweep(
        earlier,
        {0: _input(network, arithmetic)},
        lambda number, inputs: step(number, inputs, regions[number]),
        wanted=network.sources[-1],
    )
    if layer.epilogue.requantization or layer.epilogue.is_definite:
        return lambda tile: requantized(layer, last_inputs, tile, arithmetic)
    return lambda tile: finished(layer, sums_of(layer, last_inputs, tile, arithmetic)[0], arithmetic)


def tensors_of(network: Network, arithmetic: Arithmetic, last: int) -> list[Bounded]:
    """The input, and the whole output of each layer up to the `last`."""
    tensors, step = [_input(network, arithmetic)], _stepper(network, arithmetic)
    for number, sources in enumerate(network.sources[:last], 1):
        tensors.append(step(number, [tensors[source] for source in sources], Tile.whole(network.infos[number].shape)))
    return tensors


def _stepper(network: Network, arithmetic: Arithmetic) -> Callable[[int, list[Bounded], Tile], Bounded]:
    """It makes one layer's output after another, and remembers how much uncertainty has been granted."""
    most = _MOST_UNCERTAINTY

    def step(number: int, inputs: list[Bounded], needed: Tile) -> Bounded:
        nonlocal most
        layer = network.layers[number - 1]
        compute = _integer_layer if layer.epilogue.requantization or layer.epilogue.is_definite else _whole_layer
        found, most = compute(layer, inputs, needed, arithmetic, most)
        return found

    return step


def tiles_of(region: Tile) -> Tiling:
    """Small enough for the many float64 arrays that go into each value."""
    heights = [64 if len(region) == 4 else 8] * (len(region) - 3)
    return Tiling(region, tile_shape(region.shape, 2**17, least=(1, region.shape[1], *heights)))


def _input(network: Network, arithmetic: Arithmetic) -> Bounded:
    if (scaling := network.input.scaling) is None:
        return Bounded(network.x)
    x, (_, mean, std) = network.input.view(network.layout, FLOAT64), scaling
    share, cancelled = 4 * float(np.finfo(arithmetic.dtype).eps), np.abs(mean).max() / np.abs(std).min()
    return Bounded(x, mapped(x, lambda values: share * (finite_size(values) + cancelled), FLOAT64))


def _integer_layer(
    layer: Layer, inputs: list[Bounded], region: Tile, arithmetic: Arithmetic, most: float
) -> tuple[Bounded, float]:
    """As `_whole_layer`, for a layer that makes or reads quantised values."""
    interval, shape = requantized(layer, inputs, region, arithmetic), layer.output.shape
    radii, size = interval.tolerance, finite_size(interval.values).mean()
    if layer.output.dtype.kind == "f":  # The float layers that follow must not shrink an uncertain step.
        most = max(most, 16 * radii.mean() / size) if size else np.inf
    elif radii.mean() > _MOST_UNCERTAIN_STEPS:
        radii = np.ceil(radii * (_MOST_UNCERTAIN_STEPS / radii.mean()))
    return Bounded(placed(interval.values, region, shape), placed(radii, region, shape) if radii.any() else None), most


def _whole_layer(
    layer: Layer, inputs: list[Bounded], region: Tile, arithmetic: Arithmetic, most: float
) -> tuple[Bounded, float]:
    """The layer's output, and the most uncertainty that is granted from here on."""
    values, radii = (allocate_anywhere(region.shape, FLOAT64) for _ in range(2))
    totals: list[list[float]] = []

    def work(tile: Tile, scratch: Scratch) -> list[float]:
        sums, own = sums_of(layer, inputs, tile, arithmetic)
        found, place = finished(layer, sums, arithmetic), tile.within(region)
        values[place], radii[place] = found.values, found.tolerance
        cancelled = layer.epilogue.activation.cancelled(sums.values)
        return [float(finite_size(each).mean()) for each in (sums.values, own, cancelled, found.values, radii[place])]

    workers.run(tiles_of(region), work, totals.append, worker_bytes=2**25)
    sums, rounding, cancelled, size, uncertainty = np.mean(totals, 0).tolist()
    if layer.output.dtype.kind == "f":
        most = max(most, 8 * arithmetic.epsilon_of(layer))
    elif layer.types.exact:
        np.floor(radii, out=radii)
    else:
        radii *= 2  # A value that rounds the other way is off by all of its radius, where others are by a small part.
    if layer.output.dtype.kind != "f" and uncertainty and radii.any():
        most = max(most, 2 / size) if size else np.inf
    # Where the sums or the activation's formula cancel, what is left really is that uncertain.
    for error, value in ((rounding, sums), (2 * float(np.finfo(arithmetic.dtype).eps) * cancelled, size)):
        if error > most * value / 4:
            most = 4 * error / value if value else np.inf
    if size and uncertainty > most * size:
        radii *= most * size / uncertainty
    shape = layer.output.shape
    return Bounded(placed(values, region, shape), placed(radii, region, shape) if radii.any() else None), most

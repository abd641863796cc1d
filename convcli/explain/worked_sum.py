"""One value of a layer's output or of a gradient, with the sum that it comes from.

A `WorkedSum` describes that sum. The text and the JSON of `explain`, and the working under a figure, all draw it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from convcli import notation
from convcli.engine import pooling, rounding
from convcli.engine.arrays import Array, Readable, Scratch, by_tile, in_memory, memory_order, placed
from convcli.engine.backend import stored
from convcli.engine.rounding import RULES, RoundingStep, fitted
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, setting
from convcli.explain.matrices import named_sums_gradient, unravel
from convcli.explain.stages import find_stage, gradient_stages, prefix
from convcli.geometry import Shape
from convcli.layers import alpha
from convcli.layers.activations import LINEAR, Activation
from convcli.layers.conv import weights_of
from convcli.layers.dtypes import FLOAT64
from convcli.layers.elementwise import operands, product_slopes
from convcli.layers.layer import Layer, accumulators, forward, in_float64, sums_changes
from convcli.layers.pool import pooled_input
from convcli.layers.records import Terms
from convcli.layers.training import Training
from convcli.network.network import Network
from convcli.network.run import Run

Operation = Literal["sum", "hypot", "max", "median", "average"]

# What dout is multiplied by in each gradient. For the bias, that is always 1, and it is not shown.
_GRADIENT_FACTORS = {"dx": "weight", "dW": "input", "db": ""}


class TermGroup:
    """Terms of a sum that belong together, such as one channel's window times its weights.

    Each term is a value times the factor at the same index, or just the value if there are no `factors`.
    """

    def __init__(
        self,
        label: str,
        values: Array,
        factors: Array | None = None,
        *,
        values_name: str = "window",
        factors_name: str = "weights",
        takes_part: Array | None = None,
        cells: tuple[Sequence[int], ...] = (),
        total: float | None = None,
    ) -> None:
        """Unless a `total` is given, the terms are added as Python's numbers, which do not overflow."""
        self.label = label
        self.values = values
        self.factors = factors
        self.values_name = values_name
        self.factors_name = factors_name
        self.takes_part = takes_part
        """A mask of the values that are terms of the sum. None means all of them."""
        self.cells = cells
        """Where the values lie along each axis of their tensor. It is empty if they are not a window."""
        self.total: float = sum(self.terms.tolist()) if total is None else total

    @property
    def products(self) -> Array:
        """Each value times its factor, in the shape of the values."""
        if self.factors is None:
            return self.values
        products = self.values * self.factors
        return products if self.takes_part is None else np.where(self.takes_part, products, 0)

    @property
    def terms(self) -> Array:
        """The products that take part, as a vector."""
        return self.products.ravel() if self.takes_part is None else self.products[self.takes_part]

    @property
    def term_count(self) -> int:
        return self.values.size if self.takes_part is None else int(np.count_nonzero(self.takes_part))


class RequantizingSteps(NamedTuple):
    """The way from one position's sums to its stored integers. Every array has a value for each channel."""

    accumulators: Array
    divisor: int | None
    """For an average, the number of cells that count."""
    roundings: list[RoundingStep]
    with_zero_point: Array
    activated: Array
    stored: Array


class WorkedSum(NamedTuple):
    """How one value comes about: groups of terms are combined into a `total`, and further steps lead to the `value`."""

    layer: Layer
    stage: str
    """The tensor that holds the value, such as "output", "dx" or "2.dW"."""
    place: Shape
    """The value's index in that tensor, along the user's axes."""
    groups: list[TermGroup]
    total: float
    value: float

    # How the terms are combined.
    operation: Operation = "sum"
    winner: int | None = None
    """For a maximum or a median, the flat index of the term that won."""
    divisor: int | None = None
    """For an average, the number of terms that count."""

    # Where an output lies.
    channel: int = 0
    col_row: int | None = None

    # What follows the total.
    is_copied_alpha: bool = False
    """Whether the value is a picture's alpha that is copied from the input, so that the terms play no part."""
    adjusted: float | None = None
    """What the layer's steps make of the total, if they change it, as by dividing it by the window's alpha."""
    bias: float | None = None
    activation: Activation = LINEAR
    requantizing: RequantizingSteps | None = None
    is_regularized: bool = False

    @property
    def name(self) -> str:
        """The stage with the index, such as "dx[0, 1]"."""
        return notation.indexed(self.stage, self.place)

    @property
    def gradient(self) -> str | None:
        """Which gradient the value belongs to: "dx", "dW" or "db". It is None for an output."""
        name = self.stage.rpartition(".")[2]
        return name if name in _GRADIENT_FACTORS else None

    @property
    def cells(self) -> tuple[Sequence[int], ...]:
        """Where the first group lies. All groups of an output lie in this same window."""
        return self.groups[0].cells if self.groups else ()

    @property
    def subtotals(self) -> list[float]:
        return [group.total for group in self.groups]

    @property
    def winning_tap(self) -> Shape:
        """For a maximum or a median, the place in the window of the term that won."""
        assert self.winner is not None
        return unravel(self.winner, self.groups[0].values.shape)[1:]

    @property
    def before_bias(self) -> float:
        return self.total if self.adjusted is None else self.adjusted

    @property
    def before_activation(self) -> float:
        return self.before_bias + (self.bias or 0)

    @property
    def remainder(self) -> float:
        """The part of the value that is not in the groups: a regularizer's, or terms that a figure has no room for."""
        return self.value - self.total


def total_of(groups: Sequence[TermGroup], operation: Operation = "sum") -> float:
    """Combine the totals of some groups. For pooling, the result is the plain sum of the window."""
    subtotals = [group.total for group in groups]
    return math.hypot(*subtotals) if operation == "hypot" else sum(subtotals)


def parse_index(text: str, shape: Shape, tensor_name: str) -> Shape:
    """Read the index of the `explain` setting. A negative number counts from the end of its axis."""
    example = ",".join("0" * len(shape))
    option = setting("explain", text.strip())
    index = notation.parse_integers(text, "the index", range(1, 6), -(2**31), example)
    if len(index) != len(shape):
        message = f"{option} needs one number per axis of {tensor_name}, whose shape is {shape}"
        raise ConvError(message, f"Try {example}.")
    if not all(-size <= place < size for place, size in zip(index, shape, strict=True)):
        last = notation.commas(size - 1 for size in shape)
        remedy = f"Positions are counted from 0. The first is {example}, and the last is {last}."
        raise ConvError(f"{option} is outside {tensor_name}, whose shape is {shape}", remedy)
    return tuple(place % size for place, size in zip(index, shape, strict=True))


# A value of the output. Nothing in this part costs more on a larger input.


@np.errstate(all="ignore")
def work_out_output(network: Network, index: Shape) -> WorkedSum:
    """Work out one value of the last layer's output. The `index` is along the user's axes."""
    layer = network.layers[-1]
    cell = Tile.at(network.output_layout.engine(index, missing=0))
    position = cell.with_channels(range(layer.output.shape[1]))
    xs: list[Readable] = [
        placed(network.part(source, needed), needed, network.infos[source].shape) if source else network.x
        for source, needed in zip(network.sources[len(network.layers) - 1], layer.needs(position), strict=True)
    ]
    return work_out_cell(layer, xs, cell, index)


@np.errstate(all="ignore")
def work_out_cell(layer: Layer, xs: list[Readable], cell: Tile, index: Shape) -> WorkedSum:
    """Work out one cell of any layer's output from the layer's inputs. The user knows that cell by `index`."""
    channel = cell.channels[0]
    position = cell.with_channels(range(layer.output.shape[1]))
    terms = layer.terms(xs, cell)
    out = np.empty(position.shape, layer.output.dtype)
    forward(layer, xs, out, position)

    groups = _term_groups(terms)
    operation = _operation(layer, terms)
    epilogue = layer.epilogue
    bias = None
    if epilogue.bias is not None and epilogue.has_bias:
        bias = epilogue.bias[channel].astype(groups[0].products.dtype).item()
    return WorkedSum(
        layer,
        "output",
        index,
        groups,
        total=total_of(groups, operation),
        value=out[0, channel].item(),
        operation=operation,
        winner=terms.winner,
        divisor=terms.divisor,
        channel=channel,
        col_row=terms.col_row,
        is_copied_alpha=alpha.is_copied(layer, channel),
        adjusted=layer.sums(xs, position)[0, channel].item() if sums_changes(layer) else None,
        bias=bias,
        activation=epilogue.activation,
        requantizing=requantizing_steps(layer, xs, position) if epilogue.requantization else None,
    )


@np.errstate(all="ignore")
def requantizing_steps(layer: Layer, xs: list[Readable], position: Tile) -> RequantizingSteps:
    """Requantise one position of an integer layer, and keep the result of each step."""
    requantization = layer.epilogue.requantization
    assert requantization is not None
    channels = position.slices[1]
    totals = accumulators(layer, xs, position)
    divisors = layer.divisors(position)
    rule = RULES[requantization.rounding]

    sums = totals.ravel()
    multiplier, bits = requantization.operands(channels)
    if not rule.floats:  # Python's integers keep every step exact.
        sums, multiplier, bits = (array.astype(object) for array in (sums, multiplier, bits))
    divisor = None if divisors is None else divisors.ravel().astype(object)
    roundings = list(rounding.steps(sums, multiplier, bits, rule, divisor))
    activated = requantization.activated(totals, channels, divisors).ravel()
    return RequantizingSteps(
        accumulators=totals.ravel(),
        divisor=None if divisor is None else divisor.item(),
        roundings=roundings,
        with_zero_point=rounding.as_integers(roundings[-1].result).astype(object) + requantization.zero,
        activated=activated,
        stored=fitted(activated, requantization.word, requantization.overflow),
    )


def _term_groups(terms: Terms) -> list[TermGroup]:
    weights = [None] * len(terms.labels) if terms.weights is None else terms.weights
    return [
        TermGroup(label, values, factors, takes_part=terms.takes_part, cells=terms.cells)
        for label, values, factors in zip(terms.labels, terms.values, weights, strict=True)
    ]


def _operation(layer: Layer, terms: Terms) -> Operation:
    if terms.winner is not None:
        return "median" if layer.reduction.operation == "median" else "max"
    if terms.divisor is not None:
        return "average"
    return "hypot" if terms.is_length else "sum"


# A value of a gradient. It is the sum, over all outputs, of their gradient times their slope against this one cell.
# The layer's sums are linear, so those slopes are its sums for an input, or for weights, that are 1 in this cell and 0
# elsewhere.


@np.errstate(all="ignore")
def work_out_gradient(run: Run, stage: str, index_text: str) -> WorkedSum:
    """Work out one value of dx, dW or db. It has a group for each plane of dout that takes part."""
    network, dout = run.network, run.dout
    stage = find_stage(run, stage).name
    layer_number, _, gradient = stage.rpartition(".")
    if gradient not in _GRADIENT_FACTORS or dout is None:
        raise ConvError(
            f"{setting('explain')} cannot work out {stage}",
            f"It takes the output, dx, dW or db. {setting('until')} makes an earlier layer's the output.",
        )
    backward = run.backward
    stages = {candidate.name: candidate for candidate in gradient_stages(network, lambda: backward)}
    values = stages[stage].values()
    index = parse_index(index_text, values.shape, stage)
    dtype = FLOAT64 if values.dtype.kind == "f" else np.int64

    owner = int(layer_number or 1)
    if gradient == "dx":  # Every layer that reads the network's input adds to it.
        contributors = [number for number, sources in enumerate(network.sources, 1) if 0 in sources]
    else:
        contributors = [owner]
    groups: list[TermGroup] = []
    totals = []
    for number in contributors:
        xs = [run.tensors[source] for source in network.sources[number - 1]]
        slopes = _slopes(network, number, xs, gradient, index).astype(dtype)
        name, lazy_dsums = named_sums_gradient(network.layers[number - 1], xs, backward.tensors[number])
        dsums = stored(lazy_dsums).astype(dtype)
        groups += _plane_groups(dsums, slopes, prefix(network, number) + name, _GRADIENT_FACTORS[gradient])
        totals.append(_sum_of_products(dsums, slopes))

    layer = network.layers[owner - 1]
    training = Training.of(layer.description)
    regularizer = {"dW": training.kernel, "db": training.bias}.get(gradient)
    return WorkedSum(layer, stage, index, groups, sum(totals), values[index].item(), is_regularized=bool(regularizer))


def _plane_groups(dsums: Array, slopes: Array, values_name: str, factors_name: str) -> Iterator[TermGroup]:
    """Make a group of each image and channel that has a slope, cut down to the outputs that take part."""
    has_slope = slopes.reshape(*slopes.shape[:2], -1).any(2)
    for image, channel in np.argwhere(has_slope).tolist():
        values = np.atleast_1d(dsums[image, channel])
        factors = np.atleast_1d(slopes[image, channel])
        takes_part = factors != 0
        cells = _bounding_box(takes_part)
        box = tuple(slice(side.start, side.stop) for side in cells)
        yield TermGroup(
            f"image {image}, channel {channel}",
            values[box],
            factors[box] if factors_name else None,
            values_name=values_name,
            factors_name=factors_name,
            takes_part=takes_part[box],
            cells=cells,
            total=_sum_of_products(values, factors),
        )


def _sum_of_products(dsums: Array, slopes: Array) -> float:
    """A gradient may have millions of terms, so NumPy adds them. An output with no slope adds nothing, even if NaN."""
    return (dsums * slopes).sum(where=slopes != 0).item()


def _bounding_box(mask: Array) -> tuple[range, ...]:
    box = []
    for axis in range(mask.ndim):
        other_axes = tuple(other for other in range(mask.ndim) if other != axis)
        (marked,) = mask.any(other_axes).nonzero()
        box.append(range(marked[0], marked[-1] + 1))
    return tuple(box)


def _slopes(network: Network, number: int, xs: list[Readable], gradient: str, index: Shape) -> Array:
    """The slope of each sum of layer `number` against one cell of the network's input, one weight or one bias."""
    layer = network.layers[number - 1]
    if gradient == "dx":
        cell = network.layout.engine(index, missing=0)
        sources = network.sources[number - 1]
        one_hots = [_one_hot(x, cell if source == 0 else None) for x, source in zip(xs, sources, strict=True)]
        return _input_slopes(layer, xs, one_hots)
    if gradient == "dW":
        weights = np.zeros(weights_of(layer).values.shape)
        weights[index] = 1
        return _weight_slopes(layer.with_weights(weights), xs[0])
    slopes = np.zeros(layer.output.shape)
    slopes[:, index[0]] = 1
    return slopes


def _weight_slopes(one_hot_layer: Layer, x: Readable) -> Array:
    """The input cell that one weight multiplies in each sum.

    The other weights are 0, and 0 times NaN or infinity is NaN. So each such value is traced on its own.
    """

    def sums(change: Callable[[Array], Array]) -> Array:
        changed = by_tile(x.shape, FLOAT64, memory_order(x), lambda tile: change(x[tile.slices].astype(FLOAT64)))
        return in_float64(one_hot_layer, np.asarray, change).sums([changed], Tile.whole(one_hot_layer.output.shape))

    slopes = sums(partial(np.nan_to_num, posinf=0, neginf=0))
    if x.dtype.kind == "f":
        for value, is_value in ((np.nan, np.isnan), (np.inf, np.isposinf), (-np.inf, np.isneginf)):
            slopes[sums(partial(_as_ones, is_value)) != 0] = value
    return slopes


def _as_ones(is_value: Callable[[Array], Array], values: Array) -> Array:
    return is_value(values).astype(FLOAT64)


def _input_slopes(layer: Layer, xs: list[Readable], one_hots: list[Readable]) -> Array:
    """A maximum, a median and a product are not linear, so their slopes depend on the real inputs, `xs`."""
    linear_layer = in_float64(layer, np.asarray, np.zeros_like)
    everything = Tile.whole(layer.output.shape)
    if layer.reduction.picks:
        winners = np.moveaxis(pooling.winners(pooled_input(layer, xs[0]), everything, Scratch()), 1, -1)
        col = np.asarray(linear_layer.matrices()["col"].make(one_hots[0], in_memory))
        picked = np.take_along_axis(col, winners.reshape(-1, 1), 1)
        return np.moveaxis(picked.reshape(winners.shape), -1, 1)
    if layer.reduction.operation == "product":
        pairs = zip(operands(layer, one_hots, everything), product_slopes(layer, xs, everything), strict=False)
        return np.broadcast_to(sum(one_hot * slope for one_hot, slope in pairs), everything.shape)
    return linear_layer.sums(one_hots, everything)


def _one_hot(like: Readable, cell: Shape | None) -> Readable:
    """An array that is 1 in this cell and 0 elsewhere. Without a cell, it is all zeros."""

    def read(tile: Tile) -> Array:
        values = np.zeros(tile.shape)
        if cell is not None and all(place in side for place, side in zip(cell, tile, strict=True)):
            values[Tile.at(cell).within(tile)] = 1
        return values

    return by_tile(like.shape, FLOAT64, memory_order(like), read)

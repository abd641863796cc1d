"""One output value, worked out. Nothing here costs more on a larger input."""

import math
from typing import NamedTuple

import numpy as np

from convcli import notation
from convcli.engine import rounding
from convcli.engine.arrays import Array, Readable, placed
from convcli.engine.rounding import RULES, RoundingStep, fitted
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, setting
from convcli.geometry import Shape
from convcli.layers.layer import Layer, forward
from convcli.layers.records import Terms
from convcli.network.network import Network


class Explanation(NamedTuple):
    place: Shape
    """Along the user's axes."""
    channel: int
    layer: Layer
    terms: Terms
    products: Array
    sums: list[float]
    """Of the products under each of the terms' labels."""
    total: float
    bias: float | None
    before_activation: float
    value: float
    integers: Worked | None


def explain(network: Network, text: str) -> Explanation:
    return explain_at(network, index_in(text, network.output_shape, "the output"))


@np.errstate(all="ignore")
def explain_at(network: Network, place: Shape) -> Explanation:
    """Work out one value of the last layer."""
    layer, last = network.layers[-1], len(network.layers)
    cell = Tile.at(network.output_layout.engine(place, missing=0))
    position, channel = cell.with_channels(range(layer.output.shape[1])), cell.channels[0]
    xs: list[Readable] = [
        placed(network.part(source, needed), needed, network.infos[source].shape) if source else network.x
        for source, needed in zip(network.sources[last - 1], layer.needs(position), strict=True)
    ]
    out, terms = np.empty(position.shape, layer.output.dtype), layer.terms(xs, cell)
    forward(layer, xs, out, position)
    products = terms.values if terms.weights is None else terms.values * terms.weights
    counted = products if terms.takes_part is None else products[:, terms.takes_part]
    sums = [sum(each.ravel().tolist()) for each in counted]
    bias = (
        None
        if layer.epilogue.bias is None or not layer.epilogue.has_bias
        else layer.epilogue.bias[channel].astype(products.dtype).item()
    )
    total, value = math.hypot(*sums) if terms.is_length else sum(sums), out[0, channel].item()
    integers = worked(layer, xs, position) if layer.epilogue.requantization else None
    return Explanation(place, channel, layer, terms, products, sums, total, bias, total + (bias or 0), value, integers)


def index_in(text: str, shape: Shape, what: str) -> Shape:
    example, given = ",".join("0" * len(shape)), setting("explain", text.strip())
    index = notation.parse_integers(text, "the index", range(1, 6), -(2**31), example)
    if len(index) != len(shape):
        raise ConvError(f"{given} needs one number per axis of {what}, whose shape is {shape}", f"Try {example}.")
    if not all(-size <= place < size for place, size in zip(index, shape, strict=True)):
        last = notation.commas(size - 1 for size in shape)
        raise ConvError(f"{given} is outside {what}, whose shape is {shape}", f"Go from {example} to {last}.")
    return tuple(place % size for place, size in zip(index, shape, strict=True))


# The way from one position's sums to its stored integers.


class Worked(NamedTuple):
    """Every array has a value for each channel."""

    accumulators: Array
    divisor: int | None
    """That of an average."""
    steps: list[RoundingStep]
    with_zero: Array
    activated: Array
    stored: Array


@np.errstate(all="ignore")
def worked(layer: Layer, xs: list[Readable], position: Tile) -> Worked:
    how = layer.epilogue.requantization
    assert how is not None
    totals, counts = layer.epilogue.accumulators(layer.sums(xs, position), position), layer.divisors(position)
    rule, (multiplier, bits) = RULES[how.rounding], how.operands(position.slices[1])
    sums = totals.ravel()
    if not rule.floats:
        sums, multiplier, bits = sums.astype(object), multiplier.astype(object), bits.astype(object)
    count = None if counts is None else counts.ravel().astype(object)
    steps = list(rounding.steps(sums, multiplier, bits, rule, count))
    with_zero = rounding.as_integers(steps[-1].result).astype(object) + how.zero
    activated = how.activated(totals, position.slices[1], counts).ravel()
    stored = fitted(activated, how.word, how.overflow)
    return Worked(totals.ravel(), None if count is None else count.item(), steps, with_zero, activated, stored)


def bits_needed(low: int, high: int) -> int:
    """In two's complement."""
    return 1 + max((~low if low < 0 else 0).bit_length(), max(high, 0).bit_length())

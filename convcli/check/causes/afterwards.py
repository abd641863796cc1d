"""What else is done to a right result: an activation, a border that is skipped, or another place for each value."""

from collections import Counter
from collections.abc import Iterator
from functools import cache, reduce
from math import prod

import numpy as np

from convcli.check.causes.layer import ACTIVATIONS
from convcli.check.change import COMMON, LESS_COMMON, RARE, VERY_RARE, Change
from convcli.check.interval import Interval, finite_size
from convcli.check.sample import Sample
from convcli.check.slips import indices
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile
from convcli.layers import activations
from convcli.layers.activations import LINEAR, Activation
from convcli.notation import commas, counted

_MOST_LAG, _VOTERS = 4096, 7
_MOST_PERMUTED = 2048


@cache
def _with_range(name: str) -> tuple[Activation, float, float]:
    found, z = activations.activation(name), np.concatenate([np.linspace(-9, 9, 999), [-1e30, 1e30]])
    values = found.forward(np.stack([z, np.zeros_like(z)], 1))
    return found, values.min() - 1e-3, values.max() + 1e-3


def activation(sample: Sample) -> Iterator[Change]:
    layer, epsilon = sample.comparison.network.layers[-1], max(sample.comparison.epsilon, 2.0**-52)
    if (
        not sample.comparison.stage.is_output
        or layer.epilogue.activation.name != LINEAR.name
        or layer.description.is_quantized
    ):
        return
    is_pool, (low, high) = layer.description.kind == "pool", sample.file.extent
    for name in ACTIVATIONS:
        found, least, most = _with_range(name)
        if low < least or high > most or (sample.file.is_integer_valued and not found.keeps_integers):
            continue
        if found.keeps_integers and sample.ours.min() >= least and sample.ours.max() <= most:
            continue

        def apply(interval: Interval, tile: Tile, found: Activation = found) -> Interval:
            if found.keeps_integers:
                return interval.mapped(found.forward)
            z, *ends = (each.astype(np.float64) for each in interval.mapped(np.asarray)[:3])
            if interval.low is interval.high and not epsilon:
                return Interval.exactly(found.forward(z))
            values = found.forward(z)
            return Interval(
                values, *found.reach(*ends), slack=epsilon * (8 * finite_size(values) + 2 * found.cancelled(z))
            )

        words = f"the activation {name} is added" + " after the pooling" * is_pool
        cost = COMMON if name == "relu" else RARE if name in ("relu6", "sigmoid", "tanh") else VERY_RARE
        yield Change(words, {} if is_pool else {"activation": name}, cost=cost, effect=apply)


def border(sample: Sample) -> Iterator[Change]:
    comparison = sample.comparison
    x, interior = comparison.network.x, comparison.interior
    if not comparison.stage.is_output or interior.shape == comparison.shape or not all(interior):
        return

    def replacing(copies: bool) -> Change:
        def apply(interval: Interval, tile: Tile) -> Interval:
            pairs = zip(indices(tile), interior, strict=True)
            inside = reduce(np.logical_and, ((side.start <= own) & (own < side.stop) for own, side in pairs))
            return interval.where(inside, x[tile.slices] if copies else 0)

        how = "copied from the input" if copies else "left at zero"
        tools = "Pillow's ImageFilter.Kernel" if copies else "a loop over the inner cells only"
        return Change(f"the border is not computed: it is {how}", tools=tools, cost=LESS_COMMON, effect=apply)

    if (sample.theirs == 0).any():
        yield replacing(copies=False)
    if x.shape == comparison.shape:
        yield replacing(copies=True)


def channels(sample: Sample) -> Iterator[Change]:
    count = len(sample.ours)
    if count == 1:
        return
    if not sample.theirs[-1].any():
        kept = (np.arange(count) < count - 1).reshape(-1, *[1] * (len(sample.comparison.shape) - 2))
        words, tools = "the last output channel is left at zero", "a loop that ends one early"
        yield Change(words, tools=tools, cost=LESS_COMMON, effect=lambda interval, tile: interval.where(kept, 0))
    reverse = np.arange(count)[::-1]
    words = "the output's channels are in reverse order (BGR)"
    yield Change(words, tools="OpenCV's imwrite", cost=1.4, effect=lambda interval, tile: interval.of_channels(reverse))
    if (order := _matching_channels(sample)) is not None and not np.array_equal(order, reverse):
        words = f"the output's channels are permuted: they come in the order {commas(order[:16].tolist())}"
        words += ",..." if count > 16 else ""
        yield Change(words, cost=1.6, effect=lambda interval, tile: interval.of_channels(order), fitted=count / 4)


def _matching_channels(sample: Sample) -> Array | None:
    """For each of their channels, the one of ours that is nearest, if that is another order of them all."""
    ours, theirs = (np.where(sample.usable.all(0), each, 0) for each in (sample.ours, sample.theirs))
    if not 2 < len(ours) <= _MOST_PERMUTED:
        return None
    distances, order = (ours**2).sum(1) - 2 * theirs @ ours.T, np.arange(len(ours))
    # Channels that look alike here, such as dead ones, keep their places.
    nearest = np.where(distances[order, order] <= distances.min(1), order, distances.argmin(1))
    return nearest if len(set(nearest.tolist())) == len(order) and (nearest != order).any() else None


def axes(sample: Sample) -> Iterator[Change]:
    yield from sample.comparison.other_orders


def lag(sample: Sample) -> Iterator[Change]:
    """Found by looking for our rarest values among the file's words."""
    words, comparison = sample.file.words, sample.comparison
    spare = words.size - prod(comparison.shape)
    if comparison.is_picture or not sample.computed or not sample.file.may_be_stream(comparison.own_shape):
        return
    votes: Counter[int] = Counter()
    for index in np.argsort(-np.abs(np.nan_to_num(sample.ours - np.median(sample.ours))), axis=None)[:_VOTERS]:
        place, value = sample.word_number(int(index)), sample.ours.flat[index]
        start = max(0, place - _MOST_LAG)
        is_near = (
            np.abs(words[start : place + _MOST_LAG] - value) <= 1e-4 * abs(value) + sample.file.is_integer_valued / 2
        )
        if np.count_nonzero(is_near) < _MOST_LAG / 16:
            votes.update((np.flatnonzero(is_near) + start - place).tolist())
    lags = {each for each, count in votes.most_common(2) if each and count > _VOTERS / 2}
    for each in sorted(lags | ({0, spare} if spare else set()), key=abs):
        if abs(each) <= max(2, words.size // 4):
            yield _lagging(each, spare)


def _lagging(lag: int, spare: int) -> Change:
    parts = []
    if lag:
        parts.append(f"the output is {'late' if lag > 0 else 'early'} by {counted(abs(lag), 'word')}")
    if spare and spare != lag:
        parts.append(f"the dump is {counted(abs(spare), 'word')} too {'long' if spare > 0 else 'short'}")
    tools = "a pipeline's latency, or a valid signal that is off" if lag else "a simulation that ends at the wrong time"
    # It leaves some words unexplained, so another order of the channels comes first.
    return Change(
        ", and ".join(parts), tools=tools, cost=1.7 if lag else LESS_COMMON, lag=lag, fitted=1 if lag else 0.25
    )


# Factors and offsets. A sample suggests them, and each still has to reproduce the whole file.


_MOST_SHIFT = 24


def scaling(sample: Sample) -> Iterator[Change]:
    comparison = sample.comparison
    epsilon, usable = max(comparison.epsilon, 2.0**-52), sample.usable
    if usable.all() and min(sample.ours.shape) > 1:
        yield from _channel_offsets(sample.theirs - sample.ours, 4 * epsilon * sample.size, len(comparison.shape))
    if (
        unclamped := usable & (sample.file.extent[0] < sample.theirs) & (sample.theirs < sample.file.extent[1])
    ).sum() >= 8:
        usable = unclamped
    yield from _lines(sample.ours[usable], sample.theirs[usable], epsilon)
    if comparison.stage.is_gradient:
        yield from _means(comparison.network.output.shape, epsilon)
    elif sample.is_integer_valued and sample.file.is_integer_valued and not sample.changes:
        yield from _shifts(np.abs(sample.ours).max(), max(map(abs, sample.file.extent)))


def _means(shape: tuple[int, ...], epsilon: float) -> Iterator[Change]:
    images, channels, *sides = shape
    counts = {images * channels * prod(sides): "all outputs", images * prod(sides): "the batch and the positions"}
    for count, over in (counts | {images: "the batch"}).items():
        if count > 1:
            change = _affine(1 / count, 0, epsilon, 1)
            yield change._replace(explanation=f"it is a mean over {over}, not a sum: {change.explanation}", fitted=0)


def _shifts(ours: float, theirs: float) -> Iterator[Change]:
    """A shifted sum may wrap or saturate so often that no sample shows its factor."""
    for bits in range(1, min(_MOST_SHIFT, int(np.log2(2 * ours / (theirs + 1) + 1)) + 2)):

        def apply(interval: Interval, tile: Tile, bits: int = bits) -> Interval:
            return interval.mapped(lambda values: values // 2**bits)

        words = f"every value is divided by {2**bits} and rounded down: a right shift by {bits}"
        yield Change(words, {"right_shift": bits}, cost=1.4, effect=apply, fitted=0.5)


def _lines(ours: Array, theirs: Array, epsilon: float) -> Iterator[Change]:
    if len(ours) < 3:
        return
    centred, their_centred = ours - ours.mean(), theirs - theirs.mean()
    spread, shared = centred @ centred, centred @ their_centred
    if not shared or not shared**2 >= 0.9 * spread * (their_centred @ their_centred):
        return
    guesses = [(factor, 0.0) for factor in _simple_numbers(ours @ theirs / (ours @ ours))]
    guesses += [(1.0, offset) for offset in _simple_numbers((theirs - ours).mean())]
    guesses.append((shared / spread, theirs.mean() - shared / spread * ours.mean()))
    is_integer_valued = (theirs == np.rint(theirs)).all()
    slack = 1e-3 * np.abs(theirs).max() + is_integer_valued
    guesses = [
        (factor, offset) for factor, offset in guesses if not (is_integer_valued and 0 < abs(offset) < 1)
    ]  # That is rounding.
    for rank, (factor, offset) in enumerate(guesses):
        moved = ours * factor + offset
        # A factor that only makes up for rounding explains nothing.
        is_felt = np.abs(moved - ours).max() > 1e-3 * np.abs(ours).max() or (
            factor == 1 and offset == round(offset) != 0
        )
        if is_felt and np.abs(moved - theirs).max() <= slack:
            cost = (2.5 if offset and factor != 1 else 1.5) + rank / 100
            yield _affine(float(factor), float(offset), epsilon, cost)


def _simple_numbers(estimate: float) -> list[float]:
    """Near `estimate`, simplest first: one over a whole number, a power of two, and more and more digits."""
    if not np.isfinite(estimate) or abs(estimate) < 1e-30:
        return []
    numbers = [float(f"{estimate:.{digits}g}") for digits in (1, 3, 5, 17)]
    if abs(estimate) < 0.6:
        numbers[:0] = 1 / round(1 / estimate), np.sign(estimate) * 2.0 ** round(np.log2(abs(estimate)))
    return list(dict.fromkeys(numbers))


def _affine(factor: float, offset: float, epsilon: float, cost: float) -> Change:
    divisor, changes = round(1 / factor), []
    is_fraction = abs(divisor) > 1 and abs(divisor * factor - 1) < 1e-12
    if factor != 1:
        changes.append(f"divided by {divisor}" if is_fraction else f"multiplied by {factor:.7g}")
    if offset:
        changes.append(f"shifted by {offset:+.7g}")

    def apply(interval: Interval, tile: Tile) -> Interval:
        moved = interval.mapped(lambda values: (values / divisor if is_fraction else values * factor) + offset)
        if interval.low is interval.high and epsilon <= 2.0**-52:  # Both sides are whole numbers.
            return moved
        size = np.nan_to_num(np.abs(moved.high), posinf=0) + abs(offset) + abs(factor) * interval.terms
        return moved.widened(4 * epsilon * size)

    tools = "torchvision's ToTensor, Keras's Rescaling" if divisor == 255 else ""
    settings = ({"bias": offset} if offset else {}) | ({"scale": factor} if factor != 1 else {})
    return Change(f"every value is {' and '.join(changes)}", settings, tools, cost, effect=apply, fitted=len(changes))


def _channel_offsets(differences: Array, slack: float, ndim: int) -> Iterator[Change]:
    offsets = differences.mean(1, keepdims=True)
    if np.abs(differences - offsets).max() < 1e-3 * np.ptp(offsets):
        offsets = np.where(np.abs(offsets - np.rint(offsets)) <= slack, np.rint(offsets), offsets)
        listed = ", ".join(f"{offset:+.5g}" for offset in offsets.flat[:4]) + (", ..." if offsets.size > 4 else "")
        words = f"each channel is off by a constant ({listed}): the bias is wrong, or added more than once"
        along = offsets.reshape(-1, *[1] * (ndim - 2))
        yield Change(
            words,
            cost=1.9,
            effect=lambda interval, _: interval.mapped(along.__add__).widened(slack),
            fitted=offsets.size,
        )

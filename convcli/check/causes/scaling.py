"""Factors and offsets. A sample suggests them, and each still has to reproduce the whole file."""

from collections.abc import Iterator
from math import prod

import numpy as np

from convcli.check.change import Change
from convcli.check.sample import Sample
from convcli.check.span import Span
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile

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
    elif sample.is_whole and sample.file.is_whole and not sample.changes:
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

        def apply(span: Span, tile: Tile, bits: int = bits) -> Span:
            return span.mapped(lambda values: values // 2**bits)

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
    is_whole = (theirs == np.rint(theirs)).all()
    slack = 1e-3 * np.abs(theirs).max() + is_whole
    guesses = [
        (factor, offset) for factor, offset in guesses if not (is_whole and 0 < abs(offset) < 1)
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

    def apply(span: Span, tile: Tile) -> Span:
        moved = span.mapped(lambda values: (values / divisor if is_fraction else values * factor) + offset)
        if span.low is span.high and epsilon <= 2.0**-52:  # Both sides are whole numbers.
            return moved
        size = np.nan_to_num(np.abs(moved.high), posinf=0) + abs(offset) + abs(factor) * span.terms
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
            words, cost=1.9, effect=lambda span, _: span.mapped(along.__add__).widened(slack), fitted=offsets.size
        )

"""Factors and offsets. A sample suggests them, and each still has to reproduce the whole file."""

from collections.abc import Iterator

import numpy as np

from convcli.check.causes.change import Change
from convcli.check.span import Span
from convcli.engine.arrays import Array

_CLAMPED = (0, 255, -128, 127, -32768, 32767)


def scale_effects(ours: Array, theirs: Array, epsilon: float) -> Iterator[Change]:
    """From (1, C, ...) samples."""
    ours, theirs, epsilon = ours.astype(np.float64), theirs.astype(np.float64), max(epsilon, 2.0**-52)
    usable = np.isfinite(ours) & np.isfinite(theirs)
    if usable.all() and ours.shape[1] > 1 and ours[0, 0].size >= 4:
        yield from _channel_offsets(theirs - ours, 4 * epsilon * np.abs([ours, theirs]).max())
    if (unclamped := usable & (theirs[..., None] != _CLAMPED).all(-1)).sum() >= 8:
        usable = unclamped
    yield from _lines(ours[usable], theirs[usable], epsilon)


def shifts() -> Iterator[Change]:
    """Requantising may wrap or saturate so many values that no sample shows its factor."""
    return (_affine(0.5**bits, 0, 0, 1.5) for bits in range(1, 25))


def _lines(ours: Array, theirs: Array, epsilon: float) -> Iterator[Change]:
    if (distinct := len(set(ours.tolist()))) < 3:
        return
    centred, their_centred = ours - ours.mean(), theirs - theirs.mean()
    spread, shared = centred @ centred, centred @ their_centred
    if not shared or shared**2 < 0.9 * spread * (their_centred @ their_centred):
        return
    guesses = [(factor, 0.0) for factor in _simple_numbers(ours @ theirs / (ours @ ours))]
    guesses += [(1.0, offset) for offset in _simple_numbers((theirs - ours).mean())]
    if distinct >= 6:
        guesses.append((shared / spread, theirs.mean() - shared / spread * ours.mean()))
    slack = 1e-3 * np.abs(theirs).max() + (1 if (theirs == np.rint(theirs)).all() else 0)
    for rank, (factor, offset) in enumerate(guesses):
        moved = ours * factor + offset
        # A factor that only makes up for rounding explains nothing.
        if np.abs(moved - theirs).max() <= slack and np.abs(moved - ours).max() > 1e-3 * np.abs(ours).max():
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
    if factor != 1:
        is_fraction = abs(divisor) > 1 and abs(divisor * factor - 1) < 1e-12
        changes.append(f"divided by {divisor}" if is_fraction else f"multiplied by {factor:.7g}")
    if offset:
        changes.append(f"shifted by {offset:+.7g}")

    def apply(span: Span) -> Span:
        moved = span.mapped(lambda values: values.astype(np.float64) * factor + offset)
        size = np.nan_to_num(np.abs(moved.high), posinf=0) + abs(offset) + abs(factor) * span.terms
        return moved.widened(4 * epsilon * size)

    tools = "torchvision's ToTensor, Keras's Rescaling" if divisor == 255 else ""
    settings = ({"bias": offset} if offset else {}) | ({"scale": factor} if factor != 1 else {})
    return Change(f"every value is {' and '.join(changes)}", settings, tools, cost, effect=apply)


def _channel_offsets(differences: Array, slack: float) -> Iterator[Change]:
    offsets = differences.mean(tuple(range(2, differences.ndim)), keepdims=True)
    if np.abs(differences - offsets).max() < 1e-3 * np.ptp(offsets):
        offsets = np.where(np.abs(offsets - np.rint(offsets)) <= slack, np.rint(offsets), offsets)
        listed = ", ".join(f"{offset:+.5g}" for offset in offsets.flat[:4]) + (", ..." if offsets.size > 4 else "")
        words = f"each channel is off by a constant ({listed}): the bias is wrong, or added more than once"
        yield Change(words, cost=1.9, effect=lambda span: span.mapped(offsets.__add__).widened(slack))

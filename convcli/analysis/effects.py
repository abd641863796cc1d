"""What a program may do to a right result afterwards: scale it, round it, or squeeze it into a narrow type."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from convcli.analysis.tolerance import Expected
from convcli.engine.arrays import Array, extent

_HALF_EPSILON = float(np.finfo(np.float16).eps)


class Span(NamedTuple):
    """The least and greatest value that would count as a match, for each output."""

    low: Array
    high: Array
    terms: Array | float = 0
    modulus: int = 0

    @classmethod
    def of(cls, expected: Expected) -> "Span":
        values, slack, terms = expected
        if isinstance(slack, np.ndarray) or slack:
            values = values.astype(np.float64)
            return cls(values - slack, values + slack, terms)
        return cls(values, values, terms)

    def mapped(self, function: Callable[[Array], Array]) -> "Span":
        """Through a function that only rises, or only falls."""
        low = function(self.low)
        high = low if self.high is self.low else function(self.high)
        return self._replace(low=np.minimum(low, high), high=np.maximum(low, high))

    def widened(self, slack: Array | float) -> "Span":
        return self._replace(low=self.low - slack, high=self.high + slack)

    def holds(self, theirs: Array) -> Array:
        if self.modulus:
            low, high = (
                (self.low, self.high) if self.low.dtype.kind != "f" else (np.ceil(self.low), np.floor(self.high))
            )
            return (theirs.astype(np.int64) - low.astype(np.int64)) % self.modulus <= high - low
        inside = (self.low <= theirs) & (theirs <= self.high)
        return inside if inside.all() else inside | (np.isnan(self.low) & np.isnan(theirs))


class Effect(NamedTuple):
    explanation: str
    apply: Callable[[Span], Span] = lambda span: span
    tools: str = ""
    cost: float = 1
    layer_flags: str = ""
    flags: str = ""
    """Flags for the last layer and for the command that may have the same effect. They are offered if they do."""


def storage_effects(theirs: Array) -> list[tuple[Effect, ...]]:
    """The combinations that could have left values like these."""
    low, high = extent(theirs)
    sample = theirs.ravel()[:: max(1, theirs.size // 50_000)]
    if not (sample == np.rint(sample)).all() or high - low >= 2**32:
        return [(), *((effect,) for effect in _precisions(sample))]
    roundings = [
        Effect("fractions are cut off, not rounded", lambda span: span.mapped(np.trunc), "a C cast, NumPy's astype"),
        Effect("values are rounded down", lambda span: span.mapped(np.floor), "a right shift, Python's //", 1.1),
        Effect("values are rounded to whole numbers", lambda span: span.mapped(np.rint), "", 0.5, "--dtype int32"),
    ]
    overflows = [(), *((effect,) for effect in _overflows(low, high))]
    combined = [(*rounding, *overflow) for rounding in [(), *((each,) for each in roundings)] for overflow in overflows]
    return [*combined, *((effect,) for effect in _precisions(sample))]


def _overflows(low: float, high: float) -> Iterator[Effect]:
    for kind in "ui":
        holding = [np.iinfo(f"{kind}{size}") for size in (1, 2, 4)]
        limits = next((each for each in holding if each.min <= low and high <= each.max), None)
        if limits is None:
            continue
        name, bottom, top = limits.dtype.name, limits.min, limits.max
        yield Effect(
            f"the sums wrap around in {name}",
            lambda span, modulus=top - bottom + 1: span._replace(modulus=modulus),  # type: ignore[misc]
            "scipy.ndimage and NumPy on an integer array, a narrow accumulator in C or RTL",
            1 if kind == "u" or low < 0 else 1.2,
        )
        if low == bottom or high == top:
            yield Effect(
                f"the sums are saturated (clamped) to {name}, {bottom}..{top}",
                lambda span, ends=(bottom, top): span.mapped(lambda values: values.clip(*ends)),  # type: ignore[misc]
                "OpenCV's filter2D with ddepth=-1, Pillow, ImageMagick, vips",
                1.05 if high == top else 1.2,
            )


def _precisions(sample: Array) -> Iterator[Effect]:
    if sample.dtype.kind != "f":
        return
    if np.array_equal(sample.astype(np.float16), sample, equal_nan=True):
        yield Effect(
            "it was computed or stored with float16 precision",
            lambda span: span.widened(_HALF_EPSILON * (span.terms + np.abs(span.high)) + 2**-24),
            "PyTorch's half() and autocast, most GPU and NPU inference",
            1.3,
            "--dtype float16",
        )
    places = next((places for places in range(1, 9) if np.array_equal(sample.round(places), sample, equal_nan=True)), 0)
    if places > 1 and not (sample == np.rint(sample)).all():
        slack = 0.5 * 10.0**-places
        flags = f"--atol {2 * slack:.0e} --rtol 1e-5"
        yield Effect(
            f"the file holds only {places} decimals", lambda span: span.widened(slack), "printf's %f", 0.9, flags=flags
        )


def scale_effects(ours: Array, theirs: Array, epsilon: float) -> Iterator[Effect]:
    """Constant factors and offsets that a sample suggests. Each still has to reproduce the whole file."""
    ours, theirs = ours.ravel().astype(np.float64), theirs.ravel().astype(np.float64)
    usable = np.isfinite(ours) & np.isfinite(theirs)
    if (unclamped := usable & (theirs != 0) & (theirs != 255)).sum() >= 8:
        usable = unclamped
    ours, theirs = ours[usable], theirs[usable]
    if len(ours) < 3:
        return
    centred, their_centred = ours - ours.mean(), theirs - theirs.mean()
    spread, shared = centred @ centred, centred @ their_centred
    if not shared or shared**2 < 0.9 * spread * (their_centred @ their_centred) or len(set(ours.tolist())) < 3:
        return
    guesses = [(factor, 0.0) for factor in _simple_numbers(ours @ theirs / (ours @ ours))]
    guesses += [(1.0, offset) for offset in _simple_numbers((theirs - ours).mean())]
    if len(set(ours.tolist())) >= 6:
        guesses.append((shared / spread, theirs.mean() - shared / spread * ours.mean()))
    slack = 1e-3 * np.abs(theirs).max() + (1 if (theirs == np.rint(theirs)).all() else 0)
    for rank, (factor, offset) in enumerate(guesses):
        moved = ours * factor + offset
        # A factor that only makes up for rounding explains nothing.
        if np.abs(moved - theirs).max() <= slack and np.abs(moved - ours).max() > 1e-3 * np.abs(ours).max():
            cost = (2 if offset and factor != 1 else 1.5) + rank / 100
            yield _affine(float(factor), float(offset), max(epsilon, 2.0**-52), cost)


def _simple_numbers(estimate: float) -> list[float]:
    """Near `estimate`, simplest first: one over a whole number, a power of two, and more and more digits."""
    if not np.isfinite(estimate) or abs(estimate) < 1e-30:
        return []
    numbers = [float(f"{estimate:.{digits}g}") for digits in (1, 3, 5, 17)]
    if abs(estimate) < 0.6:
        numbers[:0] = 1 / round(1 / estimate), np.sign(estimate) * 2.0 ** round(np.log2(abs(estimate)))
    return list(dict.fromkeys(numbers))


def _affine(factor: float, offset: float, epsilon: float, cost: float) -> Effect:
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
    flags = f"--bias {offset!r}" if offset else "", f"--scale {factor!r}" if factor != 1 else ""
    return Effect(f"every value is {' and '.join(changes)}", apply, tools, cost, *flags)

"""Describing the differences in words. Unlike a cause, a pattern claims nothing about the other program."""

from collections.abc import Iterator
from math import log2, prod

import numpy as np

from convcli.check.comparison import Comparison, StageName
from convcli.check.differences import MAX_DISTINCT_ERRORS, Differences
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile
from convcli.errors import setting
from convcli.geometry import Shape
from convcli.notation import counted

_AXIS_NOUNS = {
    "n": "image",
    "c": "channel",
    "d": "slice",
    "h": "row",
    "w": "column",
    "o": "filter",
    "i": "channel",  # of weights
    "r": "row",
    "k": "column",  # of a matrix
}
_MAX_LISTED = 4
_MAX_SORTED = 2**24
_ENOUGH_VALUES = 8  # Fewer values than this have most patterns by chance.


def describe(comparison: Comparison, differences: Differences | None) -> str:
    """All that stands out about a mismatch. `differences` is None if the shapes differ."""
    phrases = []
    if _is_reordered(comparison, differences):
        phrases.append("the right values are there, but in another order")
    elif _is_moved_among_ties(comparison):
        phrases.append(
            "the gradient goes to other cells with the same input value, "
            "as when max pooling chooses another of several equal maxima"
        )
    if comparison.file.unknown_words:
        phrases.append(f"{counted(comparison.file.unknown_words, 'value')} with unknown digits (x or z)")
    if differences is None:
        phrases.append(_describe_size(prod(comparison.file.shape), prod(comparison.shape)))
    else:
        phrases += _describe_values(comparison, differences)
        phrases.append(f"wrong values are found {where(differences, comparison.engine_axes)}")
    return "; ".join(phrases)


def where(differences: Differences, axes: str) -> str:
    """Say where the differences lie, as in "only in channel 2". `axes` has a letter for each of their axes."""
    places = [] if differences.in_interior else ["only at the border"]
    for letter, counts in zip(axes, differences.along_axes, strict=False):
        wrong = np.flatnonzero(counts)
        if len(wrong) == len(counts):
            continue
        noun = _AXIS_NOUNS[letter]
        if len(wrong) <= _MAX_LISTED:
            # A few scattered values always lie in a few rows and columns, which says nothing.
            if letter in "nc" or (differences.in_interior and differences.total >= 2 * len(wrong)):
                nouns = f"{noun}s" if len(wrong) > 1 else noun
                places.append(f"only in {nouns} {', '.join(map(str, wrong))}")
        elif letter != "n" and differences.total >= _ENOUGH_VALUES * len(wrong):
            places += _evenly_spaced(wrong, noun)
    if places:
        return ", ".join(places)
    return "everywhere" if (differences.map > 0).mean() > 0.75 else "in some places"


@np.errstate(all="ignore")
def first_wrong(comparison: Comparison) -> tuple[Shape, float, float] | None:
    """Find the first wrong value in the user's order. Give its (N, C, ...) index, the expected value and the actual.

    It computes the whole stage again, so it is only for small ones.
    """
    actual = comparison.actual()
    if actual is None:
        return None
    interval = comparison.probe(Tile.whole(comparison.shape))
    places = [tuple(place) for place in np.argwhere(actual.outside(interval)).tolist()]
    if not places:
        return None
    place = min(places, key=comparison.to_user_axes)
    return place, interval.values[place].item(), actual.values[place].item()


def place_in_words(comparison: Comparison, place: Shape) -> str:
    """Write an index such as "row 1, column 2"."""
    axes = zip(comparison.axes, comparison.to_user_axes(place), strict=True)
    return ", ".join(f"{_AXIS_NOUNS[letter]} {index}" for letter, index in axes)


def _evenly_spaced(indices: Array, noun: str) -> Iterator[str]:
    """Describe the indices as a range, if they are one."""
    step, *other_steps = set(np.diff(indices).tolist())
    if not other_steps:
        in_steps = "" if step == 1 else f", in steps of {step}"
        yield f"only in {noun}s {indices[0]} to {indices[-1]}{in_steps}"


def _describe_size(actual: int, expected: int) -> str:
    """Compare the numbers of values of two arrays whose shapes differ."""
    if actual == expected:
        return "the number of values is right, but the shape is not"
    smaller, larger = sorted((actual, expected))
    if larger % smaller == 0 and smaller > 1:
        factor = larger // smaller
        if actual > expected:
            return f"you have {factor} times as many values as expected"
        return f"you have only 1/{factor} of the values"
    return f"you have {counted(larger - smaller, 'value')} too {'many' if actual > expected else 'few'}"


def _describe_values(comparison: Comparison, differences: Differences) -> Iterator[str]:
    counts = differences.counts
    total = differences.total - comparison.file.unknown_words
    if total > 0:
        yield _describe_magnitude(comparison, differences)
        if counts["undefined"]:
            yield f"you have NaN or infinity in {counted(counts['undefined'], 'value')}"
        if counts["zero"] == total:
            yield "your wrong values are all 0"
        yield from _describe_ratio(differences, total)
        if not differences.has_fractional_errors:
            yield from _describe_integer_errors(differences, total)
    if total >= _ENOUGH_VALUES:
        for side, adjective in (("above", "high"), ("below", "low")):
            if counts[side] == total:
                yield f"your wrong values are all too {adjective}"
        for sign in ("negative", "positive"):
            if counts[sign] == total and differences.expected_signs[sign] < 0.75 * prod(differences.shape):
                yield f"only values that should be {sign} are wrong"


def _describe_magnitude(comparison: Comparison, differences: Differences) -> str:
    error, largest = differences.largest_error, differences.largest_expected
    if comparison.file.is_integer_valued and error <= 1 < largest:
        return "the differences are at most 1, as small as rounding error"
    share = error / largest if largest else np.inf
    if share <= 100 * comparison.epsilon:
        atol = setting("atol", float(f"{2 * error:.0e}"))
        size = f"{share:.1g} times the largest value"
        return (
            f"the differences are as small as the rounding error of FFT or Winograd methods: {size} ({atol} allows it)"
        )
    if share <= 2**-6:
        return f"the differences are small: at most {share:.1g} times the largest value"
    return "the differences are too large to be rounding error"


def _describe_ratio(differences: Differences, total: int) -> Iterator[str]:
    """Notice if all wrong values are off by the same power of two."""
    ratio = differences.min_ratio
    if total >= 3 and 0 < ratio <= differences.max_ratio < ratio * (1 + 1e-4):
        exponent = round(log2(ratio))
        if abs(log2(ratio) - exponent) < 1e-4 and exponent != 0:
            yield f"each wrong value is the expected value times 2^{exponent}"


def _describe_integer_errors(differences: Differences, total: int) -> Iterator[str]:
    if len(differences.integer_errors) <= MAX_DISTINCT_ERRORS:
        errors = sorted(differences.integer_errors.items())
        amounts = (f"{int(error):+} in {counted(count, 'value')}" for error, count in errors)
        yield f"yours minus expected is {', '.join(amounts)}"
    bits = differences.error_bits
    lowest_bit = bits & -bits
    trailing_zeros = lowest_bit.bit_length() - 1
    if trailing_zeros >= 4 and trailing_zeros * total >= 12:
        multiple_of = "" if bits == lowest_bit else "a multiple of "
        yield f"every difference is {multiple_of}2^{trailing_zeros}"


def _is_reordered(comparison: Comparison, differences: Differences | None) -> bool:
    """Whether the file holds the expected values in another order."""
    file, size = comparison.file, prod(comparison.shape)
    if comparison.is_picture or file.unknown_words or file.words.size != size:
        return False
    if not _ENOUGH_VALUES <= size <= _MAX_SORTED:
        return False
    if differences is None:
        slack = 1e-5 * max(map(abs, file.extent))
    else:
        slack = 2 * differences.max_tolerance
        if differences.largest_error <= 100 * slack:
            return False
    expected = np.sort(comparison.values(Tile.whole(comparison.shape)), axis=None)
    return bool((np.abs(np.subtract(expected, np.sort(file.words), dtype=np.float64)) <= slack).all())


def _is_moved_among_ties(comparison: Comparison) -> bool:
    """Whether dx is right except for which of several identical windows wins a max pooling.

    Whichever wins, the input cells that hold any one value get the same total gradient.
    """
    run = comparison.stage.run
    if run is None or not run.has_ties or comparison.stage.name != StageName(None, "dx"):
        return False
    actual = comparison.actual()
    if actual is None or prod(comparison.shape) > _MAX_SORTED:
        return False
    whole = Tile.whole(comparison.shape)
    interval = comparison.intervals(whole)(whole)
    groups = np.unique(run.network.x[whole.slices], return_inverse=True)[1].ravel()
    total_errors = np.bincount(groups, (actual.values - interval.values).ravel())
    return bool((np.abs(total_errors) <= np.bincount(groups, interval.tolerance.ravel())).all())

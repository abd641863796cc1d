"""How the differences lie, in words. Unlike a cause, this claims nothing about the other program."""

from collections.abc import Iterator
from math import log2, prod

import numpy as np

from convcli.check.comparison import Comparison
from convcli.check.differences import MOST_STEPS, Differences
from convcli.engine.tiles import Tile
from convcli.errors import setting
from convcli.notation import counted

_NOUNS = {"n": "image", "c": "channel", "d": "slice", "h": "row", "w": "column", "o": "filter", "i": "channel"}
_NOUNS |= {"r": "row", "k": "column"}  # of a matrix
_MOST_LISTED = 4
_MOST_SORTED = 2**24
_ENOUGH = 8  # Fewer values than this have most patterns by chance.


def where(found: Differences, axes: str) -> str:
    """`axes` names those of `found`."""
    places = [] if found.interior else ["only at the border"]
    for letter, counts in zip(axes, found.along, strict=False):
        wrong = np.flatnonzero(counts)
        is_telling = letter in "nc" or (found.interior and found.total >= 2 * len(wrong))
        if len(wrong) < len(counts) and len(wrong) <= _MOST_LISTED and is_telling:
            noun = _NOUNS[letter]
            places.append(f"only in {noun}{'s' * (len(wrong) > 1)} {', '.join(map(str, wrong))}")
        elif letter != "n" and len(wrong) > _MOST_LISTED and found.total >= _ENOUGH * len(wrong):
            places += _stretch(wrong, len(counts), _NOUNS[letter])
    return ", ".join(places) or ("everywhere" if (found.map > 0).mean() > 0.75 else "in some places")


def _stretch(wrong: np.ndarray, size: int, noun: str) -> list[str]:
    gaps = set(np.diff(wrong).tolist())
    if len(gaps) > 1 or len(wrong) == size:
        return []
    step = f", in steps of {gaps.pop()}" if gaps != {1} else ""
    return [f"only in {noun}s {wrong[0]} to {wrong[-1]}{step}"]


def pattern(comparison: Comparison, found: Differences | None) -> str:
    parts = list(_of_shapes(comparison) if found is None else _of_values(comparison, found))
    if comparison.file.unknown:
        parts.insert(0, f"{counted(comparison.file.unknown, 'word')} with x or z digits")
    if _is_reordered(comparison, found):
        parts.insert(0, "the same values as ours, in another order")
    elif _is_moved_among_ties(comparison):
        parts.insert(0, "the gradient is only moved among cells of equal input, as when other maxima win exact ties")
    return "; ".join(parts)


def _of_shapes(comparison: Comparison) -> Iterator[str]:
    theirs, ours = prod(comparison.file.shape), prod(comparison.shape)
    if theirs == ours:
        yield "as many values as ours, in another shape"
    elif max(theirs, ours) % min(theirs, ours) == 0 and min(theirs, ours) > 1:
        yield f"{theirs // ours} times as many values as ours" if theirs > ours else f"1/{ours // theirs} of our values"
    else:
        yield f"{counted(abs(theirs - ours), 'value')} too {'many' if theirs > ours else 'few'}"


def _of_values(comparison: Comparison, found: Differences) -> Iterator[str]:
    counts, total = found.counts, found.total - comparison.file.unknown
    if total > 0:
        yield _size(comparison, found)
        if counts["undefined"]:
            yield f"NaN or infinity in {counted(counts['undefined'], 'value')}"
        if counts["zero"] == total:
            yield "theirs is 0 there"
        yield from _steps(found, total)
    if total >= _ENOUGH:
        for side in ("above", "below"):
            if counts[side] == total:
                yield f"one-sided: always {side} ours"
        for sign in ("negative", "positive"):
            if counts[sign] == total and counts[f"{sign} of all"] < 0.75 * prod(found.shape):
                yield f"only where ours is {sign}"
    yield where(found, comparison.engine_axes)


def _size(comparison: Comparison, found: Differences) -> str:
    if comparison.file.is_integer_valued and found.largest <= 1 < found.largest_value:
        return "rounding-sized: at most 1"
    share = found.largest / found.largest_value if found.largest_value else np.inf
    if share <= 100 * comparison.epsilon:
        allowing = setting("atol", float(f"{2 * found.largest:.0e}"))
        return (
            f"rounding-sized: {share:.1g} of the largest value, as FFT and Winograd methods give ({allowing} allows it)"
        )
    if share <= 2**-6:
        return f"small: at most {share:.1g} of the largest value"
    return "gross"


def _steps(found: Differences, total: int) -> Iterator[str]:
    low, high = found.ratios
    if total >= 3 and 0 < low <= high < low * (1 + 1e-4) and abs(log2(low) - round(log2(low))) < 1e-4 < abs(log2(low)):
        yield f"theirs is ours times 2^{round(log2(low))}"
    if found.counts["fractional"]:
        return
    if len(found.steps) <= MOST_STEPS:
        yield "off by " + ", ".join(f"{int(step):+} in {count:,}" for step, count in sorted(found.steps.items()))
    zeros = (found.common_bits & -found.common_bits).bit_length() - 1
    if zeros >= 4 and zeros * total >= 12:
        is_constant = found.common_bits == 2**zeros
        yield f"every difference is {'' if is_constant else 'a multiple of '}2^{zeros}"


def _is_reordered(comparison: Comparison, found: Differences | None) -> bool:
    words, size = comparison.file.words, prod(comparison.shape)
    if comparison.is_picture or not _ENOUGH <= size == words.size <= _MOST_SORTED or comparison.file.unknown:
        return False
    slack = 2 * found.tolerance if found else 1e-5 * max(map(abs, comparison.file.extent))
    if found and found.largest <= 100 * slack:
        return False
    ours = np.sort(comparison.values(Tile.whole(comparison.shape)), axis=None)
    return bool((np.abs(np.subtract(ours, np.sort(words), dtype=np.float64)) <= slack).all())


def _is_moved_among_ties(comparison: Comparison) -> bool:
    """Whichever of several identical windows wins, the cells that hold any one value get the same total."""
    run, theirs, whole = comparison.stage.run, comparison.theirs(), Tile.whole(comparison.shape)
    if not (run and run.has_ties and comparison.stage.name == "dx" and theirs and prod(whole.shape) <= _MOST_SORTED):
        return False
    expected = comparison.expected(whole)(whole)
    groups = np.unique(run.network.x[whole.slices], return_inverse=True)[1].ravel()
    totals = np.bincount(groups, (theirs.values - expected.values).ravel())
    return bool((np.abs(totals) <= np.bincount(groups, expected.tolerance.ravel())).all())

"""Which rows and columns of a matrix are shown, if there is no room for all of them."""

from collections.abc import Iterable, Sequence

_MAX_SHOWN_IN_FULL = 16
"""A longer axis shows only the part that is highlighted, or else its two ends."""


def by_importance(size: int, highlighted: Sequence[int], limit: int, margin: int) -> list[int]:
    """List the indices of an axis that are worth showing. The first ones are the last to be left out.

    A long axis gives at most `limit` indices, among them up to `margin` on each side of the highlighted ones.
    """
    if size <= _MAX_SHOWN_IN_FULL:
        limit = margin = size
    if not highlighted:
        return _from_both_ends(range(size), limit)
    indices = _from_both_ends(highlighted, limit)
    first, last = highlighted[0], highlighted[-1]
    if last - first >= limit:
        return indices
    skipped_by_dilation = [index for index in range(first, last) if index not in highlighted]
    neighbours = [index for step in range(1, margin + 1) for index in (last + step, first - step) if 0 <= index < size]
    return [*indices, *skipped_by_dilation, *neighbours][:limit]


def with_ellipses(indices: Iterable[int], size: int) -> list[int | None]:
    """Sort the indices of an axis, and put None wherever some are left out."""
    shown: list[int | None] = []
    expected = 0
    for index in sorted(indices):
        if index > expected:
            shown.append(None)
        shown.append(index)
        expected = index + 1
    if expected < size:
        shown.append(None)
    return shown


def _from_both_ends(indices: Sequence[int], limit: int) -> list[int]:
    """Take the first index, the last, the second, the second last, and so on."""
    places = range(min(limit, len(indices)))
    return [indices[-1 - place // 2] if place % 2 else indices[place // 2] for place in places]

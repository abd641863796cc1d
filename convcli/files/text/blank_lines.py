"""Blank lines in a single column. Skipping one that stands for a missing sample would shift every later sample."""

import re
from collections.abc import Sequence

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError

BLANK_LINE = r'(?:[^\S\n]|[,;|"])*+|[|:+ ]*[-=]{3}[-=|:+ ]*'
"""A line with nothing but separators, or with a rule such as `---`."""


def check_text(text: str, uncommented: str, count: int) -> None:
    """Check a text that ends with `count` values, one on each line. `uncommented` has its comments blanked out."""
    empty_lines = _blank_line_numbers(uncommented)
    all_lines = np.arange(1, uncommented.count("\n") + 2)
    value_lines = np.delete(all_lines, empty_lines - 1)[-count:]
    check(value_lines, empty_lines if text == uncommented else _blank_line_numbers(text))


def check(value_lines: Sequence[int] | Array, blank_lines: Sequence[int] | Array) -> None:
    """Refuse blank lines among the values, unless they come at regular intervals. Both arguments are line numbers."""
    count = len(value_lines)
    values_above = np.searchsorted(value_lines, blank_lines)
    is_inner = (values_above > 0) & (values_above < count)
    inner_lines = np.asarray(blank_lines)[is_inner]
    gaps, starts, heights = np.unique(values_above[is_inner], return_index=True, return_counts=True)
    # A dump may have one blank line after each row and two after each channel. Each height has its own interval.
    for height in np.unique(heights):
        is_as_high = heights >= height
        misfit = _first_irregular(gaps[is_as_high], count)
        if misfit is not None:
            raise missing_sample_error(inner_lines[starts[is_as_high][misfit]])


def missing_sample_error(line: int) -> ConvError:
    return ConvError(
        f"line {line} is blank, so it may be a missing sample", "Write nan for a missing sample, or delete the line."
    )


def _blank_line_numbers(text: str) -> Array:
    padded = f"\n{text}\n"
    numbers = []
    line = position = 0
    for blank in re.finditer(rf"\n(?!-?\d)(?=(?:{BLANK_LINE})\n)", padded):
        line += padded.count("\n", position, blank.end())
        position = blank.end()
        numbers.append(line)
    return np.array(numbers, np.int64)


def _first_irregular(gaps: Array, count: int) -> int | None:
    """Return the index of the gap to report, or None if the gaps are regular. Each is the number of values above it.

    Regular gaps cut the `count` values into three or more groups of one size. Only the last group may be shorter.
    """
    group_sizes = np.diff(gaps, prepend=0, append=count)
    if len(gaps) == 1 or group_sizes[0] != group_sizes[1]:
        return 0
    misfits = np.flatnonzero(group_sizes[:-1] != group_sizes[0])
    if misfits.size:
        return int(misfits[0])
    return 0 if group_sizes[-1] > group_sizes[0] else None

"""Sizes, paddings and layouts as users write them, in a shell or in Python."""

import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

from convcli.errors import ConvError, one_of
from convcli.geometry import NAMED_PADDINGS, PAD_MODES, Border, Padding, Pair, Window

Sizes = SupportsIndex | str | Sequence[Any]

LAYOUTS = {
    **dict.fromkeys(("nchw", "chw", "channels_first"), "nchw"),
    **dict.fromkeys(("nhwc", "hwc", "channels_last"), "nhwc"),
}
_LARGEST = 2**31 - 1


def whole_numbers(value: Sizes, what: str, counts: Iterable[int], least: int, example: str) -> tuple[int, ...]:
    """`2`, `2,1`, `2x1`, `(2, 1)` or the same as Python values."""
    try:
        numbers = _flatten(value)
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) not in counts:
        raise ConvError(f"cannot read {what} {value!r}", f"Write it like {example}.")
    if not least <= min(numbers) <= max(numbers) <= _LARGEST:
        raise ConvError(f"{what} must be from {least} to {_LARGEST:,}, not {value}")
    return tuple(numbers)


def count(value: Sizes, what: str, least: int = 1) -> int:
    return whole_numbers(value, what, [1], least, "3")[0]


def pair(value: Sizes, what: str) -> Pair:
    numbers = whole_numbers(value, what, [1, 2], 1, "2, or 2,1 with the height first")
    return numbers[0], numbers[-1]


def padding(value: Sizes) -> Padding:
    if isinstance(value, str) and value[:1].isalpha():
        return one_of("padding", value.replace("_", "-"), NAMED_PADDINGS)
    sides = whole_numbers(value, "padding", [1, 2, 4], 0, "1, PH,PW, TOP,BOTTOM,LEFT,RIGHT or same")
    top, bottom, left, right = (side for side in sides for _ in range(4 // len(sides)))
    return (top, bottom), (left, right)


def window(
    stride: Sizes = 1,
    pad: Sizes = 0,
    dilation: Sizes = 1,
    pad_mode: str = "zeros",
    pad_value: float | None = None,
    ceil: bool = False,
) -> Window:
    border = Border(one_of("pad mode", pad_mode, PAD_MODES), pad_value)
    if pad_value is not None and border.mode != "zeros":
        raise ConvError(f"pad mode {border.mode} copies cells, so it has no use for a pad value", "Leave one out.")
    return Window(pair(stride, "stride"), pair(dilation, "dilation"), padding(pad), border, ceil)


def layout(name: str) -> str:
    return LAYOUTS[one_of("layout", name, LAYOUTS)]


def arrange(nchw: Sequence[int], axes: str) -> tuple[int, ...]:
    """A shape or an index of the engine's, with these axes instead."""
    return tuple(nchw["nchw".index(letter)] for letter in axes)


def times(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def _flatten(value: Any) -> list[int]:
    if isinstance(value, str):
        return [int(word) for word in re.split(r"\s*[,xX×]\s*|\s+", value.strip("()[], "))]
    if isinstance(value, Iterable):
        return [number for item in value for number in _flatten(item)]
    return [operator.index(value)]

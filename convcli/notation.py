"""Sizes and paddings as users write them, in a shell or in Python."""

import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

from convcli.errors import ConvError, MisfitError, one_of, setting
from convcli.geometry import NAMED_PADDINGS, PAD_MODES, Shape, Window, WindowGeometry

Sizes = SupportsIndex | str | Sequence[Any]

SIDES = ("front", "back", "top", "bottom", "left", "right")
_LARGEST = 2**31 - 1
_AXES = ("", "the one axis", "height and width", "depth, height and width")


def whole_numbers(value: Sizes, what: str, counts: Iterable[int], least: int, example: str) -> Shape:
    """`2`, `2,1`, `2x1`, `(2, 1)` or the same as Python values."""
    try:
        numbers = _flatten(value)
    except TypeError, ValueError:
        numbers = []
    if len(numbers) not in counts:
        raise ConvError(f"cannot read {what} {value!r}", f"Write it like {example}.")
    if not least <= min(numbers) <= max(numbers) <= _LARGEST:
        raise ConvError(f"{what} must be from {least} to {_LARGEST:,}, not {value}")
    return tuple(numbers)


def count(value: Sizes, what: str, least: int = 1) -> int:
    return whole_numbers(value, what, [1], least, "3")[0]


def sizes(value: Sizes, what: str, least: int = 1) -> Shape:
    return whole_numbers(value, what, [1, 2, 3], least, "2, or 2,1 with the height first")


def per_axis(value: Sizes, what: str, rank: int, least: int = 1, along_row: bool = False) -> Shape:
    """One number stands for every axis or, `along_row`, for the last one alone."""
    numbers = sizes(value, what, least)
    if len(numbers) == 1:
        return (least,) * (rank - 1) + numbers if along_row else numbers * rank
    if len(numbers) != rank:
        raise _wrong_count(what, numbers, rank, f"Give one number, or one for {'each of ' * (rank > 1)}{_AXES[rank]}.")
    return numbers


def padding(value: Sizes) -> str | Shape:
    if isinstance(value, str) and value[:1].isalpha():
        return one_of("padding", value.replace("_", "-"), NAMED_PADDINGS)
    return whole_numbers(value, "padding", [1, 2, 3, 4, 6], 0, "1, PH,PW, TOP,BOTTOM,LEFT,RIGHT or same")


def check_border(mode: str, value: float | None, transposed: bool) -> None:
    mode = one_of("pad mode", mode, PAD_MODES)
    if value is not None and mode != "zeros":
        raise ConvError(f"pad mode {mode} copies cells, so it has no use for a pad value", "Leave one out.")
    if transposed and (mode != "zeros" or value):
        message = "a transposed layer's padding is taken off its output, so it holds nothing"
        raise ConvError(message, f"Leave out {setting('pad_value' if value else 'pad_mode')}.")


def window(
    rank: int,
    stride: Sizes = 1,
    pad: Sizes = 0,
    dilation: Sizes = 1,
    output_padding: Sizes = 0,
    ceil: bool = False,
    along_row: bool = False,
) -> Window:
    sides = padding(pad)
    if not isinstance(sides, str) and len(sides) != 2 * rank:
        if len(sides) not in (1, rank):
            raise _wrong_count("padding", sides, rank, "Give one number, one per axis, or before and after for each.")
        sides = tuple(side for side in per_axis(sides, "padding", rank, 0, along_row) for _ in range(2))
    return Window(
        per_axis(stride, "stride", rank, 1, along_row),
        per_axis(dilation, "dilation", rank, 1, along_row),
        sides,
        per_axis(output_padding, "output padding", rank, 0, along_row),
        ceil,
    )


def weight_axes(text: str) -> str:
    """An order of the letters o and i, and of the window's: w (or l), hw or dhw."""
    axes = str(text).lower().replace("l", "w")
    if sorted(axes) not in map(sorted, ("oi", "oiw", "oihw", "oidhw")):
        raise ConvError(
            f"unknown kernel layout '{text}'", "Give an order of axes, such as oihw, hwio, ohwi, oiw or dhwio."
        )
    return axes


def two_weight_orders(text: str) -> tuple[str, str]:
    orders = str(text).split(":")
    if len(orders) != 2 or sorted(orders[0].lower()) != sorted(orders[1].lower()):
        raise ConvError(f"cannot read '{text}' as two orders of axes", "Give the same letters twice, like hwio:oihw.")
    return weight_axes(orders[0]), weight_axes(orders[1])


def describe_window(geometry: WindowGeometry) -> str:
    parts = [f"stride {one_or_each([axis.stride for axis in geometry])}"]
    if any(axis.dilation > 1 for axis in geometry):
        parts.append(f"dilation {one_or_each([axis.dilation for axis in geometry])}")
    if len(set(geometry.pad)) > 1:
        sides = zip(SIDES[-len(geometry.pad) :], geometry.pad, strict=True)
        return ", ".join([*parts, "padding " + " ".join(f"{name} {cells}" for name, cells in sides)])
    return ", ".join([*parts, f"padding {geometry.pad[0]}" if geometry.pad[0] else "no padding"])


def describe_border(mode: str, value: float | None) -> str:
    return f" ({mode})" if mode != "zeros" else "" if value is None else f" (value {value:g})"


def one_or_each(numbers: Sequence[int]) -> str:
    return str(numbers[0]) if len(set(numbers)) == 1 else commas(numbers)


def times(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def commas(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def indexed(name: str, place: Iterable[int]) -> str:
    return f"{name}[{', '.join(map(str, place))}]"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else 'axes' if noun == 'axis' else noun + 's'}"


def _wrong_count(what: str, numbers: Shape, rank: int, remedy: str) -> MisfitError:
    message = f"the {what} {commas(numbers)} has {len(numbers)} numbers, and the window {counted(rank, 'axis')}"
    return MisfitError(message, remedy)


def _flatten(value: Any) -> list[int]:
    if isinstance(value, int):
        return [value]
    if isinstance(value, str):
        return [int(word) for word in re.split(r"\s*[,xX×]\s*|\s+", value.strip("()[], "))]
    if isinstance(value, Iterable):
        return [number for item in value for number in _flatten(item)]
    return [operator.index(value)]


def up_to(layers: list[Any], last: int | None) -> list[Any]:
    if last is not None and not 1 <= last <= len(layers):
        raise ConvError(f"{setting('until', last)} names no layer from 1 to {len(layers)}")
    return layers[:last]

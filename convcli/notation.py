"""Reading sizes and paddings as users write them, in a shell or in Python, and writing them in messages.

In the functions that read a value, `what` names the setting for error messages.
"""

import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

from convcli.errors import ConvError, MisfitError, one_of, setting
from convcli.geometry import NAMED_PADDINGS, PAD_MODES, Shape, Window, WindowGeometry

Sizes = SupportsIndex | str | Sequence[Any]

SIDES = ("front", "back", "top", "bottom", "left", "right")
_MAX_NUMBER = 2**31 - 1
_AXES_BY_RANK = ("", "", "height and width", "depth, height and width")


def parse_integers(value: Sizes, what: str, counts: Iterable[int], least: int, example: str) -> Shape:
    """Read integers that are written as `2`, `2,1`, `2x1` or `(2, 1)`, or given as Python values.

    `counts` lists how many integers are allowed, and `least` is the smallest allowed value.
    """
    try:
        numbers = _flatten(value)
    except TypeError, ValueError:
        numbers = []
    if len(numbers) not in counts:
        raise ConvError(f"cannot read {what} {value!r}", f"Write it like {example}.")
    if min(numbers) < least:
        raise ConvError(f"{what} must be at least {least}, not {value}")
    if max(numbers) > _MAX_NUMBER:
        raise ConvError(f"{what} must be at most {_MAX_NUMBER:,}, not {value}")
    return tuple(numbers)


def count(value: Sizes, what: str, least: int = 1) -> int:
    """Read a single integer."""
    return parse_integers(value, what, [1], least, "3")[0]


def sizes(value: Sizes, what: str, least: int = 1) -> Shape:
    """Read one to three integers."""
    return parse_integers(value, what, [1, 2, 3], least, "2, or 2,1 with the height first")


def per_axis(value: Sizes, what: str, rank: int, least: int = 1, along_row: bool = False) -> Shape:
    """Read a number for each of `rank` axes.

    A single number applies to every axis. With `along_row`, it applies only to the last, and the others get `least`.
    """
    numbers = sizes(value, what, least)
    if len(numbers) == 1:
        return (least,) * (rank - 1) + numbers if along_row else numbers * rank
    if len(numbers) != rank:
        remedy = f"Give one number, or one for each of {_AXES_BY_RANK[rank]}." if rank > 1 else "Give one number."
        raise _wrong_count(what, numbers, rank, remedy)
    return numbers


def padding(value: Sizes) -> str | Shape:
    """Read a padding, which is a name such as `same` or some numbers."""
    if isinstance(value, str) and value[:1].isalpha():
        return one_of("padding", value.replace("_", "-"), NAMED_PADDINGS)
    return parse_integers(
        value,
        "padding",
        [1, 2, 3, 4, 6],
        0,
        "1 (all sides), 1,2 (height, width), 1,1,2,2 (top, bottom, left, right) or same",
    )


def check_border(mode: str, value: float | None, transposed: bool) -> None:
    """Raise an error if a pad mode and a pad value conflict with each other, or with a transposed layer."""
    mode = one_of("pad mode", mode, PAD_MODES)
    if value is not None and mode != "zeros":
        raise ConvError(
            f"the pad mode {mode} copies cells of the input, so it cannot use a pad value",
            f"Remove {setting('pad_value')} or {setting('pad_mode')}.",
        )
    if transposed and (mode != "zeros" or value):
        message = "in a transposed convolution, padding removes cells from the output, so there is no border to fill"
        raise ConvError(message, f"Remove {setting('pad_value' if value else 'pad_mode')}.")


def window(
    rank: int,
    stride: Sizes = 1,
    pad: Sizes = 0,
    dilation: Sizes = 1,
    output_padding: Sizes = 0,
    ceil: bool = False,
    along_row: bool = False,
) -> Window:
    """Read all the settings of a window with `rank` axes."""
    sides = padding(pad)
    if not isinstance(sides, str) and len(sides) != 2 * rank:
        if len(sides) not in (1, rank):
            raise _wrong_count(
                "padding",
                sides,
                rank,
                "Give one number, or one for each axis, or two for each axis (before and after).",
            )
        sides = tuple(side for side in per_axis(sides, "padding", rank, 0, along_row) for _ in range(2))
    return Window(
        per_axis(stride, "stride", rank, 1, along_row),
        per_axis(dilation, "dilation", rank, 1, along_row),
        sides,
        per_axis(output_padding, "output padding", rank, 0, along_row),
        ceil,
    )


def weight_axes(text: str) -> str:
    """Read the order of the weights' axes, such as oihw.

    The letters are o for output channels, i for input channels, and w (or l), hw or dhw for the window.
    """
    axes = str(text).lower().replace("l", "w")
    if sorted(axes) not in map(sorted, ("oi", "oiw", "oihw", "oidhw")):
        raise ConvError(
            f"unknown kernel layout '{text}'", "Give an order of axes, such as oihw, hwio, ohwi, oiw or dhwio."
        )
    return axes


def two_weight_orders(text: str) -> tuple[str, str]:
    """Read a pair of axis orders, such as hwio:oihw."""
    orders = str(text).split(":")
    if len(orders) != 2 or sorted(orders[0].lower()) != sorted(orders[1].lower()):
        raise ConvError(
            f"cannot read '{text}' as two orders of axes", "Write the same letters in two orders, such as hwio:oihw."
        )
    return weight_axes(orders[0]), weight_axes(orders[1])


def up_to(layers: list[Any], last: int | None) -> list[Any]:
    """Return the layers up to number `last`, counted from 1, as the `until` setting asks. None means all."""
    if last is not None and not 1 <= last <= len(layers):
        raise ConvError(
            f"{setting('until', last)} is not a layer of this network", f"Give a number from 1 to {len(layers)}."
        )
    return layers[:last]


# Writing values in messages.


def describe_window(geometry: WindowGeometry) -> str:
    """Describe how a window slides: "stride 2, padding 1"."""
    parts = [f"stride {one_or_each([axis.stride for axis in geometry])}"]
    if any(axis.dilation > 1 for axis in geometry):
        parts.append(f"dilation {one_or_each([axis.dilation for axis in geometry])}")
    if len(set(geometry.pad)) > 1:
        sides = zip(SIDES[-len(geometry.pad) :], geometry.pad, strict=True)
        parts.append("padding " + " ".join(f"{name} {cells}" for name, cells in sides))
    elif geometry.pad[0]:
        parts.append(f"padding {geometry.pad[0]}")
    else:
        parts.append("no padding")
    return ", ".join(parts)


def describe_border(mode: str, value: float | None) -> str:
    """Describe what the padding holds, as a suffix: " (reflect)", " (value 3)", or nothing for plain zeros."""
    if mode != "zeros":
        return f" ({mode})"
    if value is not None:
        return f" (value {value:g})"
    return ""


def one_or_each(numbers: Sequence[int]) -> str:
    """Write (2, 2) as "2", and (2, 1) as "2,1"."""
    return str(numbers[0]) if len(set(numbers)) == 1 else commas(numbers)


def times(shape: Iterable[int]) -> str:
    """Write (3, 5) as "3x5"."""
    return "x".join(map(str, shape))


def commas(numbers: Iterable[int]) -> str:
    """Write (3, 5) as "3,5"."""
    return ",".join(map(str, numbers))


def indexed(name: str, place: Iterable[int]) -> str:
    """Write one cell of an array: "x[0, 2]"."""
    return f"{name}[{', '.join(map(str, place))}]"


def counted(number: int, noun: str) -> str:
    """Write a number with its noun: "1 filter", "2 filters" or "3 axes"."""
    if number == 1:
        return f"{number:,} {noun}"
    plural = "axes" if noun == "axis" else f"{noun}s"
    return f"{number:,} {plural}"


def _wrong_count(what: str, numbers: Shape, rank: int, remedy: str) -> MisfitError:
    message = f"the {what} {commas(numbers)} has {len(numbers)} numbers, but the window has {counted(rank, 'axis')}"
    return MisfitError(message, remedy)


def _flatten(value: Any) -> list[int]:
    """Return all the integers in a number, a string or a nested sequence."""
    if isinstance(value, int):
        return [value]
    if isinstance(value, str):
        return [int(word) for word in re.split(r"\s*[,xX×]\s*|\s+", value.strip("()[], "))]
    if isinstance(value, Iterable):
        return [number for item in value for number in _flatten(item)]
    return [operator.index(value)]

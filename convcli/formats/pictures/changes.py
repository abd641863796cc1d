"""Which facts about a picture are still true after the layers."""

from typing import NamedTuple

import numpy as np

from convcli.formats.picture import Picture, Stack

_OF_CHANNELS = ("Channel", "Labels", "LUTs", "mode")


class Change(NamedTuple):
    strides: tuple[float, float]
    """How many input pixels lie between two output pixels, across and down."""
    colours: int
    alpha: bool
    keeps_images: bool
    keeps_channels: bool
    """Each channel still means what it did: it is no feature map."""


def after(change: Change, picture: Picture) -> tuple[Picture, list[str]]:
    """The facts about the output, and a note if a stack's are lost."""
    across, down = change.strides
    picture = picture._replace(
        alpha=change.alpha,
        dpi=picture.dpi and (picture.dpi[0] / across, picture.dpi[1] / down),
        durations=picture.durations if change.keeps_images else (),
        stacks=tuple(_stack_after(change, stack) for stack in picture.stacks),
    )
    if not change.keeps_channels:
        picture = picture._replace(profile=None, png_colour=(), cicp=None)
    if picture.stacks and not (change.keeps_images and (change.keeps_channels or change.colours == 1)):
        return picture._replace(stacks=()), [
            "the stack's axes and channel names do not fit the result, and are left out"
        ]
    return picture, []


def can_hold_stacks(picture: Picture, dtype: np.dtype) -> bool:
    """OME has no name for 64-bit integers or 16-bit floats."""
    return picture.stacks[0].kind != "OME" or dtype.name not in ("int64", "uint64", "float16")


def _stack_after(change: Change, stack: Stack) -> Stack:
    spacing = tuple((size * stride, unit) for (size, unit), stride in zip(stack.spacing, change.strides, strict=False))
    facts = {name: value for name, value in stack.facts.items() if change.keeps_channels or name not in _OF_CHANNELS}
    return stack._replace(spacing=spacing, facts=facts)

"""Turning the pages of a microscope's stack into volumes, and back.

A stack with the axes T, Z and C has one volume for each time point and channel. A 3-D window moves along Z inside one
volume, so it never mixes time points or channels.
"""

from math import prod
from typing import NamedTuple

from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.files.outbox import allocate_anywhere
from convcli.files.tensor import PictureInfo

_UNNAMED = "unnamed"


class _PageAxis(NamedTuple):
    name: str
    size: int


def as_volumes(pages: Array, picture: PictureInfo, may_cross_other_axis: bool) -> Array:
    """Rearrange (pages, H, W, C) as (volumes, D, H, W, C). The pages of a single volume stay as they are.

    A stack without Z has a depth only if `may_cross_other_axis`, and if it has just one other axis.
    """
    axes = _page_axes(picture)
    names = [axis.name for axis in axes]
    if "Z" not in names:
        described = " and ".join(f"{axis.name} ({axis.size})" for axis in axes)
        if len(axes) > 1:
            message = f"a 3-D window moves along the Z axis, but the stack has only the axes {described}"
            raise ConvError(message, "Use a 2-D kernel, which filters each plane on its own.")
        if not may_cross_other_axis and names not in ([], [_UNNAMED]):
            message = f"a 3-D window moves along the Z axis, but the stack has only the axis {described}"
            raise ConvError(message, f"To move along that axis, use conv with {setting('layout', 'dhwc')}.")
        return pages
    if len(axes) == 1:
        return pages
    depth = axes[names.index("Z")].size
    by_page = pages.reshape(-1, depth, _pages_per_slice(picture), *pages.shape[1:])
    return _merged(by_page.swapaxes(1, 2), 2)


def as_pages(volumes: Array, picture: PictureInfo) -> Array:
    """Put (volumes, D, H, W, C) back into the order that the pages of `picture` have. The depth may have changed."""
    by_volume = volumes.reshape(-1, _pages_per_slice(picture), *volumes.shape[1:])
    return _merged(by_volume.swapaxes(1, 2), 3)


def _page_axes(picture: PictureInfo) -> list[_PageAxis]:
    """Return the axes along which the pages lie, slowest first. Those of size 1 are left out."""
    forms = {(stack.axes, stack.sizes) for stack in picture.stacks}
    if len(forms) > 1:
        raise ConvError(
            "a 3-D window needs stacks of the same shape, but this file has several shapes",
            "Save each stack in a separate file.",
        )
    axes = [_PageAxis("series", len(picture.stacks))]
    for letters, sizes in forms:
        names = [letter if letter not in "QI" else _UNNAMED for letter in letters] or [_UNNAMED] * len(sizes)
        axes += map(_PageAxis, names, sizes, strict=False)
    return [axis for axis in axes if axis.size > 1]


def _pages_per_slice(picture: PictureInfo) -> int:
    """Return how many pages lie between two neighbours along Z."""
    axes = _page_axes(picture)
    names = [axis.name for axis in axes]
    return prod(axis.size for axis in axes[names.index("Z") + 1 :]) if "Z" in names else 1


def _merged(array: Array, count: int) -> Array:
    """Merge the first `count` axes. Where that takes a copy, a large one is held in a file."""
    shape = (prod(array.shape[:count]), *array.shape[count:])
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        merged = allocate_anywhere(shape, array.dtype)
        merged.reshape(array.shape)[...] = array
        return merged

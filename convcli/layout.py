"""Converting between the axes of a user's array and those of the engine, which are always (N, C, spatial axes...).

A layout's name has a letter for each axis: n for images, c for channels, and d, h and w for depth, height and width.
The *rank* of a window is its number of spatial axes.
"""

from math import prod
from typing import Any, NamedTuple

from convcli.errors import ConvError, MisfitError, one_of, setting
from convcli.geometry import Shape
from convcli.notation import counted

_BATCHED = ("nchw", "nhwc", "ncw", "nwc", "ncdhw", "ndhwc")
_UNBATCHED = ("chw", "hwc", "hw", "cw", "wc", "w", "cdhw", "dhwc", "dhw")
_ANY_RANK = ("channels_first", "channels_last")
_WITH_LENGTH = ("ncl", "nlc", "cl", "lc", "l")  # PyTorch calls a signal's axis l, for length. Here it is w.


def window_letters(rank: int) -> str:
    """Return the letters of a window's axes: w, hw or dhw."""
    return "dhw"[3 - rank :]


def layout_name(text: str) -> str:
    """Check a layout that a user wrote, and return its standard name."""
    name = one_of("layout", text, (*_BATCHED, *_UNBATCHED, *_WITH_LENGTH, *_ANY_RANK))
    return name.replace("l", "w") if name in _WITH_LENGTH else name


def window_rank(name: str) -> int | None:
    """Return the number of spatial axes in a layout's name, or None if the name suits any number."""
    return None if name in _ANY_RANK else len(name.strip("nc"))


def is_channels_last(name: str, rank: int = 0) -> bool:
    """Tell whether a layout has its channels last. If a `rank` is given, a layout of another rank is an error."""
    layout_rank = window_rank(name)
    if rank and layout_rank and layout_rank != rank:
        raise ConvError(f"layout {name} is for a window of {counted(layout_rank, 'axis')}, and this has {rank}")
    return name.endswith(("c", "last")) or "c" not in name


def suits_picture(name: str, shape: Shape) -> bool:
    """Tell whether a layout can name the axes of a picture of this shape.

    A picture has a height and a width. Only a stack of pictures, or several, has a depth, and only a grey picture
    lacks channels.
    """
    rank = window_rank(name) or 2
    if "c" not in name:
        return rank == len(shape) == 2
    return rank == 2 or (rank == 3 and len(shape) >= 4)


def order_name(channels_last: bool) -> str:
    """Return the layout name that gives only the place of the channels, and so suits a window of any rank."""
    return "channels_last" if channels_last else "channels_first"


def is_flat(shape: Shape) -> bool:
    """Tell whether at most one axis is longer than 1."""
    return max(shape, default=1) == prod(shape)


def reorder[AnyArray: Any](array: AnyArray, source: str, target: str) -> AnyArray:
    """Return a view of `array`, whose axes are `source`, with the axes `target`: "hwc" to "nchw", for example.

    Axes of size 1 are added or dropped as needed.
    """
    if source == target:
        return array
    added = [letter for letter in target if letter not in source]
    letters = [*source, *added]
    dropped = [letter for letter in source if letter not in target]
    new_axes = [None] * len(added)
    view = array[..., *new_axes].transpose([letters.index(letter) for letter in [*target, *dropped]])
    return view.squeeze(tuple(range(len(target), view.ndim)))


class Layout(NamedTuple):
    """The axes of a user's array."""

    rank: int
    """The number of spatial axes."""
    channels_last: bool
    ndim: int
    """The number of axes in the array. It may lack the axis of images, and then that of channels too."""

    @classmethod
    def named(cls, name: str, shape: Shape) -> Layout:
        """Return the layout that `name`, a result of `layout_name`, gives to an array of this shape."""
        ndim = len(shape)
        default_rank = 3 if ndim == 5 else 2
        layout = cls(window_rank(name) or default_rank, is_channels_last(name), ndim)
        if name in _ANY_RANK:
            name = layout.name
        # With a 2-D window, the array may have fewer axes than the name: it lacks the images, and then the channels.
        fits = 1 <= ndim <= len(name) if layout.rank == 2 else ndim == len(name)
        is_one_row = ndim == 1 or (ndim == 2 and shape[0] == 1)
        if layout.rank == 1 and is_one_row and not fits:
            return cls(1, False, ndim)
        if not fits:
            alternatives = [setting("layout", other) for other in (*_BATCHED, *_UNBATCHED) if len(other) == ndim]
            raise MisfitError(
                f"layout {name} has {counted(len(name), 'axis')}, and the array {counted(ndim, 'axis')}: {shape}",
                f"For these, choose from: {', '.join(alternatives)}."
                if alternatives
                else "Give an array with 1 to 5 axes.",
            )
        return layout

    @classmethod
    def of_picture(cls, name: str, shape: Shape) -> Layout:
        """Return the layout of a picture. Its file decides which axes it has, so `name` gives only rank and order."""
        if not suits_picture(name, shape):
            stack = f", or {setting('layout', 'dhwc')} to take the stack as a volume" if len(shape) == 4 else ""
            raise MisfitError(
                f"layout {name} does not name the axes of {'a stack of pictures' if stack else 'a picture'}: {shape}",
                f"Give {setting('layout', 'nchw')} or {setting('layout', 'nhwc')}{stack}.",
            )
        if name in ("ncdhw", "ndhwc") and len(shape) == 4:
            name = name[1:]
        if name in ("cdhw", "dhwc") and len(shape) == 5:
            name = f"n{name}"
        return cls.named({"chw": "nchw", "hwc": "nhwc"}.get(name, name), shape)

    @property
    def name(self) -> str:
        """The full name of this layout, such as nhwc."""
        letters = window_letters(self.rank)
        return f"n{letters}c" if self.channels_last else f"nc{letters}"

    @property
    def axes(self) -> str:
        """The letters of the axes that the array really has, such as hwc."""
        letters = self.name if self.ndim > self.rank else window_letters(self.rank)
        return letters[-self.ndim :]

    @property
    def engine_axes(self) -> str:
        return f"nc{window_letters(self.rank)}"

    def holding(self, shape: Shape) -> Layout:
        """Adapt this layout to an array whose shape in the engine is `shape`, adding axes if it needs them."""
        needed_axes = next((len(shape) - index for index, size in enumerate(shape) if size > 1), 1)
        rank = len(shape) - 2
        return Layout(rank, self.channels_last, max(needed_axes, self.ndim - self.rank + rank))

    def to_engine[AnyArray: Any](self, array: AnyArray) -> AnyArray:
        return reorder(array, self.axes, self.engine_axes)

    def from_engine[AnyArray: Any](self, array: AnyArray) -> AnyArray:
        return reorder(array, self.engine_axes, self.axes)

    def to_user_axes(self, engine: Shape) -> Shape:
        """Convert a shape or an index from the engine's axes to the user's."""
        return tuple(engine[self.engine_axes.index(letter)] for letter in self.axes)

    def engine(self, own: Shape, missing: int = 1) -> Shape:
        """Convert a shape or an index from the user's axes to the engine's. An axis that it lacks gets `missing`."""
        by_letter = dict(zip(self.axes, own, strict=True))
        return tuple(by_letter.get(letter, missing) for letter in self.engine_axes)

"""Between the axes of a user's array and ours, which are always images, channels, then the window's."""

from math import prod
from typing import Any, NamedTuple

from convcli.errors import ConvError, MisfitError, one_of, setting
from convcli.geometry import Shape
from convcli.notation import counted

_FULL = ("nchw", "nhwc", "ncw", "nwc", "ncdhw", "ndhwc")
_SHORT = ("chw", "hwc", "hw", "cw", "wc", "w", "cdhw", "dhwc", "dhw")
_ANY_RANK = ("channels_first", "channels_last")
_WITH_LENGTH = ("ncl", "nlc", "cl", "lc", "l")


def window_letters(rank: int) -> str:
    return "dhw"[3 - rank :]


def layout_name(text: str) -> str:
    name = one_of("layout", text, (*_FULL, *_SHORT, *_WITH_LENGTH, *_ANY_RANK))
    return name.replace("l", "w") if name in _WITH_LENGTH else name


def window_rank(name: str) -> int | None:
    """How many axes a `layout_name` gives the window, if it says."""
    return None if name in _ANY_RANK else len(name.strip("nc"))


def is_channels_last(name: str, rank: int = 0) -> bool:
    """For a `layout_name`, which must suit a window of `rank` axes, if there is one."""
    if rank and (own := window_rank(name)) and own != rank:
        raise ConvError(f"layout {name} is for a window of {counted(own, 'axis')}, and this has {rank}")
    return name.endswith(("c", "last")) or "c" not in name


def suits_picture(name: str, shape: Shape) -> bool:
    """A picture has a height and a width, only a stack has a depth, and only a grey picture lacks channels."""
    rank = window_rank(name) or 2
    if "c" not in name:
        return rank == len(shape) == 2
    return rank == 2 or (rank == 3 and len(shape) == 4)


def order_name(channels_last: bool) -> str:
    """The `layout_name` that suits a window of any rank."""
    return "channels_last" if channels_last else "channels_first"


def is_flat(shape: Shape) -> bool:
    return max(shape, default=1) == prod(shape)


def reorder[AnyArray: Any](array: AnyArray, source: str, target: str) -> AnyArray:
    """A view with other axes, each named by a letter. Axes of size 1 are added or dropped as needed."""
    if source == target:
        return array
    extra = [letter for letter in target if letter not in source]
    letters = [*source, *extra]
    dropped = [letter for letter in source if letter not in target]
    view = array[(..., *[None] * len(extra))].transpose([letters.index(letter) for letter in [*target, *dropped]])
    return view.squeeze(tuple(range(len(target), view.ndim)))


class Layout(NamedTuple):
    """How a user holds an array."""

    rank: int
    """How many axes the window has."""
    channels_last: bool
    ndim: int
    """How many the array has. It may lack the images, and then the channels too."""

    @classmethod
    def named(cls, name: str, shape: Shape) -> Layout:
        """The reading of `shape` that a `layout_name` stands for."""
        ndim = len(shape)
        layout = cls(window_rank(name) or (3 if ndim == 5 else 2), is_channels_last(name), ndim)
        name = layout.name if name in _ANY_RANK else name
        # In two dimensions, what is left out has always been the images and then the channels.
        fits = 1 <= ndim <= len(name) if layout.rank == 2 else ndim == len(name)
        if layout.rank == 1 and shape[:-1] in ((), (1,)) and shape and not fits:
            return cls(1, False, ndim)  # Just one row.
        if not fits:
            fitting = [setting("layout", each) for each in (*_FULL, *_SHORT) if len(each) == ndim]
            raise MisfitError(
                f"layout {name} has {counted(len(name), 'axis')}, and the array {counted(ndim, 'axis')}: {shape}",
                f"For these, choose from: {', '.join(fitting)}." if fitting else "Give an array with 1 to 5 axes.",
            )
        return layout

    @classmethod
    def of_picture(cls, name: str, shape: Shape) -> Layout:
        """A picture has the axes that its file gives it, so only the rank and the order of the name count."""
        if not suits_picture(name, shape):
            stack = f", or {setting('layout', 'dhwc')} to take the stack as a volume" if len(shape) == 4 else ""
            raise MisfitError(
                f"layout {name} does not name the axes of {'a stack of pictures' if stack else 'a picture'}: {shape}",
                f"Give {setting('layout', 'nchw')} or {setting('layout', 'nhwc')}{stack}.",
            )
        if name in ("ncdhw", "ndhwc") and len(shape) == 4:
            name = name[1:]
        return cls.named({"chw": "nchw", "hwc": "nhwc"}.get(name, name), shape)

    @property
    def name(self) -> str:
        letters = window_letters(self.rank)
        return f"n{letters}c" if self.channels_last else f"nc{letters}"

    @property
    def axes(self) -> str:
        return (self.name if self.ndim > self.rank else window_letters(self.rank))[-self.ndim :]

    @property
    def engine_axes(self) -> str:
        return f"nc{window_letters(self.rank)}"

    def holding(self, shape: Shape) -> Layout:
        """This layout for an engine's `shape`, with more axes if that needs them."""
        needed = next((len(shape) - index for index, size in enumerate(shape) if size > 1), 1)
        rank = len(shape) - 2
        return Layout(rank, self.channels_last, max(needed, self.ndim - self.rank + rank))

    def to_engine[AnyArray: Any](self, array: AnyArray) -> AnyArray:
        return reorder(array, self.axes, self.engine_axes)

    def from_engine[AnyArray: Any](self, array: AnyArray) -> AnyArray:
        return reorder(array, self.engine_axes, self.axes)

    def own(self, engine: Shape) -> Shape:
        """A shape or an index of the engine's, along the user's axes."""
        return tuple(engine[self.engine_axes.index(letter)] for letter in self.axes)

    def engine(self, own: Shape, missing: int = 1) -> Shape:
        """A shape or an index of the user's along the engine's axes, with `missing` for those that it lacks."""
        along = dict(zip(self.axes, own, strict=True))
        return tuple(along.get(letter, missing) for letter in self.engine_axes)

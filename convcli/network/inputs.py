"""A network's input, with the settings that say how to take its values."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from convcli.engine.arrays import Array, LazyArray, Readable, along_channels, memory_order
from convcli.engine.tiles import Index, planar
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, MisfitError, setting
from convcli.layers.dtypes import FLOAT64, fits, precision, real_array
from convcli.layers.records import ExtraChannel
from convcli.layout import Layout

SETTINGS = ("layout", "output_layout", "scale", "mean", "std", "bgr", "grey")
_LUMA = (0.299, 0.587, 0.114)  # Rec. 601


class Input(NamedTuple):
    array: Array
    layout: str | None = None
    output_layout: str | None = None
    scale: ArrayLike | None = None
    mean: ArrayLike | None = None
    std: ArrayLike | None = None
    bgr: bool = False
    grey: bool = False
    is_picture: bool = False
    """Its channels are last, whatever the `layout` that it is to be taken in."""
    extra: ExtraChannel | None = None
    row_is_1d: bool = False
    layout_origin: str = ""
    """What set the `layout`, if that is a standing default that the user may have forgotten."""
    magnitude: int | None = None
    """A bound on its integers, once that is known: finding one reads them all."""
    word: WordType | None = None
    """The type that its file declares."""

    @property
    def scaling(self) -> list[Array] | None:
        """The scale, mean and std of (x * scale - mean) / std, each one number or one per colour channel."""
        if self.scale is None and self.mean is None and self.std is None:
            return None
        given = {"scale": (self.scale, 1), "mean": (self.mean, 0), "std": (self.std, 1)}
        return [real_array(neutral if value is None else value, name) for name, (value, neutral) in given.items()]

    def view(self, layout: Layout, dtype: np.dtype | None = None) -> Readable:
        """As (N, C, ...). Scaled values have the type `dtype`, or else the usual one for inexact work."""
        x: Readable = (layout._replace(channels_last=True) if self.is_picture else layout).to_engine(self.array)
        colours = x.shape[1] - bool(self.extra)
        if self.grey and colours > 1:
            x, colours = _grey(x, colours, precision(x.dtype) if dtype is None else dtype), 1
        if self.bgr:
            x = _reversed_colours(x, colours)
        if scaling := self.scaling:
            x = _scaled(x, scaling, colours, precision(x.dtype) if dtype is None else dtype)
        return x


def _grey(x: Readable, colours: int, dtype: np.dtype) -> LazyArray:
    """Not rounded. Alpha stays as it is."""
    if colours != 3:
        raise MisfitError(f"{setting('grey')} takes red, green and blue, and the input has {colours} channels")

    def read(index: Index) -> Array:
        red, green, blue, *alpha = x[index[0], slice(0, x.shape[1]), *index[2:]].swapaxes(0, 1)
        planes = np.empty((len(red), 1 + len(alpha), *red.shape[1:]), dtype)
        grey = np.multiply(red, _LUMA[0], out=planes[:, 0], dtype=dtype)
        grey += np.multiply(green, _LUMA[1], dtype=dtype)
        grey += np.multiply(blue, _LUMA[2], dtype=dtype)
        if alpha:
            planes[:, 1] = alpha[0]
        return planes[:, index[1]]

    return LazyArray((x.shape[0], x.shape[1] - 2, *x.shape[2:]), dtype, planar(len(x.shape)), read)


def _reversed_colours(x: Readable, colours: int) -> Readable:
    if colours == x.shape[1]:
        return x[:, ::-1]
    order = np.r_[np.arange(colours)[::-1], colours]
    return LazyArray(x.shape, x.dtype, memory_order(x), lambda index: x[index[0], :, *index[2:]][:, order[index[1]]])


def _scaled(x: Readable, scaling: list[Array], colours: int, dtype: np.dtype) -> LazyArray:
    if not scaling[2].all():
        raise ConvError(f"{setting('std')} cannot be 0")
    work = dtype if all(fits(given, dtype) for given in scaling) else FLOAT64
    vectors = [np.full(x.shape[1], neutral, work) for neutral in (1, 0, 1)]
    for name, given, vector in zip(("scale", "mean", "std"), scaling, vectors, strict=True):
        if given.size not in (1, colours):
            message = f"{setting(name)} has {given.size} values and the input {colours} channels"
            raise MisfitError(message, "Give one value, or one per channel.")
        vector[:colours] = given.ravel()

    def read(index: Index) -> Array:
        values = x[index].astype(work)
        for operation, vector in zip((np.multiply, np.subtract, np.divide), vectors, strict=True):
            operation(values, along_channels(vector[index[1]], values), out=values)
        return values.astype(dtype, copy=False)

    return LazyArray(x.shape, dtype, memory_order(x), read)

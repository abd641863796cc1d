"""A network's input, with its preprocessing: conversion to grey, reversed colours, and scaling."""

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
"""The fields of `Input` that users set."""
_LUMA = (0.299, 0.587, 0.114)  # These are the weights of red, green and blue in Rec. 601.
_NEUTRAL_SCALING = {"scale": 1, "mean": 0, "std": 1}


class Input(NamedTuple):
    """The user's array, with the settings that say how to read its axes and its values."""

    array: Array
    layout: str | None = None
    output_layout: str | None = None
    scale: ArrayLike | None = None
    mean: ArrayLike | None = None
    std: ArrayLike | None = None
    bgr: bool = False
    grey: bool = False
    is_picture: bool = False
    """A picture's array has its channels last, whatever `layout` the network is to use."""
    extra: ExtraChannel | None = None
    row_is_1d: bool = False
    """Weights with three axes may make the input a 1-D signal, even if `layout` is nchw or nhwc."""
    layout_origin: str = ""
    """What set the `layout`, if that is a standing default that the user may have forgotten."""
    magnitude: int | None = None
    """A bound on the absolute value of the array's integers. It is stored, since finding it may read them all."""
    word: WordType | None = None
    """The type that the array's file declares."""

    @property
    def scaling(self) -> list[Array] | None:
        """The scale, mean and std of (x * scale - mean) / std, or None if none of them is set.

        Each is one number, or one per colour channel.
        """
        if self.scale is None and self.mean is None and self.std is None:
            return None
        values = {"scale": self.scale, "mean": self.mean, "std": self.std}
        return [real_array(_NEUTRAL_SCALING[name] if value is None else value, name) for name, value in values.items()]

    def view(self, layout: Layout, dtype: np.dtype | None = None) -> Readable:
        """Return the preprocessed input with the axes (N, C, ...). Values are computed only when they are read.

        Grey or scaled values have the type `dtype`, or else the usual one for inexact work.
        """
        if self.is_picture:
            layout = layout._replace(channels_last=True)
        x: Readable = layout.to_engine(self.array)
        colours = x.shape[1] - 1 if self.extra else x.shape[1]
        if self.grey and colours > 1:
            x = _grey(x, colours, precision(x.dtype) if dtype is None else dtype)
            colours = 1
        if self.bgr:
            x = _reversed_colours(x, colours)
        if scaling := self.scaling:
            x = _scaled(x, scaling, colours, precision(x.dtype) if dtype is None else dtype)
        return x


def _grey(x: Readable, colours: int, dtype: np.dtype) -> LazyArray:
    """Replace red, green and blue by their luma, which is not rounded. Alpha stays as it is."""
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
    """Reverse the first `colours` channels, as from RGB to BGR. Alpha stays last."""
    if colours == x.shape[1]:
        return x[:, ::-1]
    order = np.array([*reversed(range(colours)), colours])

    def read(index: Index) -> Array:
        all_channels = x[index[0], :, *index[2:]]
        return all_channels[:, order[index[1]]]

    return LazyArray(x.shape, x.dtype, memory_order(x), read)


def _scaled(x: Readable, scaling: list[Array], colours: int, dtype: np.dtype) -> LazyArray:
    """Apply (x * scale - mean) / std to the first `colours` channels. Alpha stays as it is."""
    _, _, std = scaling
    if not std.all():
        raise ConvError(f"{setting('std')} cannot be 0")
    work_dtype = dtype if all(fits(numbers, dtype) for numbers in scaling) else FLOAT64
    vectors = [np.full(x.shape[1], neutral, work_dtype) for neutral in _NEUTRAL_SCALING.values()]
    for name, numbers, vector in zip(_NEUTRAL_SCALING, scaling, vectors, strict=True):
        if numbers.size not in (1, colours):
            message = f"{setting(name)} has {numbers.size} values and the input {colours} channels"
            raise MisfitError(message, "Give one value, or one per channel.")
        vector[:colours] = numbers.ravel()

    def read(index: Index) -> Array:
        values = x[index].astype(work_dtype)
        for operation, vector in zip((np.multiply, np.subtract, np.divide), vectors, strict=True):
            operation(values, along_channels(vector[index[1]], values), out=values)
        return values.astype(dtype, copy=False)

    return LazyArray(x.shape, dtype, memory_order(x), read)

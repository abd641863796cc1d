"""A network's input, with its preprocessing: missing cells, grey, linear light, reversed colours, and scaling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from convcli.engine import srgb
from convcli.engine.arrays import Array, LazyArray, Readable, along_channels, memory_order
from convcli.engine.tiles import Index, planar
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, MisfitError, one_of, setting
from convcli.layers.dtypes import FLOAT64, fits, precision, real_array
from convcli.layers.records import ExtraChannel
from convcli.layout import Layout
from convcli.notation import counted

SETTINGS = ("layout", "output_layout", "scale", "mean", "std", "bgr", "grey", "linear", "missing")
"""The fields of `Input` that users set."""
MISSING_RULES = ("ignore", "fill", "spread", "none")
_NEARLY_LARGEST_FLOAT32 = 3.4028e38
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
    linear: bool = False
    """Whether sRGB levels are turned into linear light. White keeps its value."""
    missing: str | None = None
    """One of `MISSING_RULES`, if the user chose one."""
    no_data: float | None = None
    """The value that the file declares to mark a missing cell. The network sees such cells as NaN."""
    missing_cells: int | None = None
    """How many cells are missing, once they have been counted. NaN counts only if there is a rule for it."""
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

    @property
    def hides_no_data(self) -> bool:
        """Whether cells with the no-data value are turned into NaN."""
        return bool(self.missing_cells) and self.no_data is not None and not math.isnan(self.no_data)

    def with_missing_counted(self) -> Input:
        """Return a copy whose `missing_cells` is set. The array is read only if it could have such cells."""
        if self.missing_cells is not None:
            return self
        rule = self.missing and one_of(setting("missing"), self.missing, MISSING_RULES)
        counts_nan = rule not in (None, "none") and self.array.dtype.kind == "f"
        count = 0
        if counts_nan or self.no_data is not None:
            values = self.array[..., :-1] if self.extra else self.array
            chunks: Any = np.nditer(values, ["external_loop", "buffered"], buffersize=2**18)
            for chunk in chunks:
                if counts_nan:
                    count += int(np.count_nonzero(np.isnan(chunk)))
                if self.no_data is not None:
                    count += int(np.count_nonzero(is_no_data(chunk, self.no_data)))
        return self._replace(missing=rule, missing_cells=count)

    def require_rule_for_no_data(self) -> None:
        """Refuse to compute with a no-data value as if it were a number, unless the user has asked for that."""
        if self.hides_no_data and self.missing is None:
            cells = counted(self.missing_cells or 0, "cell")
            raise ConvError(
                f"the file's no-data value, {self.no_data:g}, marks {cells} as missing",
                f"Add {setting('missing', 'ignore')} to skip these cells. Other choices are fill (fill them in), "
                "spread (a window with a missing cell gives a missing result) and none (treat the value "
                "as an ordinary number).",
            )

    def view(self, layout: Layout, dtype: np.dtype | None = None) -> Readable:
        """Return the preprocessed input with the axes (N, C, ...). Values are computed only when they are read.

        Grey or scaled values have the type `dtype`, or else the usual one for inexact work.
        """
        if self.is_picture:
            layout = layout._replace(channels_last=True)
        x: Readable = layout.to_engine(self.array)
        colours = x.shape[1] - 1 if self.extra else x.shape[1]
        float_dtype = precision(x.dtype) if dtype is None else dtype
        if self.hides_no_data and self.no_data is not None:
            x = _on_colours(x, colours, float_dtype, partial(_no_data_as_nan, self.no_data, float_dtype))
        if self.grey and colours > 1:
            x = _grey(x, colours, float_dtype)
            colours = 1
        if self.linear:
            x = _on_colours(x, colours, float_dtype, _srgb_decoder(self.array.dtype, float_dtype))
        if self.bgr:
            x = _reversed_colours(x, colours)
        if scaling := self.scaling:
            x = _scaled(x, scaling, colours, float_dtype)
        return x


def is_no_data(values: Array, no_data: float) -> Array:
    """Mark the cells that hold a declared no-data value."""
    if values.dtype.kind == "f" and values.itemsize == 4 and _NEARLY_LARGEST_FLOAT32 <= abs(no_data) < math.inf:
        # The usual marker is the lowest float32, and files often declare it with too few digits.
        return values * math.copysign(1, no_data) >= _NEARLY_LARGEST_FLOAT32
    with np.errstate(over="ignore"):
        return values == no_data


def _no_data_as_nan(no_data: float, dtype: np.dtype, values: Array) -> Array:
    floats = values.astype(dtype)
    floats[is_no_data(values, no_data)] = np.nan
    return floats


def _srgb_decoder(level_dtype: np.dtype, dtype: np.dtype) -> Callable[[Array], Array]:
    """Return a function from the sRGB levels of a picture of this type to linear light."""
    if level_dtype.kind != "u" or level_dtype.itemsize > 2:
        message = f"{setting('linear')} needs an sRGB picture of 8 or 16 bits, but the input is {level_dtype.name}"
        raise ConvError(message, f"Remove {setting('linear')}. Measured data is usually linear already.")
    white = int(np.iinfo(level_dtype).max)
    table = (white * srgb.to_linear(np.arange(white + 1) / white)).astype(dtype)

    def decode(levels: Array) -> Array:
        return table[levels] if levels.dtype.kind == "u" else white * srgb.to_linear(levels / white)

    return decode


def _on_colours(x: Readable, colours: int, dtype: np.dtype, change: Callable[[Array], Array]) -> LazyArray:
    """Apply an elementwise function to the first `colours` channels. Alpha stays as it is."""

    def read(index: Index) -> Array:
        values = x[index]
        changed = change(values)
        is_alpha = np.arange(x.shape[1])[index[1]] >= colours
        if is_alpha.any():
            changed[:, is_alpha] = values[:, is_alpha]
        return changed

    return LazyArray(x.shape, dtype, memory_order(x), read)


def _grey(x: Readable, colours: int, dtype: np.dtype) -> LazyArray:
    """Replace red, green and blue by their luma, which is not rounded. Alpha stays as it is."""
    if colours != 3:
        raise MisfitError(
            f"{setting('grey')} needs 3 channels (red, green and blue), but the input has {colours} channels"
        )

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
        raise ConvError(f"{setting('std')} cannot be 0, because the input is divided by it")
    work_dtype = dtype if all(fits(numbers, dtype) for numbers in scaling) else FLOAT64
    vectors = [np.full(x.shape[1], neutral, work_dtype) for neutral in _NEUTRAL_SCALING.values()]
    for name, numbers, vector in zip(_NEUTRAL_SCALING, scaling, vectors, strict=True):
        if numbers.size not in (1, colours):
            message = f"{setting(name)} has {numbers.size} values, but the input has {counted(colours, 'channel')}"
            raise MisfitError(message, "Give one value, or one for each channel.")
        vector[:colours] = numbers.ravel()

    def read(index: Index) -> Array:
        values = x[index].astype(work_dtype)
        for operation, vector in zip((np.multiply, np.subtract, np.divide), vectors, strict=True):
            operation(values, along_channels(vector[index[1]], values), out=values)
        return values.astype(dtype, copy=False)

    return LazyArray(x.shape, dtype, memory_order(x), read)

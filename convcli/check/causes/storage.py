"""Rounding, overflow and loss of digits in a result that was right."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from convcli.check.change import Change
from convcli.check.interval import Interval
from convcli.check.sample import Sample
from convcli.check.slips import with_epilogue, with_inputs, with_kernels
from convcli.engine.arrays import Array
from convcli.engine.rounding import ROUNDINGS
from convcli.engine.tiles import Tile
from convcli.engine.word_type import WordType
from convcli.layers.activations import Function
from convcli.layers.conv import kernels_of
from convcli.layers.layer import Layer

_ROUNDINGS = {
    "half-even": ("values are rounded to whole numbers", "", 0.5),
    "half-up": ("values are rounded to whole numbers, with ties up", "adding a half before a shift or a cast", 0.6),
    "half-away": ("values are rounded to whole numbers, with ties away from 0", "C's round", 0.7),
    "trunc": ("values are truncated: fractions are cut off", "a C cast, astype", 0.8),
    "floor": ("values are rounded down", "a right shift, Python's //", 0.9),
}
_WRAPPING_TOOLS = "scipy.ndimage and NumPy on an integer array, a narrow accumulator in C or RTL"
_SATURATING_TOOLS = "OpenCV's filter2D with ddepth=-1, Pillow, ImageMagick, vips, int8 inference"


def _rounded(rule: str, interval: Interval, tile: Tile) -> Interval:
    """A tie goes the rule's way, or any noise would pass for rounding."""
    return interval.rounded(ROUNDINGS[rule].of_floats, exact_at=0.5 if rule.startswith("half") else None)


def rounding(sample: Sample) -> Iterator[Change]:
    if sample.file.is_integer_valued and not (sample.is_integer_valued or sample.comparison.is_stretched):
        for rule, (words, tools, cost) in _ROUNDINGS.items():
            settings = {"dtype": "int32"} | ({} if rule == "half-even" else {"rounding": rule})
            yield Change(words, settings, tools, cost, effect=partial(_rounded, rule))


def overflow(sample: Sample) -> Iterator[Change]:
    low, high = sample.file.extent
    if not (sample.file.is_integer_valued and sample.is_integer_valued) or (
        low <= sample.ours.min() and sample.ours.max() <= high
    ):
        return
    low, high = int(low), int(high)
    for kind in ("uint", "int") if low >= 0 else ("int",):
        least = max(2, max(high, ~low).bit_length() + (kind == "int"))
        usual = next((bits for bits in (8, 16, 32) if bits >= least), least)
        for word in (WordType(kind, bits) for bits in dict.fromkeys((usual, least)) if bits < 63):
            (bottom, top), cost = word.extent, (1 if word.bits == usual else 1.15) + 0.2 * (kind == "int" and low >= 0)
            words = f"the sums wrap around in {word}" + (", or signed words are read as unsigned" * (kind == "uint"))
            settings = {"dtype": str(word), "overflow": "wrap"}
            yield Change(words, settings, _WRAPPING_TOOLS, cost, effect=partial(_wrapped, word))
            if high == top or low == bottom < 0:  # A floor of 0 alone is a relu.
                words, clamp = (
                    f"the sums are saturated (clamped) to {word}, {bottom}..{top}",
                    partial(np.clip, min=bottom, max=top),
                )
                yield Change(
                    words, settings | {"overflow": "saturate"}, _SATURATING_TOOLS, cost + 0.05, effect=_through(clamp)
                )


def other_sign(sample: Sample) -> Iterator[Change]:
    word = sample.comparison.network.output.word
    if (
        sample.comparison.stage.is_output
        and str(word) == "int8"
        and sample.file.is_integer_valued
        and sample.file.extent[1] < 128
    ):
        words = "the words are uint8, each value plus 128, where ours are int8"
        yield Change(
            words, tools="uint8 kernels", cost=1.2, effect=_through(lambda v: np.where(v < 0, v + 128.0, v - 128.0))
        )


def digits(sample: Sample) -> Iterator[Change]:
    values = sample.file.some_values
    if sample.file.is_integer_valued or not sample.is_near:
        return
    for name, narrow in (("float16", as_float16), ("bfloat16", as_bfloat16)):
        if (narrow(values) == values).all():
            typed = {"dtype": name} if name == "float16" else {}
            yield Change(f"the result is stored as {name}", typed, HALF_TOOLS, 0.8, effect=_through(narrow))

    def fewest(style: str) -> int:
        return next(
            (n for n in range(9) if all(float(f"{each:.{n}{style}}") == each for each in values[:50].tolist())), 0
        )

    if places := fewest("f"):
        words, settings = f"the file holds only {places} decimals", {"atol": 10.0**-places, "rtol": 1e-5}
        yield Change(words, settings, "printf's %f", 0.7, effect=_through(partial(_printed, f"%.{places}f")))
    if (after := fewest("e")) > 1:
        words, settings = f"the file holds only {after + 1} significant digits", {"rtol": 10.0**-after, "atol": 1e-5}
        yield Change(words, settings, "printf's %g", 0.9, effect=_through(partial(_printed, f"%.{after}e")))


def _printed(form: str, values: Array) -> Array:
    return np.array([float(form % each) for each in values.ravel().tolist()]).reshape(values.shape)


def _through(function: Function) -> Callable[[Interval, Tile], Interval]:
    return lambda interval, tile: interval.mapped(function)


# Floats with fewer bits.


HALF_TOOLS = "PyTorch's autocast, most GPU and NPU inference"
_TF32_TOOLS = "cuDNN on recent GPUs, unless torch.backends.cudnn.allow_tf32 is False"


def _cut(dropped: int, ties: str, values: Array) -> Array:
    """float32 values without their last bits."""
    bits, half = values.astype(np.float32).view(np.uint32), 1 << dropped - 1
    nudge = half - 1 + (bits >> dropped & 1) if ties == "even" else half if ties == "away" else 0
    cut = ((bits + nudge) >> dropped << dropped).view(np.float32)
    return np.where(np.isfinite(values), cut, values)


def as_float16(values: Array) -> Array:
    return values.astype(np.float16).astype(values.dtype)


as_bfloat16 = partial(_cut, 16, "even")


def operands(layer: Layer) -> Iterator[Change]:
    def narrowed(narrow: Function, with_bias: bool, layer: Layer) -> Layer:
        bias = (
            narrow(layer.epilogue.bias.astype(np.float64))
            if with_bias and layer.epilogue.bias is not None
            else layer.epilogue.bias
        )
        twin = with_epilogue(with_kernels(layer, narrow(kernels_of(layer).astype(layer.types.work))), bias=bias)
        return with_inputs(lambda cells: narrow(cells.astype(np.result_type(cells, np.float32))), layer.types.work)(
            twin
        )

    if layer.types.exact:
        return
    words = "the input and the weights are rounded to {}"
    for ties in ("away", "even", "none"):
        slip = partial(narrowed, partial(_cut, 13, ties), False)
        yield Change(words.format("TF32, which keeps 10 bits"), tools=_TF32_TOOLS, cost=1.1, slip=slip)
    for name, narrow in (("float16", as_float16), ("bfloat16", as_bfloat16)):
        for with_bias in (False, True)[: 1 + layer.epilogue.has_bias]:
            yield Change(words.format(name), tools=HALF_TOOLS, cost=1.2, slip=partial(narrowed, narrow, with_bias))


def _wrapped(word: WordType, interval: Interval, tile: Tile) -> Interval:
    return interval.wrapped(word)

"""Rounding, overflow and loss of precision."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from convcli.check.causes.change import Change
from convcli.check.span import Span
from convcli.engine.arrays import Array, extent

_ROUNDINGS = [
    Change(
        "values are rounded to whole numbers",
        {"dtype": "int32"},
        cost=0.5,
        effect=partial(Span.rounded, function=np.rint),
    ),
    Change(
        "values are truncated: fractions are cut off",
        {},
        "a C cast, astype",
        effect=partial(Span.rounded, function=np.trunc),
    ),
    Change(
        "values are rounded down",
        {},
        "a right shift, Python's //",
        1.1,
        effect=partial(Span.rounded, function=np.floor),
    ),
]
_WRAPPING_TOOLS = "scipy.ndimage and NumPy on an integer array, a narrow accumulator in C or RTL"
_SATURATING_TOOLS = "OpenCV's filter2D with ddepth=-1, Pillow, ImageMagick, vips, int8 inference"
_HALF_TOOLS = "PyTorch's autocast, most GPU and NPU inference"


def storage_effects(theirs: Array, epsilon: float) -> list[tuple[Change, ...]]:
    """The combinations that could have left values like these."""
    low, high = extent(theirs)
    if low == high:  # Almost any of them can give a constant.
        return [()]
    sample = theirs.flat[:: max(1, theirs.size // 2000)]
    found: list[tuple[Change, ...]] = [()]
    if (sample == np.rint(sample)).all():
        overflows = [(), *((effect,) for effect in _overflows(low, high))]
        found = [*overflows, *((rounding, *overflow) for rounding in _ROUNDINGS for overflow in overflows)]
    if sample.dtype.kind == "f":
        losses = [
            *_half_precisions(sample),
            *_printed_digits(sample),
            _spread_rounding(100 * epsilon * max(-low, high)),
        ]
        found += [(effect,) for effect in losses]
    return found


def _overflows(low: float, high: float) -> Iterator[Change]:
    for kind in "ui":
        types = (np.iinfo(f"{kind}{size}") for size in (1, 2, 4))
        if limits := next((each for each in types if each.min <= low and high <= each.max), None):
            name, bottom, top = limits.dtype.name, limits.min, limits.max
            words = f"the sums wrap around in {name}" + (", or are printed as unsigned" if name == "uint32" else "")
            cost = 1 if kind == "u" or low < 0 else 1.2
            yield Change(words, {}, _WRAPPING_TOOLS, cost, effect=partial(Span._replace, modulus=top - bottom + 1))
            if low == bottom or high == top:
                clamp = partial(Span.mapped, function=partial(np.clip, min=bottom, max=top))
                words = f"the sums are saturated (clamped) to {name}, {bottom}..{top}"
                yield Change(words, {}, _SATURATING_TOOLS, 1.05 if high == top else 1.2, effect=clamp)


def _half_precisions(sample: Array) -> Iterator[Change]:
    def blur(span: Span, epsilon: float) -> Span:
        return span.widened(epsilon * (span.terms + np.abs(span.high)) + 2**-24)

    words, single = "it was computed or stored with {} precision", sample.astype(np.float32)
    if np.array_equal(sample.astype(np.float16), sample, equal_nan=True):
        yield Change(
            words.format("float16"), {"dtype": "float16"}, _HALF_TOOLS, 1.3, effect=partial(blur, epsilon=2**-10)
        )
    if (single == sample).all() and not (single.view(np.uint32) & 0xFFFF).any() and (sample != np.rint(sample)).any():
        yield Change(words.format("bfloat16"), {}, _HALF_TOOLS, 1.4, effect=partial(blur, epsilon=2**-7))


def _printed_digits(sample: Array) -> Iterator[Change]:
    values = sample[np.isfinite(sample)][:200].tolist()

    def digits(style: str) -> int:
        return next((n for n in range(9) if all(float(f"{value:.{n}{style}}") == value for value in values)), 0)

    if (places := digits("f")) > 1:
        words, settings = f"the file holds only {places} decimals", {"atol": 10.0**-places, "rtol": 1e-5}
        yield Change(words, settings, "printf's %f", 0.7, effect=lambda span: span.widened(0.5 * 0.1**places))
    if (after := digits("e")) > 2:
        words, settings = f"the file holds only {after + 1} significant digits", {"rtol": 10.0**-after, "atol": 1e-5}
        share = 0.5 * 0.1**after
        yield Change(words, settings, "printf's %g", 0.9, effect=lambda span: span.widened(share * abs(span.high)))


def _spread_rounding(slack: float) -> Change:
    words = "only rounding differs, but it is spread from large values to small ones"
    tools = "FFT and Winograd methods: scipy.signal.convolve, OpenCV with large kernels, cuDNN"
    return Change(words, {"atol": float(f"{2 * slack:.0e}")}, tools, 0.9, effect=lambda span: span.widened(slack))

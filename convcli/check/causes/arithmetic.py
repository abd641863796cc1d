"""Bugs in a layer's arithmetic: rounding, overflow, zero points, scale factors, and types with too few bits."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from convcli.check.change import (
    COMMON,
    LESS_COMMON,
    RARE,
    Change,
    bug_in_inputs,
    bug_in_sums,
    with_epilogue,
    with_headroom,
    with_kernels,
)
from convcli.engine.arrays import Array, Readable
from convcli.engine.rounding import ROUNDINGS, RULES, RUNTIMES, ScaleFactor, fitted
from convcli.engine.tiles import Tile
from convcli.engine.word_type import WordType
from convcli.layers.activations import LINEAR, Function
from convcli.layers.conv import kernels_of, weights_of
from convcli.layers.layer import Layer

HALF_PRECISION_TOOLS = "PyTorch's autocast, most GPU and NPU inference"
_TF32_TOOLS = "cuDNN on recent GPUs, unless torch.backends.cudnn.allow_tf32 is False"
_INPUT_OFFSET = "input_offset, which is the zero point with the opposite sign"
_ROUNDING_TOOLS = {
    "floor": ["a plain right shift"],
    "trunc": ["C's division and casts"],
    "half-up": ["cmsis-nn with CMSIS_NN_USE_SINGLE_ROUNDING", "adding a half before the shift"],
    "int16": ["the int16 kernels of TFLite and CMSIS-NN"],
    "half-away": ["C's round", "TFLite's average pooling"],
}
_ACCUMULATOR_BITS = (16, 32, 24, 20, 18, 12)  # The likeliest come first.


# Rounding and overflow.


def rounding_rule(layer: Layer) -> Iterator[Change]:
    types, requantization = layer.types, layer.epilogue.requantization
    has_factor = requantization is not None and bool((requantization.factor.float64 != 1).any())
    has_fractions = not types.exact or has_factor or layer.reduction.is_average
    if not types.word.is_integer or layer.epilogue.is_definite or not has_fractions:
        return
    for name in RULES if has_factor else ROUNDINGS:
        if name == types.rounding:
            continue
        tools = _ROUNDING_TOOLS.get(name, [])
        if has_factor:
            runtimes = [runtime for runtime, rules in RUNTIMES.items() if rules.get(layer.description.kind) == name]
            tools = runtimes + tools
        cost = 0.95 if tools else COMMON
        if name == "half-up":
            cost = 0.9
        explanation = f"the rounding is {name}, not {types.rounding}: {_describe_rounding(name)}"
        yield Change(explanation, {"rounding": name}, ", ".join(tools), cost)


def _describe_rounding(name: str) -> str:
    rule = RULES[name]
    if rule.first:
        text = f"the product is {'cut' if rule.first == 'floor' else 'rounded'} to its upper bits, then "
    else:
        text = "values are "
    if rule.short_multiplier:
        text += "scaled by a multiplier of 16 bits and "
    elif rule.floats:
        text += f"scaled in {rule.floats} and "
    return text + ROUNDINGS[rule.last].words


def overflow_rule(layer: Layer) -> Iterator[Change]:
    types, requantization = layer.types, layer.epilogue.requantization
    if types.overflow == "wrap":
        yield Change(f"values saturate to {types.word}, and do not wrap", {"overflow": "saturate"}, cost=0.9)
    elif types.overflow == "saturate":
        explanation = f"values wrap around in {types.word}, and do not saturate"
        yield Change(explanation, {"overflow": "wrap"}, "a cast without a clamp", cost=0.9)
        if requantization and requantization.word.kind == "int":
            lowest = requantization.clamp[0]
            if lowest == requantization.word.extent[0]:
                explanation = f"values are clamped at {lowest + 1}, not {lowest}"
                bug = partial(with_epilogue, requantization=requantization._replace(floor=lowest + 1))
                yield Change(explanation, tools="a symmetric range", cost=LESS_COMMON, bug=bug)


# Zero points and scales.


def input_zero_point(layer: Layer) -> Iterator[Change]:
    if not any(layer.input_zeros):
        return
    yield Change("the input's zero point is missing", {"input_zero": 0})
    explanation = "the input's zero point has the wrong sign"
    negated = tuple(-zero for zero in layer.input_zeros)
    low, high = layer.input.word.extent
    if low <= min(negated) and max(negated) <= high:
        yield Change(explanation, {"input_zero": negated if len(negated) > 1 else negated[0]}, _INPUT_OFFSET)
    else:  # No setting can give a zero point that the input's type does not hold.
        yield Change(explanation, tools=_INPUT_OFFSET, bug=_with_negated_input_zeros)


def _with_negated_input_zeros(layer: Layer) -> Layer:
    return with_headroom(layer).replace(input_zeros=[-zero for zero in layer.input_zeros])


def zero_point_in_padding(layer: Layer) -> Iterator[Change]:
    zero = layer.input_zeros[0]
    if zero and layer.description.pad_value is None:
        yield Change("the input's zero point is not used for the padding, which holds 0", {"pad_value": 0}, cost=0.9)
        yield Change(
            "the padding holds the zero point with the wrong sign", {"pad_value": -zero}, _INPUT_OFFSET, LESS_COMMON
        )
        explanation = "the padding holds the zero point, but the zero point was already subtracted from the input"
        yield Change(explanation, {"pad_value": 2 * zero}, cost=LESS_COMMON)


def swapped_scales(layer: Layer) -> Iterator[Change]:
    if layer.description.kind != "add" or len(layer.inputs) != 2:
        return
    scales = np.asarray(layer.description.input_scale)
    if scales.size == 2:
        settings = {"input_scale": tuple(reversed(scales.tolist())), "input_zero": tuple(reversed(layer.input_zeros))}
        yield Change("the scales and zero points of the two inputs are swapped", settings, cost=LESS_COMMON)


def kernel_zero_point(layer: Layer) -> Iterator[Change]:
    zeros = layer.description.kernel_zero
    if zeros is None or not np.any(zeros):
        return
    zero_per_filter = np.asarray(zeros).reshape(-1, *[1] * (kernels_of(layer).ndim - 1))

    def negated(layer: Layer) -> Layer:
        return with_kernels(with_headroom(layer), kernels_of(layer) + 2 * zero_per_filter)

    yield Change("the kernel's zero point is missing", {"kernel_zero": 0})
    yield Change("the kernel's zero point has the wrong sign", cost=LESS_COMMON, bug=negated)


def output_zero_point(layer: Layer) -> Iterator[Change]:
    requantization = layer.epilogue.requantization
    if not requantization or not requantization.zero:
        return
    zero = requantization.zero
    yield Change("the output's zero point is missing", {"output_zero": 0})
    explanation = "the output's zero point has the wrong sign"
    low, high = requantization.word.extent
    if low <= -zero <= high:
        yield Change(explanation, {"output_zero": -zero})
    else:
        yield Change(explanation, bug=partial(_with_output_moved, clamp_by=-2 * zero, zero_by=-2 * zero))
    if requantization.floor is not None:
        explanation = "the activation clamps at 0, not at the output's zero point"
        yield Change(explanation, cost=0.95, bug=partial(_with_output_moved, clamp_by=-zero, zero_by=0))


def _with_output_moved(layer: Layer, clamp_by: int, zero_by: int) -> Layer:
    """Add to the bounds at which the activation clamps, and to the output's zero point."""
    old = layer.epilogue.requantization
    assert old is not None
    floor, ceiling = (None if bound is None else bound + clamp_by for bound in (old.floor, old.ceiling))
    new = old._replace(floor=floor, ceiling=ceiling, zero=old.zero + zero_by)
    return with_epilogue(with_headroom(layer), requantization=new)


def scale_factor(layer: Layer) -> Iterator[Change]:
    requantization = layer.epilogue.requantization
    if not requantization or (requantization.factor.float64 == 1).all():
        return
    factor = requantization.factor
    for bits, ratio in ((1, "twice"), (-1, "half")):
        explanation = f"the shift is off by one: the factor is {ratio} the expected one"
        yield Change(explanation, cost=1.4, bug=partial(_with_shift_changed, bits))
    to_first_shift = factor.shift[0] - factor.shift
    if to_first_shift.any():
        explanation = "each filter has its own multiplier, but all use the shift of the first filter"
        yield Change(explanation, cost=LESS_COMMON, bug=partial(_with_shift_changed, to_first_shift))
    if np.ptp(factor.float64):
        per_filter = {
            name: np.broadcast_to(getattr(layer.description, name), len(factor.shift))
            for name in ("kernel_scale", "multiplier", "shift", "right_shift")
            if name in layer.description.given
        }
        for which, index in (("first", 0), ("largest", int(factor.float64.argmax())), ("last", -1)):
            yield Change(
                f"one factor, the {which}, is used for all filters",
                {name: values[index].item() for name, values in per_filter.items()},
                "a per-tensor kernel on per-channel weights",
                cost=1.1 if index == 0 else 1.4,
            )


def _with_shift_changed(bits: int | Array, layer: Layer) -> Layer:
    requantization = layer.epilogue.requantization
    assert requantization is not None
    old = requantization.factor
    new = ScaleFactor(old.multiplier, old.shift + bits, np.ldexp(old.float32, bits), np.ldexp(old.float64, bits))
    return with_epilogue(with_headroom(layer), requantization=requantization._replace(factor=new))


# Wrong integer types.


def input_signedness(layer: Layer) -> Iterator[Change]:
    word = layer.input.word
    if word.is_integer and word.bits <= 16 and not layer.input.extra:
        other = WordType("uint" if word.kind == "int" else "int", word.bits)
        bug = bug_in_inputs(lambda cells: fitted(cells, other, "wrap"), np.dtype(np.int64))
        yield Change(f"the input is read as {_describe_signedness(other)}", cost=1.1, bug=bug)


def kernel_signedness(layer: Layer) -> Iterator[Change]:
    if not layer.types.exact:
        return
    weights = weights_of(layer).values
    low, high = weights.min(), weights.max()
    if low < 0 or high > 127:
        bits = 8 if low >= -128 and high < 256 else 16
        other = WordType("uint" if low < 0 else "int", bits)
        explanation = f"the weights are read as {_describe_signedness(other)}"
        settings = {"kernel": fitted(weights, other, "wrap")}
        yield Change(explanation, settings, "a Verilog reg that is not signed", LESS_COMMON)


def _describe_signedness(word: WordType) -> str:
    return f"{'signed' if word.kind == 'int' else 'unsigned'} ({word})"


def narrow_accumulator(layer: Layer) -> Iterator[Change]:
    # `afterwards.overflow` covers the layers whose accumulator is their result.
    is_result = not layer.description.is_quantized and layer.epilogue.activation.name == LINEAR.name
    if not layer.types.exact or is_result:
        return
    largest = max(map(abs, layer.accumulator_range()))
    too_few_bits = [bits for bits in _ACCUMULATOR_BITS if 2 ** (bits - 1) <= largest]
    for rank, bits in enumerate(too_few_bits):
        for overflow, verb, cost in (("wrap", "wraps around", 1.2), ("saturate", "saturates", RARE)):
            bug = bug_in_sums(partial(_overflowing_sums, WordType("int", bits), overflow))
            yield Change(f"the accumulator has only {bits} bits, and {verb}", cost=cost + rank / 50, bug=bug)


def _overflowing_sums(word: WordType, overflow: str, layer: Layer, xs: list[Readable], tile: Tile) -> Array:
    """The sums overflow together with their bias, which is then taken off again for the epilogue to add."""
    sums = layer.sums(xs, tile)
    accumulators = layer.epilogue.accumulators(sums, tile)
    return sums + (fitted(accumulators, word, overflow) - accumulators)


# Floats with fewer bits.


def narrow_floats(layer: Layer) -> Iterator[Change]:
    if layer.types.exact:
        return
    explanation = "the input and the weights are rounded to"
    for rounding in ("half-away", "half-even", "trunc"):
        as_tf32 = partial(_without_last_bits, bits=13, rounding=rounding)
        bug = partial(_with_narrow_operands, narrow=as_tf32, narrows_bias=False)
        yield Change(f"{explanation} TF32, which keeps 10 bits", tools=_TF32_TOOLS, cost=1.1, bug=bug)
    bias_variants = (False, True) if layer.epilogue.has_bias else (False,)
    for name, narrow in (("float16", as_float16), ("bfloat16", as_bfloat16)):
        for narrows_bias in bias_variants:
            bug = partial(_with_narrow_operands, narrow=narrow, narrows_bias=narrows_bias)
            yield Change(f"{explanation} {name}", tools=HALF_PRECISION_TOOLS, cost=1.2, bug=bug)


def _with_narrow_operands(layer: Layer, narrow: Function, narrows_bias: bool) -> Layer:
    work_type, bias = layer.types.work, layer.epilogue.bias
    if narrows_bias and bias is not None:
        bias = narrow(bias.astype(np.float64))
    kernels = narrow(kernels_of(layer).astype(work_type))
    with_narrow_inputs = bug_in_inputs(lambda cells: narrow(cells.astype(np.result_type(cells, np.float32))), work_type)
    return with_narrow_inputs(with_epilogue(with_kernels(layer, kernels), bias=bias))


def as_float16(values: Array) -> Array:
    return values.astype(np.float16).astype(values.dtype)


def as_bfloat16(values: Array) -> Array:
    return _without_last_bits(values, 16, "half-even")


def _without_last_bits(values: Array, bits: int, rounding: str) -> Array:
    """Round float32 values so that this many of their last bits are 0."""
    words = values.astype(np.float32).view(np.uint32)
    half = 1 << (bits - 1)
    if rounding == "half-even":
        last_kept_bit = (words >> bits) & 1
        words = words + (half - 1 + last_kept_bit)
    elif rounding == "half-away":
        words = words + half
    rounded = ((words >> bits) << bits).view(np.float32)
    return np.where(np.isfinite(values), rounded, values)

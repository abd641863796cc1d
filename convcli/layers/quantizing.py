"""Checking the settings of an integer layer, and turning them into zero points and a `Requantization`.

The *factor* is what the layer multiplies its integer sums by. Users give it in one of three *forms*: as scales, as a
multiplier with a shift, or as a right shift.
"""

from functools import reduce
from math import isfinite
from typing import Any, NamedTuple, Self

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.rounding import ROUNDINGS, RULES, Requantization, ScaleFactor
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, MisfitError, setting
from convcli.layers.activations import Activation
from convcli.layers.dtypes import FLOAT32, FLOAT64, Types, integer_type
from convcli.layers.settings import QUANTIZING, Description
from convcli.notation import counted

SCALES = ("input_scale", "kernel_scale", "output_scale")
STORAGE_SETTINGS = frozenset({"rounding", "overflow"})
"""The settings that say how a value is stored as an integer. They do not make a layer a quantised one."""

_FACTOR_FORMS = (SCALES, ("multiplier", "shift"), ("right_shift",))
# The default rounding and overflow for each form of the factor, by the form's first setting.
_DEFAULT_RULES = {
    "input_scale": ("double", "saturate"),
    "multiplier": ("double", "saturate"),
    "right_shift": ("floor", "error"),
}
_CLAMPS_IN_REAL_UNITS = ("relu6", "hard_tanh")


def broadcast_setting(description: Description, name: str, count: int, noun: str, default: float = 0) -> Array:
    """Return a setting with one value for each of `count` things. The user may have given one value for all."""
    values: Array | None = getattr(description, name)
    if values is not None and len(values) not in (1, count):
        message = f"{setting(name)} has {len(values)} values, but the layer has {counted(count, noun)}"
        raise MisfitError(message, "Give one value" + (f", or one for each {noun}." if count > 1 else "."))
    return np.broadcast_to(default if values is None else values, count)


def input_zeros(description: Description, words: list[WordType]) -> list[int]:
    """Return the zero point of each input, given the inputs' types. Without quantisation, all are 0."""
    if not description.is_quantized:
        return [0] * len(words)
    if float_words := [word for word in words if not word.is_integer]:
        remedy = (
            "Quantize the input first. If its values are already integers, give them an integer type, such as int8."
        )
        raise ConvError(
            f"{_first_quantizing_setting(description)} needs an input of integers, but the input is {float_words[0]}",
            remedy,
        )
    zeros = broadcast_setting(description, "input_zero", len(words), "input").tolist()
    for word, zero in zip(words, zeros, strict=True):
        require_zero_points_fit(word, "input_zero", zero, "the input's type")
    return zeros


def input_scales(description: Description, count: int) -> Array | None:
    return None if description.input_scale is None else broadcast_setting(description, "input_scale", count, "input")


def minus_zero_point(values: Array, zero: Array | int, magnitude: int) -> Array:
    """Subtract the zero point from integers whose absolute value is at most `magnitude`."""
    return np.subtract(values, zero, dtype=centred_type(zero, magnitude), casting="unsafe")


def centred_type(zero: Array | int, magnitude: int) -> np.dtype:
    """Return a type that holds the results of `minus_zero_point`."""
    bound = magnitude + (abs(zero) if isinstance(zero, int) else int(np.abs(zero).max()))
    return np.dtype(np.int16) if bound < 2**15 else integer_type(bound)


def require_zero_points_fit(word: WordType, name: str, zeros: Any, what: str) -> None:
    """Refuse zero points that the type `word` cannot hold. `name` is their setting, and `what` describes the type."""
    low, high = word.extent
    if outside := [zero for zero in np.ravel(zeros).tolist() if not low <= zero <= high]:
        remedy = (
            f"Give a zero point from {low} to {high}. In CMSIS-NN and TFLite, "
            "input_offset is the zero point with the opposite sign."
        )
        raise ConvError(f"{setting(name, outside[0])} does not fit in {what}, {word}", remedy)


def factor_form(description: Description, settings: frozenset[str]) -> tuple[str, ...]:
    """Return the names of the settings that give the layer's factor, or () if there is no factor.

    `settings` are those that this kind of layer accepts. A pooling, for example, needs no `kernel_scale`.
    """
    user_settings = description.given

    def first_given(form: tuple[str, ...]) -> str:
        return setting(next(name for name in form if name in user_settings))

    forms = [form for form in _FACTOR_FORMS if any(name in user_settings for name in form)]
    if not forms:
        return ()
    if len(forms) > 1:
        message = f"{first_given(forms[0])} and {first_given(forms[1])} both set the factor that scales the sums"
        raise ConvError(message, "Remove one of them.")
    form = tuple(name for name in forms[0] if name in settings)
    if missing := [setting(name) for name in form if name not in user_settings]:
        raise ConvError(
            f"{first_given(form)} is not enough to compute the factor that scales the sums",
            f"Add {' and '.join(missing)}.",
        )
    return form


def factor_of(description: Description, channels: int, input_scale: float | None) -> ScaleFactor:
    """Return each output channel's factor.

    If scales are given, `input_scale` is the real value of one step of the summed inputs.
    """

    def per_channel(name: str, default: float = 0) -> Array:
        return broadcast_setting(description, name, channels, "output channel", default)

    if input_scale is not None and description.output_scale is not None:
        return factor_of_scales(input_scale, per_channel("kernel_scale", 1), description.output_scale[0])
    if description.multiplier is not None:
        return ScaleFactor.of_multiplier(per_channel("multiplier"), per_channel("shift"))
    # The multiplier 2^30 stands for 1/2, so one more left shift makes it 1.
    return ScaleFactor.of_multiplier(np.array(2**30), 1 - per_channel("right_shift"))


def factor_of_scales(input: Any, kernel: Any, output: Any) -> ScaleFactor:
    """Return the factor `input * kernel / output`. It is computed in both float types, as runtimes differ."""
    with np.errstate(all="ignore"):
        in_float32, in_float64 = (
            np.asarray(input, dtype) * np.asarray(kernel, dtype) / np.asarray(output, dtype)
            for dtype in (FLOAT32, FLOAT64)
        )
    if not (in_float64.max() < 2.0**62 and np.isfinite(in_float32).all()):
        raise ConvError(
            f"the scales give a factor of {in_float64.max():.3g}, which is too large",
            "Check the scales. The factor is input scale * kernel scale / output scale.",
        )
    return ScaleFactor.of_floats(in_float32, in_float64)


def stored_types(types: Types, description: Description, form: tuple[str, ...], inputs: list[WordType]) -> Types:
    """Complete `types` with the result's declared type, its rounding and its overflow rule.

    Their defaults follow from the `form` of the factor, and from the types of the `inputs`.
    """
    rounding, overflow = _DEFAULT_RULES.get(form[0] if form else "", (types.rounding, types.overflow))
    word = WordType.of(types.result)
    if description.dtype is not None:
        word = description.dtype
    elif overflow == "saturate" or (len(set(inputs)) == 1 and types.stated == inputs[0]):
        word = inputs[0]
    elif types.bound is not None and description.output_zero is not None:
        word = WordType.of(integer_type(types.bound + abs(description.output_zero.item())))
    types = types._replace(
        result=types.result if word.dtype.name == types.result.name else word.dtype,
        stated=word,
        rounding=description.rounding or rounding,
        overflow=description.overflow or overflow,
    )
    _refuse_contradictions(types, description)
    return types


def requantization(description: Description, types: Types, factor: ScaleFactor, has_factor: bool) -> Requantization:
    """Return the rule that turns a layer's accumulators into its output, with the activation as a clamp."""
    zero = broadcast_setting(description, "output_zero", 1, "output").item()
    if description.kind != "mean":  # For a mean, a runtime may fold the input's zero point into the output's.
        require_zero_points_fit(types.word, "output_zero", zero, "the result's type")
    clamp = _stored_clamp(description.activation, description, zero, has_factor)
    # Without a factor, a rounding that goes through floats would only spoil large sums.
    rounding = types.rounding if has_factor else RULES[types.rounding].last
    return Requantization(types.word, types.overflow, rounding, factor, zero, *clamp)


def require_gradient(description: Description) -> None:
    """Refuse a layer that rounds, saturates or wraps, since it has no gradient."""
    culprits = [name for name in description.given if name in QUANTIZING or name == "rounding"]
    if description.overflow not in (None, "error"):
        culprits.append("overflow")
    if culprits:
        message = f"{setting(culprits[0])} makes this a quantized layer, which has no gradient"
        raise ConvError(message, "To get gradients, use the layer without quantization.")


class FloatForm(NamedTuple):
    """A quantised operator as runtimes compute it in float32: dequantise, apply a function, and quantise again."""

    zeros: Array
    scales: Array
    """`zeros` and `scales` have one value for each operand."""
    is_product: bool
    """The operands are multiplied. Otherwise they are added."""
    function: Activation
    output_zero: np.float32
    output_scale: np.float32 | None
    """It is None if the result stays in floats."""
    order: str
    """How the output's scale is applied: `divide` by it, multiply by its `inverse`, or `fuse` it with the inputs'."""
    rounding: str

    @classmethod
    def of(cls, description: Description, operands: int) -> Self:
        return cls(
            zeros=broadcast_setting(description, "input_zero", operands, "input").astype(FLOAT32),
            scales=broadcast_setting(description, "input_scale", operands, "input", 1).astype(FLOAT32),
            is_product=description.kind == "multiply",
            function=description.activation,
            output_zero=broadcast_setting(description, "output_zero", 1, "output").astype(FLOAT32)[0],
            output_scale=None if description.output_scale is None else description.output_scale[0],
            order=description.in_floats,
            rounding=description.rounding or "half-even",
        )

    def compute(self, operands: list[Array]) -> Array:
        """Return the quantised result, not yet saturated."""
        if self.order != "fuse" or self.output_scale is None:
            return self.quantize(self.function.forward(self.dequantize(operands)))
        round_to_integers = ROUNDINGS[self.rounding].of_floats
        first, second = operands
        if self.is_product:
            factor = self.scales[0] * self.scales[1] / self.output_scale
            return round_to_integers((first - self.zeros[0]) * (second - self.zeros[1]) * factor + self.output_zero)
        ratios = self.scales / self.output_scale
        offset = self.output_zero - _fused_multiply_add(self.zeros[0], ratios[0], self.zeros[1] * ratios[1])
        return round_to_integers(_fused_multiply_add(first, ratios[0], _fused_multiply_add(second, ratios[1], offset)))

    def dequantize(self, operands: list[Array]) -> Array:
        """Return the sum or the product of the operands' real values."""
        triples = zip(operands, self.zeros, self.scales, strict=True)
        reals = [(operand.astype(FLOAT32) - zero) * scale for operand, zero, scale in triples]
        return reduce(np.multiply if self.is_product else np.add, reals)

    def quantize(self, real: Array) -> Array:
        if self.output_scale is None:
            return real
        steps = real / self.output_scale if self.order == "divide" else real * (1 / self.output_scale)
        return ROUNDINGS[self.rounding].of_floats(steps.clip(-(2.0**40), 2.0**40)) + self.output_zero


def _refuse_contradictions(types: Types, description: Description) -> None:
    integer_settings = [name for name in description.given if name in QUANTIZING | STORAGE_SETTINGS]
    if not types.exact and QUANTIZING.intersection(integer_settings):
        raise ConvError(
            f"{_first_quantizing_setting(description)} needs weights, biases and pad values that are integers",
            "Quantize them first.",
        )
    if integer_settings and not types.word.is_integer:
        message = f"{setting(integer_settings[0])} needs a result of integers, but the result is {types.word}"
        raise ConvError(message, f"Give an integer type, such as {setting('dtype', 'int8')}.")
    if not types.exact and types.rounding not in ROUNDINGS:
        message = (
            f"{setting('rounding', types.rounding)} works only in a quantized layer, but this layer computes in floats"
        )
        raise ConvError(message, f"Choose from: {', '.join(ROUNDINGS)}.")


def _first_quantizing_setting(description: Description) -> str:
    return setting(next(name for name in description.given if name in QUANTIZING))


def _stored_clamp(activation: Activation, description: Description, zero: int, has_factor: bool) -> list[int | None]:
    """Return the activation's lower and upper limit as stored integers. None stands for no limit.

    Without scales, the activation's limits count the output's steps above the zero point.
    """
    if activation.clamp is None:
        message = f"a quantized layer can only clamp values, so it cannot use the activation {activation.name}"
        raise ConvError(message, "Choose from: relu, relu6, 'relu(max_value=N)', hard_tanh.")
    scale = description.output_scale
    if scale is None and has_factor and activation.name in _CLAMPS_IN_REAL_UNITS:
        message = (
            f"{activation.name} clamps at a real value, "
            f"which cannot be turned into an integer without {setting('output_scale')}"
        )
        raise ConvError(
            message, "Give the limit as an integer that is counted from the zero point, as in 'relu(max_value=96)'."
        )

    def stored(limit: float) -> int | None:
        with np.errstate(all="ignore"):
            steps = limit if scale is None else float(np.float32(limit) / scale[0])
        return zero + int(ROUNDINGS["half-away"].of_floats(steps)) if isfinite(steps) else None

    return [stored(limit) for limit in activation.clamp]


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """Compute a * b + c in float32, with a single rounding."""
    return (a.astype(FLOAT64) * b + c).astype(FLOAT32)

"""Slips of integer arithmetic."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from convcli.check.change import LESS_COMMON, RARE, Change
from convcli.check.slips import with_epilogue, with_headroom, with_inputs, with_kernels, with_sums
from convcli.engine.arrays import Array, Readable
from convcli.engine.rounding import ROUNDINGS, RULES, RUNTIMES, ScaleFactor, fitted
from convcli.engine.tiles import Tile
from convcli.engine.word_type import WordType
from convcli.layers.conv import kernels_of, weights_of
from convcli.layers.layer import Layer

_ACCUMULATOR_BITS = (16, 32, 24, 20, 18, 12)
_KNOWN_FOR = {
    "floor": ["a plain right shift"],
    "trunc": ["C's division and casts"],
    "half-up": ["cmsis-nn with CMSIS_NN_USE_SINGLE_ROUNDING", "adding a half before the shift"],
    "int16": ["the int16 kernels of TFLite and CMSIS-NN"],
    "half-away": ["C's round", "TFLite's average pooling"],
}


def rounding(layer: Layer) -> Iterator[Change]:
    how = layer.epilogue.requantization
    has_factor = how is not None and bool((how.factor.float64 != 1).any())
    if (
        not layer.types.word.is_integer
        or layer.epilogue.is_definite
        or (layer.types.exact and not (has_factor or layer.reduction.is_average))
    ):
        return
    for name in RULES if has_factor else ROUNDINGS:
        if name != layer.types.rounding:
            rule = RULES[name]
            high_word = "cut" if rule.first == "floor" else "rounded"
            first = f"the product is {high_word} to its high word, then " if rule.first else "values are "
            floats = f"scaled in {rule.floats} and " if rule.floats else ""
            floats = "scaled by a multiplier of 16 bits and " if rule.short_multiplier else floats
            words = f"the rounding is {name}, not {layer.types.rounding}: {first}{floats}{ROUNDINGS[rule.last].words}"
            runtimes = [each for each, rules in RUNTIMES.items() if rules.get(layer.description.kind) == name]
            tools = ", ".join([*(runtimes if has_factor else ()), *_KNOWN_FOR.get(name, ())])
            yield Change(words, {"rounding": name}, tools, 0.9 if name == "half-up" else 0.95 if tools else 1)


def overflow(layer: Layer) -> Iterator[Change]:
    if layer.types.overflow == "saturate":
        words = f"values wrap around in {layer.types.word}, and do not saturate"
        yield Change(words, {"overflow": "wrap"}, "a cast without a clamp", 0.9)
        if (how := layer.epilogue.requantization) and how.word.kind == "int" and how.clamp[0] == how.word.extent[0]:
            narrow = how._replace(floor=how.clamp[0] + 1)
            words, slip = (
                f"values are clamped at {narrow.floor}, not {how.clamp[0]}",
                partial(with_epilogue, requantization=narrow),
            )
            yield Change(words, tools="a symmetric range", cost=LESS_COMMON, slip=slip)
    elif layer.types.overflow == "wrap":
        yield Change(f"values saturate to {layer.types.word}, and do not wrap", {"overflow": "saturate"}, cost=0.9)


def input_zero(layer: Layer) -> Iterator[Change]:
    if not any(layer.input_zeros):
        return
    yield Change("the input's zero point is missing", {"input_zero": 0})
    negated = tuple(-zero for zero in layer.input_zeros)
    words, tools = "the input's zero point is negated", "input_offset, which is minus the zero point"
    if max(negated) <= layer.input.word.extent[1] and min(negated) >= layer.input.word.extent[0]:
        yield Change(words, {"input_zero": negated if len(negated) > 1 else negated[0]}, tools)
    else:
        yield Change(words, tools=tools, slip=_with_negated_zeros)


def _with_negated_zeros(layer: Layer) -> Layer:
    return with_headroom(layer).replace(input_zeros=[-zero for zero in layer.input_zeros])


def padding_zero(layer: Layer) -> Iterator[Change]:
    if layer.input_zeros[0] and layer.description.pad_value is None:
        yield Change("the input's zero point is left out of the padding, which holds 0", {"pad_value": 0}, cost=0.9)
        words, tools = "the padding holds the negated zero point", "input_offset, which is minus the zero point"
        yield Change(words, {"pad_value": -layer.input_zeros[0]}, tools, LESS_COMMON)
        words = "the padding is filled with the zero point after that has been subtracted"
        yield Change(words, {"pad_value": 2 * layer.input_zeros[0]}, cost=LESS_COMMON)


def swapped_inputs(layer: Layer) -> Iterator[Change]:
    given = layer.description
    if given.kind == "add" and len(layer.inputs) == 2 and np.size(given.input_scale) == 2:  # type: ignore[arg-type]
        settings = {
            "input_scale": tuple(np.asarray(given.input_scale)[::-1].tolist()),
            "input_zero": tuple(layer.input_zeros[::-1]),
        }
        yield Change("each input has the other's scale and zero point", settings, cost=LESS_COMMON)


def kernel_zero(layer: Layer) -> Iterator[Change]:
    if np.any(zeros := layer.description.kernel_zero):
        yield Change("the kernel's zero point is missing", {"kernel_zero": 0})
        twice = 2 * np.asarray(zeros).reshape(-1, *[1] * (kernels_of(layer).ndim - 1))
        words = "the kernel's zero point is negated"
        yield Change(
            words, cost=LESS_COMMON, slip=lambda layer: with_kernels(with_headroom(layer), kernels_of(layer) + twice)
        )


def output_zero(layer: Layer) -> Iterator[Change]:
    def moved(by: int, with_zero: bool, layer: Layer) -> Layer:
        how = layer.epilogue.requantization
        assert how is not None
        floor, ceiling = (None if end is None else end + by for end in (how.floor, how.ceiling))
        changed = how._replace(floor=floor, ceiling=ceiling, zero=how.zero + by * with_zero)
        return with_epilogue(with_headroom(layer), requantization=changed)

    if not (how := layer.epilogue.requantization) or not how.zero:
        return
    yield Change("the output's zero point is missing", {"output_zero": 0})
    if how.word.extent[0] <= -how.zero <= how.word.extent[1]:
        yield Change("the output's zero point is negated", {"output_zero": -how.zero})
    else:
        yield Change("the output's zero point is negated", slip=partial(moved, -2 * how.zero, True))
    if how.floor is not None:
        words = "the activation clamps at 0, not at the output's zero point"
        yield Change(words, cost=0.95, slip=partial(moved, -how.zero, False))


def factor(layer: Layer) -> Iterator[Change]:
    def shifted(by: int | Array, layer: Layer) -> Layer:
        how = layer.epilogue.requantization
        assert how is not None
        old = how.factor
        new = ScaleFactor(old.multiplier, old.shift + by, np.ldexp(old.float32, by), np.ldexp(old.float64, by))
        return with_epilogue(with_headroom(layer), requantization=how._replace(factor=new))

    if not (how := layer.epilogue.requantization) or (how.factor.float64 == 1).all():
        return
    for by, words in ((1, "twice"), (-1, "half")):
        yield Change(f"the shift is off by one: the factor is {words} ours", cost=1.4, slip=partial(shifted, by))
    if (to_first := how.factor.shift[0] - how.factor.shift).any():
        words = "each filter has its own multiplier, but the first one's shift"
        yield Change(words, cost=LESS_COMMON, slip=partial(shifted, to_first))
    if np.ptp(how.factor.float64):
        names = [
            name for name in ("kernel_scale", "multiplier", "shift", "right_shift") if name in layer.description.given
        ]
        for which, index in {"first": 0, "largest": int(how.factor.float64.argmax()), "last": -1}.items():
            own = {
                name: np.broadcast_to(getattr(layer.description, name), len(how.factor.shift))[index] for name in names
            }
            words = f"one factor, the {which}, is used for all filters"
            settings: dict[str, float] = {name: value.item() for name, value in own.items()}
            yield Change(words, settings, "a per-tensor kernel on per-channel weights", 1.1 if index == 0 else 1.4)


def input_sign(layer: Layer) -> Iterator[Change]:
    word = layer.input.word
    if word.is_integer and word.bits <= 16 and not layer.input.extra:
        other = WordType("uint" if word.kind == "int" else "int", word.bits)

        def misread(cells: Array) -> Array:
            return fitted(cells, other, "wrap")

        yield Change(f"the input is read as {_signed(other)}", cost=1.1, slip=with_inputs(misread, np.dtype(np.int64)))


def kernel_sign(layer: Layer) -> Iterator[Change]:
    weights = weights_of(layer).values
    if not layer.types.exact or not (weights.min() < 0 or weights.max() > 127):
        return
    bits = 8 if weights.min() >= -128 and weights.max() < 256 else 16
    other = WordType("uint" if weights.min() < 0 else "int", bits)
    words = f"the weights are read as {_signed(other)}"
    yield Change(words, {"kernel": fitted(weights, other, "wrap")}, "a Verilog reg that is not signed", LESS_COMMON)


def _signed(word: WordType) -> str:
    return f"{'signed' if word.kind == 'int' else 'unsigned'} ({word})"


def accumulator(layer: Layer) -> Iterator[Change]:
    def sums(word: WordType, rule: str, layer: Layer, xs: list[Readable], tile: Tile) -> Array:
        plain = layer.sums(xs, tile)
        totals = layer.epilogue.accumulators(plain, tile)
        return plain + (fitted(totals, word, rule) - totals)

    if not layer.types.exact or not (layer.description.is_quantized or layer.epilogue.activation.name != "linear"):
        return  # Then the accumulator is the result.
    largest = max(map(abs, layer.accumulator_range()))
    for rank, bits in enumerate(bits for bits in _ACCUMULATOR_BITS if 2 ** (bits - 1) <= largest):
        for rule, words, cost in (("wrap", "wraps around", 1.2), ("saturate", "saturates", RARE)):
            slip = with_sums(partial(sums, WordType("int", bits), rule))
            yield Change(f"the accumulator has only {bits} bits, and {words}", cost=cost + rank / 50, slip=slip)

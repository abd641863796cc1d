"""What an integer layer does after its sums: in the summary, as tables, and for one value."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from convcli.display import matrices
from convcli.display.document import Matrix, Section, figure
from convcli.engine.arrays import Array, Readable
from convcli.engine.rounding import ROUNDINGS, RULES, Requantization, RoundingRule, RoundingStep, TileStatistics
from convcli.explain import matrices as trace
from convcli.explain.output import Worked, bits_needed, worked
from convcli.layers.activations import LINEAR
from convcli.layers.layer import Layer
from convcli.notation import counted

Facts = Iterator[tuple[str, str]]

_OVERFLOWED = {"saturate": "saturated", "wrap": "wrapped"}


def summary_facts(layer: Layer, seen: list[TileStatistics] | None) -> Facts:
    """`seen` is None if the layer was not run in full."""
    found = numbers(layer, seen)
    if how := layer.epilogue.requantization:
        if steps := list(_settings(layer, how)):
            yield "integers", ", ".join(steps)
        worst, sums = layer.accumulator_range(), _extent_of_sums(seen)
        here = f", and {bits_needed(*sums)} for this input ({sums[0]} to {sums[1]})" if sums else ""
        yield "accumulator", f"needs {bits_needed(*worst)} bits at worst ({worst[0]} to {worst[1]}){here}"
    if done := _OVERFLOWED.get(layer.types.overflow):
        total = counted(int(np.prod(layer.output.shape)), "value")
        some = "values are" if seen is None else f"{found[done]:,} of {total}"
        yield "overflow", f"{some} {done} to {layer.types.word}"


def numbers(layer: Layer, seen: list[TileStatistics] | None) -> dict[str, int]:
    """For JSON."""
    found = {}
    if layer.epilogue.requantization:
        found["worst_accumulator_bits"] = bits_needed(*layer.accumulator_range())
    if sums := _extent_of_sums(seen):
        found["accumulator_bits"] = bits_needed(*sums)
    if seen is not None and (done := _OVERFLOWED.get(layer.types.overflow)):
        found[done] = sum(each.misfits for each in seen)
    return found


def _extent_of_sums(seen: list[TileStatistics] | None) -> tuple[int, int] | None:
    ends = [end for each in seen or () for end in each.sums or ()]
    return (min(ends), max(ends)) if ends else None


def _settings(layer: Layer, how: Requantization) -> Iterator[str]:
    for side in ("input", "kernel", "output"):
        if (zeros := getattr(layer.description, f"{side}_zero")) is not None:
            yield f"{side} zero {_span(zeros)}"
    if _has_factor(how):
        shift = layer.description.right_shift
        yield f"factor {_span(how.factor.float64)}" if shift is None else f"right shift by {_span(shift)}"
    if _rounds(layer, how):
        yield f"rounding {how.rounding}"


def _span(values: Array) -> str:
    return " to ".join(dict.fromkeys(figure(end.item()) for end in (values.min(), values.max())))


def _has_factor(how: Requantization) -> bool:
    return bool((how.factor.float64 != 1).any())


def _rounds(layer: Layer, how: Requantization) -> bool:
    return _has_factor(how) or layer.reduction.is_average


def sections(layer: Layer, xs: list[Readable]) -> Iterator[Section]:
    """A table for each step, with a row per position."""
    if (how := layer.epilogue.requantization) is None:
        return
    shape, work = layer.output.shape, cache(lambda position: worked(layer, xs, position))
    letter = "c" if layer.parameters.weights is None else "f"

    def table(title: str, note: str, pick: Callable[[Worked], Array]) -> Section:
        grid = trace.as_rows(shape, shape[1], lambda position: pick(work(position)))
        matrix = matrices.by_position(grid, shape[0], shape[2:], f"{letter}{{}}".format)
        return Section(title, f"{grid.shape}: {note}", matrices=[matrix])

    if layer.epilogue.has_bias or layer.parameters.weights is None:
        what = (
            "the product plus b" if layer.epilogue.has_bias else "the sums" if layer.reduction.length else "the values"
        )
        yield table("acc", f"{what}, as the accumulator holds them", lambda found: found.accumulators)
    rule = RULES[how.rounding]
    if _has_factor(how) and layer.description.right_shift is None:
        pairs = trace.Grid.of(np.stack([how.factor.multiplier, how.factor.shift]))
        matrix = Matrix(*pairs, row_label="MS".__getitem__, column_label=f"{letter}{{}}".format)
        yield Section("factor", f"{_span(how.factor.float64)}, as M × 2^(S-31)", matrices=[matrix])
    if _rounds(layer, how):
        divided = " / the cells that count" * layer.reduction.is_average
        if rule.first:
            note = f"acc × M × 2^max(S, 0) / 2^31, {ROUNDINGS[rule.first].words}"
            yield table("high", note, lambda found: found.steps[0].result)
        scaling = "high / 2^max(-S, 0)" if rule.first else f"acc × {_factor_name(rule)}" if _has_factor(how) else "acc"
        note = f"{scaling}{divided}{f' in {rule.floats}' if rule.floats else ''}, {ROUNDINGS[rule.last].words}"
        yield table("scaled", note, lambda found: found.with_zero - how.zero)
    if how.zero:
        yield table("shifted", f"plus the output's zero point, {how.zero}", lambda found: found.with_zero)


def _factor_name(rule: RoundingRule) -> str:
    return "the factor with M rounded to 16 bits" if rule.short_multiplier else "the factor"


def centring_notes(layer: Layer) -> list[str]:
    """For tables that show what the sums are made of."""
    zeros = {side: getattr(layer.description, f"{side}_zero") for side in ("input", "kernel")}
    notes = [f"the {side} less its zero point, {_span(zero)}" for side, zero in zeros.items() if np.any(zero)]
    return [f"The sums take {', and '.join(notes)}."] if notes else []


def last_steps(layer: Layer) -> str:
    """From the last of the `sections` to the output."""
    how = layer.epilogue.requantization
    assert how is not None
    steps = [_clamping(layer, how)] if layer.epilogue.activation.name != LINEAR.name else []
    return ", ".join([*steps, f"{_OVERFLOWED.get(how.overflow, 'narrowed')} to {how.word}"])


def _clamping(layer: Layer, how: Requantization) -> str:
    ends = " and ".join(str(end) for end in (how.floor, how.ceiling) if end is not None)
    return f"clamped at {ends} by {layer.epilogue.activation.name}"


def working(layer: Layer, found: Worked, channel: int) -> Facts:
    """For one value, from its accumulator on."""
    how = layer.epilogue.requantization
    assert how is not None
    total, factor = int(found.accumulators[channel]), how.factor.of_channels(slice(channel, channel + 1))
    multiplier, shift, rule = factor.multiplier.item(), factor.shift.item(), RULES[how.rounding]
    yield "accumulator", str(total)
    if layer.description.right_shift is not None:
        yield "factor", f"2^{shift - 1}"
    elif _has_factor(how):
        yield "factor", f"{factor.float64.item():.9g} = M × 2^(S-31), with M = {multiplier} and S = {shift}"
    divided = "" if found.divisor is None else f" / {found.divisor}"
    if rule.first and _rounds(layer, how):
        first, last = found.steps
        left = f" × 2^{shift}" if shift > 0 else ""
        yield "rounding", f"{total}{left} × M / 2^31 = {_rounded(first, channel)}"
        yield "", f"{first.result[channel]} / 2^{max(-shift, 0)}{divided} = {_rounded(last, channel, found.divisor)}"
    elif _rounds(layer, how):
        scaling = f" × {_factor_name(rule)}" if _has_factor(how) else ""
        product = f"{total}{scaling}{divided}{f' in {rule.floats}' if rule.floats else ''}"
        yield "rounding", f"{product} = {_rounded(found.steps[0], channel, None if rule.floats else found.divisor)}"
    with_zero, activated, stored = (int(each[channel]) for each in (found.with_zero, found.activated, found.stored))
    if how.zero:
        yield "zero point", f"{with_zero - how.zero} {'-' if how.zero < 0 else '+'} {abs(how.zero)} = {with_zero}"
    if layer.epilogue.activation.name != LINEAR.name:
        yield "activation", f"{with_zero}, {_clamping(layer, how)}, is {activated}"
    fate = "fits" if activated == stored else f"is {_OVERFLOWED[how.overflow]} to {stored} in"
    yield "overflow", "{} {} {}, {} to {}".format(activated, fate, how.word, *how.word.extent)


def _rounded(step: RoundingStep, channel: int, count: int | None = None) -> str:
    from fractions import Fraction

    value, bits = step.value[channel], np.broadcast_to(step.bits, step.value.shape)[channel]
    exact = Fraction(value if isinstance(value, int) else float(value)) / ((count or 1) << int(bits))
    # Enough places to tell a tie, or a whole number, from what is only near one.
    places = next((n for n in range(4, 40) if (round(exact, n) * 2).denominator > 1 or round(exact, n) == exact), 40)
    whole, fraction = divmod(abs(round(exact * 10**places)), 10**places)
    written = f"{'-' * (exact < 0)}{whole}.{fraction:0{places}}".rstrip("0").rstrip(".")
    return f"{written}, {ROUNDINGS[step.rounding].words}: {int(step.result[channel])}"

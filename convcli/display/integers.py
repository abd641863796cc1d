"""What an integer layer does after its sums: in the summary, as tables, and for one value."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from convcli.display import matrices
from convcli.display.document import Facts, Highlight, Section, figure
from convcli.engine.arrays import Array, Readable
from convcli.engine.rounding import ROUNDINGS, RULES, Requantization, RoundingRule, RoundingStep, TileStatistics
from convcli.engine.word_type import bits_needed
from convcli.explain.matrices import Grid, computed_rows
from convcli.explain.worked_sum import RequantizingSteps, requantizing_steps
from convcli.geometry import Shape
from convcli.layers.activations import LINEAR
from convcli.layers.layer import Layer
from convcli.notation import counted

if TYPE_CHECKING:
    from fractions import Fraction


_OVERFLOW_VERBS = {"saturate": "saturated", "wrap": "wrapped"}
_MIN_DECIMALS = 4
_MAX_DECIMALS = 40


# The summary.


def summary_facts(layer: Layer, seen: list[TileStatistics] | None) -> Facts:
    """Give the summary's lines about integers. `seen` is None if the layer was not run in full."""
    if requantization := layer.epilogue.requantization:
        if settings := list(_settings(layer, requantization)):
            yield "integers", ", ".join(settings)
        low, high = layer.accumulator_range()
        text = f"needs {bits_needed(low, high)} bits at worst ({low} to {high})"
        if extent := _extent_of_sums(seen):
            text += f", and {bits_needed(*extent)} for this input ({extent[0]} to {extent[1]})"
        yield "accumulator", text
    if verb := _OVERFLOW_VERBS.get(layer.types.overflow):
        if seen is None:
            subject = "values are"
        else:
            subject = f"{_overflows(seen):,} of {counted(int(np.prod(layer.output.shape)), 'value')}"
        yield "overflow", f"{subject} {verb} to {layer.types.word}"


def numbers(layer: Layer, seen: list[TileStatistics] | None) -> dict[str, int]:
    """Give the numbers of `summary_facts` for JSON."""
    facts = {}
    if layer.epilogue.requantization:
        facts["worst_accumulator_bits"] = bits_needed(*layer.accumulator_range())
    if extent := _extent_of_sums(seen):
        facts["accumulator_bits"] = bits_needed(*extent)
    verb = _OVERFLOW_VERBS.get(layer.types.overflow)
    if verb and seen is not None:
        facts[verb] = _overflows(seen)
    return facts


def _overflows(seen: list[TileStatistics]) -> int:
    return sum(tile.misfits for tile in seen)


def _extent_of_sums(seen: list[TileStatistics] | None) -> tuple[int, int] | None:
    extents = [tile.sums for tile in seen or [] if tile.sums]
    if not extents:
        return None
    return min(low for low, _ in extents), max(high for _, high in extents)


def _settings(layer: Layer, requantization: Requantization) -> Iterator[str]:
    description = layer.description
    zero_points = {
        "input": description.input_zero,
        "kernel": description.kernel_zero,
        "output": description.output_zero,
    }
    for tensor, zeros in zero_points.items():
        if zeros is not None:
            yield f"{tensor} zero {_range_text(zeros)}"
    if _has_factor(requantization):
        if description.right_shift is None:
            yield f"factor {_range_text(requantization.factor.float64)}"
        else:
            yield f"right shift by {_range_text(description.right_shift)}"
    if _rounds(layer, requantization):
        yield f"rounding {requantization.rounding}"


# The tables of a walkthrough.


def zero_point_notes(layer: Layer) -> list[str]:
    """Say which zero points are subtracted before the sums. This goes with tables that show the sums' terms."""
    zero_points = {"input": layer.description.input_zero, "kernel": layer.description.kernel_zero}
    notes = [
        f"the {tensor} minus its zero point, {_range_text(zeros)}"
        for tensor, zeros in zero_points.items()
        if zeros is not None and zeros.any()
    ]
    return [f"The sums use {', and '.join(notes)}."] if notes else []


def requantizing_sections(
    layer: Layer, xs: list[Readable], requantization: Requantization, example: Shape | None
) -> Iterator[Section]:
    """Make a table for each step from the accumulators on, with a row per position. The `example` is highlighted."""
    shape = layer.output.shape
    steps_at = cache(lambda position: requantizing_steps(layer, xs, position))
    has_weights = layer.parameters.weights is not None
    columns = matrices.numbered("f" if has_weights else "c")
    highlight = Highlight([int(np.ravel_multi_index(example, shape[2:]))], [0]) if example else None

    def table(title: str, note: str, pick: Callable[[RequantizingSteps], Array]) -> Section:
        grid = computed_rows(shape, shape[1], lambda position: pick(steps_at(position)))
        matrix = matrices.by_position(grid, shape[0], shape[2:], columns)._replace(role="result", highlight=highlight)
        return Section(title, f"{grid.shape}: {note}", matrices=[matrix])

    # With weights and no bias, the accumulators are the matrix product, which has been shown already.
    if layer.epilogue.has_bias or not has_weights:
        yield table("acc", f"the accumulators, which hold {_accumulated(layer)}", lambda steps: steps.accumulators)
    if _has_factor(requantization) and layer.description.right_shift is None:
        factor = requantization.factor
        grid = Grid.of(np.stack([factor.multiplier, factor.shift]))
        matrix = matrices.labelled(grid, "", matrices.Labels(lambda row: ("M", "S")[row]), columns)
        note = f"{_range_text(factor.float64)}, stored as M × 2^(S-31), with a multiplier M and a shift S"
        yield Section("factor", note, matrices=[matrix._replace(role="weights")])
    zero = requantization.zero
    if _rounds(layer, requantization):
        rule = RULES[requantization.rounding]
        if rule.first:
            note = f"acc × M × 2^max(S, 0) / 2^31, {ROUNDINGS[rule.first].words}"
            yield table("high", note, lambda steps: steps.roundings[0].result)
            scaling = "high / 2^max(-S, 0)"
        else:
            scaling = f"acc{_times_factor(requantization)}"
        if layer.reduction.is_average:
            scaling += " / the number of cells"
        note = f"{scaling}{_in_floats(rule)}, {ROUNDINGS[rule.last].words}"
        yield table("scaled", note, lambda steps: steps.with_zero_point - zero)
    if zero:
        yield table("shifted", f"plus the output's zero point, {zero}", lambda steps: steps.with_zero_point)


def last_steps(layer: Layer, requantization: Requantization) -> str:
    """Say what leads from the last of the `requantizing_sections` to the output."""
    narrowing = f"{_OVERFLOW_VERBS.get(requantization.overflow, 'converted')} to {requantization.word}"
    if layer.epilogue.activation.name == LINEAR.name:
        return narrowing
    return f"{_clamping(layer, requantization)}, {narrowing}"


def _accumulated(layer: Layer) -> str:
    if layer.epilogue.has_bias:
        return "the sums plus the bias b"
    return "the sums" if layer.reduction.length else "the values"


# One value.


def requantizing_facts(layer: Layer, steps: RequantizingSteps, channel: int) -> Facts:
    """Work out one value, from its accumulator on."""
    requantization = layer.epilogue.requantization
    assert requantization is not None
    factor = requantization.factor.of_channels(slice(channel, channel + 1))
    shift = factor.shift.item()
    yield "accumulator", str(int(steps.accumulators[channel]))
    if layer.description.right_shift is not None:
        yield "factor", f"2^{shift - 1}"
    elif _has_factor(requantization):
        multiplier = factor.multiplier.item()
        yield "factor", f"{factor.float64.item():.9g} = M × 2^(S-31), with M = {multiplier} and S = {shift}"
    if _rounds(layer, requantization):
        yield from _rounding_facts(requantization, steps, channel, shift)

    shifted = int(steps.with_zero_point[channel])
    activated = int(steps.activated[channel])
    stored = int(steps.stored[channel])
    if zero := requantization.zero:
        yield "zero point", f"{shifted - zero} {'-' if zero < 0 else '+'} {abs(zero)} = {shifted}"
    if layer.epilogue.activation.name != LINEAR.name:
        yield "activation", f"{shifted}, {_clamping(layer, requantization)}, is {activated}"
    outcome = "fits" if activated == stored else f"is {_OVERFLOW_VERBS[requantization.overflow]} to {stored} in"
    low, high = requantization.word.extent
    yield "overflow", f"{activated} {outcome} {requantization.word}, {low} to {high}"


def _rounding_facts(requantization: Requantization, steps: RequantizingSteps, channel: int, shift: int) -> Facts:
    rule = RULES[requantization.rounding]
    accumulator = int(steps.accumulators[channel])
    division = "" if steps.divisor is None else f" / {steps.divisor}"
    if rule.first:
        first, last = steps.roundings
        left_shift = f" × 2^{shift}" if shift > 0 else ""
        yield "rounding", f"{accumulator}{left_shift} × M / 2^31 = {_rounded(first, channel)}"
        yield "", f"{first.result[channel]} / 2^{max(-shift, 0)}{division} = {_rounded(last, channel, steps.divisor)}"
    else:
        product = f"{accumulator}{_times_factor(requantization)}{division}{_in_floats(rule)}"
        divisor = None if rule.floats else steps.divisor  # A step in floats has been divided already.
        yield "rounding", f"{product} = {_rounded(steps.roundings[0], channel, divisor)}"


def _rounded(step: RoundingStep, channel: int, divisor: int | None = None) -> str:
    """Write the exact value that a step rounds, then how it rounds, then the result."""
    from fractions import Fraction

    value = step.value[channel]
    bits = int(np.broadcast_to(step.bits, step.value.shape)[channel])
    exact = Fraction(value if isinstance(value, int) else float(value)) / ((divisor or 1) << bits)
    return f"{_decimal(exact)}, {ROUNDINGS[step.rounding].words}: {int(step.result[channel])}"


def _decimal(exact: Fraction) -> str:
    """Write a number with enough decimals to tell a tie, or an integer, from a number that is only near one."""
    for decimals in range(_MIN_DECIMALS, _MAX_DECIMALS + 1):
        rounded = round(exact, decimals)
        looks_like_a_tie_or_integer = (rounded * 2).denominator == 1
        if rounded == exact or not looks_like_a_tie_or_integer:
            break
    integer, fraction = divmod(abs(round(exact * 10**decimals)), 10**decimals)
    sign = "-" if exact < 0 else ""
    return f"{sign}{integer}.{fraction:0{decimals}}".rstrip("0").rstrip(".")


# Phrases that the summary, the tables and the worked value share.


def _has_factor(requantization: Requantization) -> bool:
    return bool((requantization.factor.float64 != 1).any())


def _rounds(layer: Layer, requantization: Requantization) -> bool:
    return _has_factor(requantization) or layer.reduction.is_average


def _range_text(values: Array) -> str:
    """Write "3 to 7", or just "3" if all values look the same."""
    low, high = figure(values.min().item()), figure(values.max().item())
    return low if low == high else f"{low} to {high}"


def _times_factor(requantization: Requantization) -> str:
    if not _has_factor(requantization):
        return ""
    if RULES[requantization.rounding].short_multiplier:
        return " × the factor with M rounded to 16 bits"
    return " × the factor"


def _in_floats(rule: RoundingRule) -> str:
    return f" in {rule.floats}" if rule.floats else ""


def _clamping(layer: Layer, requantization: Requantization) -> str:
    bounds = " and ".join(str(bound) for bound in (requantization.floor, requantization.ceiling) if bound is not None)
    return f"clamped at {bounds} by {layer.epilogue.activation.name}"

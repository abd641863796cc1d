"""Sizes and costs: the formula with its numbers filled in, and the table of a network. No numpy here."""

from collections.abc import Iterator, Sequence
from typing import Any

from convcli.costs import Costs, receptive_fields
from convcli.display.document import Listing, Section
from convcli.geometry import Axis, Shape
from convcli.layout import Layout, window_letters
from convcli.notation import SIDES, describe_window, one_or_each, times


def formula_sections(costs: Costs, input_shape: Shape, channels_last: bool) -> Iterator[Section]:
    geometry, layout = costs.geometry, _layout(input_shape, channels_last)
    letters, sides, lines = window_letters(len(geometry)).upper(), SIDES[-len(geometry.pad) :], []
    for index, axis in enumerate(geometry):
        lines += (_transposed_formula if costs.transposed else _formula)(axis, letters[index], *sides[2 * index :][:2])
    yield Section(verbatim=lines)
    rows = "*".join(["N", *(letter if costs.transposed else f"O{letter}" for letter in letters)])
    columns = "*".join(["FN" if costs.transposed else "C", *(f"F{letter}" for letter in letters)])
    facts = [
        ("input", f"{layout.to_user_axes(input_shape)} as ({', '.join(layout.name.upper())})"),
        ("window", f"{times(geometry.size)}, {describe_window(geometry)}"),
        ("output", f"{layout.to_user_axes(costs.output)}"),
        ("col", f"{costs.col_shape}: {rows} rows, {columns} columns"),
        ("parameters", _parameters(costs, input_shape[1])),
        ("multiply-adds", f"{costs.macs:,}"),
    ]
    yield Section(facts=facts + ([("note", costs.unread_note)] if costs.unread_note else []))


def network_section(layers: Sequence[Costs], input_shape: Shape, channels_last: bool) -> Section:
    rows = [["input", times(_own(input_shape, channels_last)), "", "", "", ""]]
    for number, (costs, field) in enumerate(zip(layers, receptive_fields(layers, input_shape), strict=True), 1):
        parameters = "?" if costs.kind == "unknown" else f"{costs.parameters:,}"
        macs, col = (f"{costs.macs:,}", times(costs.col_shape or ())) if costs.is_computed else ("?", "")
        output = output_text(costs, channels_last)
        rows.append([_name(number, costs), output, parameters, macs, col, "?" if field is None else times(field)])
    is_complete = all(costs.is_computed for costs in layers)
    totals = sum(costs.parameters for costs in layers), sum(costs.macs for costs in layers)
    rows.append(["total" if is_complete else "known total", "", *(f"{total:,}" for total in totals), "", ""])
    output = f"output\n{_layout(input_shape, channels_last).name}"
    header = ["layer", output, "parameters", "multiply-\nadds", "col", "receptive\nfield"]
    remarks = [each.refusal or each.unread_note for each in layers]
    notes = [f"Layer {number}: {remark}." for number, remark in enumerate(remarks, 1) if remark]
    if not is_complete:
        notes.append("A ? depends on an operator that is not supported.")
    return Section(listing=Listing(header, rows), lines=notes)


def output_text(costs: Costs, channels_last: bool) -> str:
    return "x".join(str(size or "?") for size in _own(costs.output, channels_last)) if costs.output else "?"


def shape_facts(layers: Sequence[Costs], input_shape: Shape, channels_last: bool) -> dict[str, Any]:
    """For JSON. Sizes are the last layer's, and costs are totals."""
    each, layout = layer_facts(layers, input_shape, channels_last), _layout(input_shape, channels_last)
    totals = {"parameters": sum(costs.parameters for costs in layers), "macs": sum(costs.macs for costs in layers)}
    last = {
        key: value for key, value in each[-1].items() if key not in ("layer", "inputs", "name", "operator", "refusal")
    }
    return {"input_shape": layout.to_user_axes(input_shape), "layout": layout.name, **last, **totals, "layers": each}


def layer_facts(layers: Sequence[Costs], input_shape: Shape, channels_last: bool) -> list[dict[str, Any]]:
    fields = receptive_fields(layers, input_shape)
    return [
        _facts_of(costs, channels_last) | {"receptive_field": field}
        for costs, field in zip(layers, fields, strict=True)
    ]


def _facts_of(costs: Costs, channels_last: bool) -> dict[str, Any]:
    """What depends on an operator that is not supported is None."""
    texts = {"name": costs.name, "operator": costs.operator, "refusal": costs.refusal}
    sides = costs.output[2:]
    return {
        "layer": costs.kind,
        **{key: text for key, text in texts.items() if text},
        "inputs": costs.sources,
        **{f"o{letter}": size or None for letter, size in zip(window_letters(len(sides)), sides, strict=True)},
        "pad": costs.geometry.pad,
        "unread": [0 if costs.transposed else axis.unread for axis in costs.geometry],
        "output_shape": tuple(size or None for size in _own(costs.output, channels_last)) if costs.output else None,
        "col_shape": costs.col_shape,
        "parameters": None if costs.kind == "unknown" else costs.parameters,
        "macs": costs.macs if costs.is_computed else None,
    }


def _layout(shape: Shape, channels_last: bool) -> Layout:
    return Layout(len(shape) - 2, channels_last, len(shape))


def _own(shape: Shape, channels_last: bool) -> Shape:
    return _layout(shape, channels_last).to_user_axes(shape)


def _name(number: int, costs: Costs) -> str:
    words = [str(number), costs.operator if costs.kind == "unknown" else costs.kind]
    if costs.geometry:
        words.append(times(costs.geometry.size))
        if (stride := one_or_each([axis.stride for axis in costs.geometry])) != "1":
            words.append(f"{'*' if costs.transposed else '/'}{stride}")
    if list(costs.sources) != [number - 1]:
        words.append(f"of {', '.join(map(str, costs.sources))}")
    return " ".join(words)


def _parameters(costs: Costs, channels: int) -> str:
    filters, letters = costs.output[1], window_letters(len(costs.geometry)).upper()
    weights = costs.parameters - costs.biases
    groups = filters * channels * costs.geometry.taps // weights
    names = ["FN", "C/groups" if groups > 1 else "C", *(f"F{letter}" for letter in letters)]
    numbers = [filters, channels // groups, *costs.geometry.size]
    formula = "*".join(names) + " weights" + " + FN biases" * bool(costs.biases)
    filled_in = "*".join(map(str, numbers)) + f" + {costs.biases}" * bool(costs.biases)
    return f"{costs.parameters:,}: {formula} = {filled_in}"


def _formula(axis: Axis, size: str, before: str, after: str) -> list[str]:
    length, kernel, stride, dilation, first, last, outputs = axis
    if dilation == 1 and first == last:
        room = length + 2 * first - kernel
        floor = "floor({})" if room % stride else "{}"
        return [
            f"O{size} = {floor.format(f'({size} + 2P - F{size}) / S')} + 1",
            f"   = {floor.format(f'({length} + 2*{first} - {kernel}) / {stride}')} + 1 = {outputs}",
        ]
    return [
        f"O{size} = floor(({size} + {before} + {after} - dilation*(F{size}-1) - 1) / stride) + 1",
        f"   = floor(({length} + {first} + {last} - {dilation}*({kernel}-1) - 1) / {stride}) + 1",
        f"   = floor({length + first + last - axis.span} / {stride}) + 1 = {outputs}",
    ]


def _transposed_formula(axis: Axis, size: str, before: str, after: str) -> list[str]:
    outputs, kernel, stride, dilation, first, last, length = axis
    extra = outputs - ((length - 1) * stride - first - last + axis.span)
    if dilation == 1 and first == last and not extra:
        return [
            f"O{size} = ({size} - 1)*S - 2P + F{size}",
            f"   = ({length} - 1)*{stride} - 2*{first} + {kernel} = {outputs}",
        ]
    return [
        f"O{size} = ({size}-1)*stride - {before} - {after} + dilation*(F{size}-1) + 1 + output_padding",
        f"   = ({length}-1)*{stride} - {first} - {last} + {dilation}*({kernel}-1) + 1 + {extra} = {outputs}",
    ]

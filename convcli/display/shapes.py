"""Sizes and costs: a layer's formula with its numbers filled in, a network's table, and the same facts for JSON.

`convcli shape` must start quickly, so this module does not import NumPy.
"""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

from convcli.costs import Costs, receptive_fields
from convcli.display.document import Listing, Section
from convcli.geometry import Axis, Shape
from convcli.layout import Layout, window_letters
from convcli.notation import SIDES, describe_window, one_or_each, times

_FACTS_THAT_IDENTIFY_A_LAYER = ("layer", "inputs", "name", "operator", "refusal")


def formula_sections(costs: Costs, input_shape: Shape, channels_last: bool) -> Iterator[Section]:
    """Show how one layer's output size is worked out along each axis, and then its shapes and costs."""
    geometry = costs.geometry
    letters = window_letters(len(geometry)).upper()
    side_names = list(batched(SIDES[-len(geometry.pad) :], 2, strict=True))
    size_formula = _transposed_size_formula if costs.transposed else _size_formula
    lines = []
    for index, axis in enumerate(geometry):
        lines += size_formula(axis, letters[index], *side_names[index])
    yield Section(verbatim=lines)

    layout = _layout(input_shape, channels_last)
    facts = [
        ("input", f"{layout.to_user_axes(input_shape)} as ({', '.join(layout.name.upper())})"),
        ("window", f"{times(geometry.size)}, {describe_window(geometry)}"),
        ("output", f"{layout.to_user_axes(costs.output)}"),
        ("col", _col_formula(costs)),
        ("parameters", _parameters_formula(costs, input_shape[1])),
        ("multiply-adds", f"{costs.macs:,}"),
    ]
    if costs.unread_note:
        facts.append(("note", costs.unread_note))
    yield Section(facts=facts)


def network_section(layers: Sequence[Costs], input_shape: Shape, channels_last: bool) -> Section:
    """Make a table with a row for the input, a row for each layer, and a row of totals."""
    layout = _layout(input_shape, channels_last)
    header = ["layer", f"output\n{layout.name}", "parameters", "multiply-\nadds", "col", "receptive\nfield"]
    rows = [["input", times(layout.to_user_axes(input_shape)), "", "", "", ""]]
    notes = []
    fields = receptive_fields(layers, input_shape)
    for number, (costs, field) in enumerate(zip(layers, fields, strict=True), 1):
        rows.append(
            [
                _layer_label(number, costs),
                output_text(costs, channels_last),
                "?" if costs.kind == "unknown" else f"{costs.parameters:,}",
                f"{costs.macs:,}" if costs.is_computed else "?",
                times(costs.col_shape or ()) if costs.is_computed else "",
                "?" if field is None else times(field),
            ]
        )
        if remark := costs.refusal or costs.unread_note:
            notes.append(f"Layer {number}: {remark}.")

    is_complete = all(costs.is_computed for costs in layers)
    parameters = sum(costs.parameters for costs in layers)
    macs = sum(costs.macs for costs in layers)
    rows.append(["total" if is_complete else "known total", "", f"{parameters:,}", f"{macs:,}", "", ""])
    if not is_complete:
        notes.append("A ? depends on an operator that is not supported.")
    return Section(listing=Listing(header, rows), lines=notes)


def output_text(costs: Costs, channels_last: bool) -> str:
    """Write a layer's output shape, such as 1x28x28x6, with "?" for whatever is not known."""
    if not costs.output:
        return "?"
    return "x".join(str(size or "?") for size in _user_shape(costs.output, channels_last))


def shape_facts(layers: Sequence[Costs], input_shape: Shape, channels_last: bool) -> dict[str, Any]:
    """Describe a network for JSON. At the top level, the sizes are the last layer's and the costs are totals."""
    layout = _layout(input_shape, channels_last)
    per_layer = layer_facts(layers, input_shape, channels_last)
    last_layer = {key: value for key, value in per_layer[-1].items() if key not in _FACTS_THAT_IDENTIFY_A_LAYER}
    return {
        "input_shape": layout.to_user_axes(input_shape),
        "layout": layout.name,
        **last_layer,
        "parameters": sum(costs.parameters for costs in layers),
        "macs": sum(costs.macs for costs in layers),
        "layers": per_layer,
    }


def layer_facts(layers: Sequence[Costs], input_shape: Shape, channels_last: bool) -> list[dict[str, Any]]:
    """Describe each layer for JSON."""
    fields = receptive_fields(layers, input_shape)
    return [
        _facts_of_layer(costs, channels_last) | {"receptive_field": field}
        for costs, field in zip(layers, fields, strict=True)
    ]


def _facts_of_layer(costs: Costs, channels_last: bool) -> dict[str, Any]:
    """Describe one layer for JSON. A value is None if it depends on an operator that is not supported."""
    optional_texts = {"name": costs.name, "operator": costs.operator, "refusal": costs.refusal}
    sides = costs.output[2:]
    output_shape = None
    if costs.output:
        output_shape = tuple(size or None for size in _user_shape(costs.output, channels_last))
    return {
        "layer": costs.kind,
        **{key: text for key, text in optional_texts.items() if text},
        "inputs": costs.sources,
        **{f"o{letter}": size or None for letter, size in zip(window_letters(len(sides)), sides, strict=True)},
        "pad": costs.geometry.pad,
        "unread": [0 if costs.transposed else axis.unread for axis in costs.geometry],
        "output_shape": output_shape,
        "col_shape": costs.col_shape,
        "parameters": None if costs.kind == "unknown" else costs.parameters,
        "macs": costs.macs if costs.is_computed else None,
    }


def _layout(shape: Shape, channels_last: bool) -> Layout:
    return Layout(len(shape) - 2, channels_last, len(shape))


def _user_shape(shape: Shape, channels_last: bool) -> Shape:
    """Reorder a shape from (N, C, ...) to the user's layout."""
    return _layout(shape, channels_last).to_user_axes(shape)


def _layer_label(number: int, costs: Costs) -> str:
    """Name a layer in a few words, such as "1 conv 7x7 /2" or "5 add of 2, 4"."""
    parts = [str(number), costs.operator if costs.kind == "unknown" else costs.kind]
    if costs.geometry:
        parts.append(times(costs.geometry.size))
        stride = one_or_each([axis.stride for axis in costs.geometry])
        if stride != "1":
            parts.append(f"*{stride}" if costs.transposed else f"/{stride}")
    if list(costs.sources) != [number - 1]:
        parts.append(f"of {', '.join(map(str, costs.sources))}")
    return " ".join(parts)


def _col_formula(costs: Costs) -> str:
    """Explain the shape of `col`, as in "(16, 9): N*OH*OW rows, C*FH*FW columns"."""
    letters = window_letters(len(costs.geometry)).upper()
    if costs.transposed:
        rows = ["N", *letters]
        columns = ["FN"]
    else:
        rows = ["N", *(f"O{letter}" for letter in letters)]
        columns = ["C"]
    columns += [f"F{letter}" for letter in letters]
    return f"{costs.col_shape}: {'*'.join(rows)} rows, {'*'.join(columns)} columns"


def _parameters_formula(costs: Costs, channels: int) -> str:
    """Explain the number of parameters, as in "10: FN*C*FH*FW weights + FN biases = 1*1*3*3 + 1"."""
    filters = costs.output[1]
    weights = costs.parameters - costs.biases
    groups = filters * channels * costs.geometry.taps // weights
    letters = window_letters(len(costs.geometry)).upper()
    names = ["FN", "C/groups" if groups > 1 else "C", *(f"F{letter}" for letter in letters)]
    numbers = [filters, channels // groups, *costs.geometry.size]
    formula = "*".join(names) + " weights"
    filled_in = "*".join(map(str, numbers))
    if costs.biases:
        formula += " + FN biases"
        filled_in += f" + {costs.biases}"
    return f"{costs.parameters:,}: {formula} = {filled_in}"


def _size_formula(axis: Axis, letter: str, before_name: str, after_name: str) -> list[str]:
    """Work out the output size along one axis, such as H, whose two ends have names such as "top" and "bottom".

    The short formula of the textbooks is used whenever it applies.
    """
    length, kernel, stride, dilation, before, after, outputs = axis
    if dilation == 1 and before == after:
        formula = f"({letter} + 2P - F{letter}) / S"
        filled_in = f"({length} + 2*{before} - {kernel}) / {stride}"
        if (length + 2 * before - kernel) % stride:
            formula = f"floor({formula})"
            filled_in = f"floor({filled_in})"
        return [f"O{letter} = {formula} + 1", f"   = {filled_in} + 1 = {outputs}"]
    return [
        f"O{letter} = floor(({letter} + {before_name} + {after_name} - dilation*(F{letter}-1) - 1) / stride) + 1",
        f"   = floor(({length} + {before} + {after} - {dilation}*({kernel}-1) - 1) / {stride}) + 1",
        f"   = floor({length + before + after - axis.span} / {stride}) + 1 = {outputs}",
    ]


def _transposed_size_formula(axis: Axis, letter: str, before_name: str, after_name: str) -> list[str]:
    """Work out the output size along one axis of a transposed convolution.

    Its `axis` is that of the ordinary convolution that it reverses, so the input and the output change places.
    """
    outputs, kernel, stride, dilation, before, after, length = axis
    output_padding = outputs - ((length - 1) * stride - before - after + axis.span)
    if dilation == 1 and before == after and not output_padding:
        return [
            f"O{letter} = ({letter} - 1)*S - 2P + F{letter}",
            f"   = ({length} - 1)*{stride} - 2*{before} + {kernel} = {outputs}",
        ]
    formula = f"({letter}-1)*stride - {before_name} - {after_name} + dilation*(F{letter}-1) + 1 + output_padding"
    filled_in = f"({length}-1)*{stride} - {before} - {after} + {dilation}*({kernel}-1) + 1 + {output_padding}"
    return [f"O{letter} = {formula}", f"   = {filled_in} = {outputs}"]

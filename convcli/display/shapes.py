"""Sizes and costs: a layer's formula with its numbers filled in, a network's table, and the same facts for JSON.

`convcli shape` must start quickly, so this module does not import NumPy.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import batched
from math import gcd, prod
from string import Formatter
from typing import Any, NamedTuple, cast

from convcli.costs import Costs, Reach, reaches, receptive_fields
from convcli.display.document import Listing, Section, Sentence, listed
from convcli.display.palette import Role
from convcli.geometry import Axis, Shape
from convcli.layers.settings import Description
from convcli.layout import Layout, window_letters
from convcli.notation import SIDES, describe_window, one_or_each, times

_FACTS_THAT_IDENTIFY_A_LAYER = ("layer", "inputs", "name", "operator", "refusal")
AXIS_NAMES = {"N": "images", "C": "channels", "D": "depth", "H": "height", "W": "width"}
_FORMULA_NOTES = {
    "floor": "floor rounds down to an integer.",
    "left": "Names such as left and right stand for the padding on that side.",
}
_PARAMETER_RULES = {
    "conv": "conv: filters × input channels × the size of the window + biases.",
    "dense": "dense: units (outputs) × inputs + biases.",
    "batchnorm": "batchnorm: a scale and a shift for each channel.",
}
FIELD_MEANING = "the part of the input that one output value depends on"


class NetworkOutline(NamedTuple):
    """What is known of a network without any data."""

    layers: Sequence[Costs]
    descriptions: Sequence[Description | None]
    """A model's operator that is not supported has no description."""
    input_shape: Shape
    channels_last: bool


def formula_sections(costs: Costs, input_shape: Shape, channels_last: bool) -> Iterator[Section]:
    """Show how one layer's output size and receptive field are worked out, and then its shapes and costs."""
    geometry = costs.geometry
    letters = window_letters(len(geometry)).upper()
    layout = _layout(input_shape, channels_last)
    window = f"filter {times(geometry.size)}, {describe_window(geometry)}"
    yield Section(
        f"output {times(costs.output[2:])}",
        f"from input {times(input_shape[2:])}, {window}",
        listing=_letters_listing(costs, input_shape),
    )
    yield size_section(costs)

    (field,) = receptive_fields([costs], input_shape)
    if field:
        axes = zip(geometry, letters, field, strict=True)
        working = [_field_formula(axis, letter, size, costs.transposed) for axis, letter, size in axes]
        yield Section("receptive field", f"{times(field)}: {FIELD_MEANING}", working=working)

    output_letters = [{"N": "N", "C": "FN"}.get(letter, f"O{letter}") for letter in layout.name.upper()]
    col_meaning = "what one input position adds to the output" if costs.transposed else "one window, copied by im2col"
    rows = [
        ["input", f"{layout.to_user_axes(input_shape)} as ({', '.join(layout.name.upper())})"],
        ["output", f"{layout.to_user_axes(costs.output)} as ({', '.join(output_letters)})"],
        ["col", _col_formula(costs)],
        ["", f"Each row is {col_meaning}."],
        ["parameters", _parameters_formula(costs, input_shape[1])],
        ["multiply-adds", _multiply_adds_formula(costs)],
    ]
    roles: dict[str, Role] = {"input": "input", "parameters": "weights", "output": "result"}
    yield Section(listing=Listing(["what", "size"], rows, left_aligned=2, is_prose=True, roles=roles))


def size_section(costs: Costs) -> Section:
    """Work out a layer's output size along each axis."""
    geometry = costs.geometry
    letters = window_letters(len(geometry)).upper()
    side_names = list(batched(SIDES[-len(geometry.pad) :], 2, strict=True))
    size_formula = _transposed_size_formula if costs.transposed else _size_formula
    working = []
    for index, axis in enumerate(geometry):
        working += size_formula(axis, letters[index], *side_names[index])
    words = {word for sentence in working for text, _ in sentence for word in re.findall(r"\w+", text)}
    notes = [sentence for word, sentence in _FORMULA_NOTES.items() if word in words]
    if costs.unread_note:
        notes.append(f"Note: {costs.unread_note}.")
    idea = "how far the copies of the filter reach" if costs.transposed else "how many times the filter fits"
    return Section("output size", f"{idea} along each axis", working=working, lines=notes)


def network_sections(layers: Sequence[Costs], input_shape: Shape, channels_last: bool) -> Iterator[Section]:
    """Show a network's table, how its parameters are counted, and how its receptive field grows."""
    yield network_section(layers, input_shape, channels_last)
    yield from _parameter_sections(layers)
    yield from _field_sections(layers, input_shape)


def _parameter_sections(layers: Sequence[Costs]) -> Iterator[Section]:
    counted_layers = [(number, costs) for number, costs in enumerate(layers, 1) if parameters_sum(costs)]
    if not counted_layers:
        return
    rows = [
        [_layer_label(number, costs), f"{parameters_sum(costs)} = {costs.parameters:,}"]
        for number, costs in counted_layers
    ]
    kinds = {costs.kind for _, costs in counted_layers}
    lines = [rule for kind, rule in _PARAMETER_RULES.items() if kind in kinds]
    listing = Listing(["layer", "count"], rows, left_aligned=2)
    yield Section("parameters", "the numbers that the network learns", listing=listing, lines=lines)


def _field_sections(layers: Sequence[Costs], input_shape: Shape) -> Iterator[Section]:
    rows = []
    fields: list[Shape | None] = [(1,) * (len(input_shape) - 2), *receptive_fields(layers, input_shape)]
    for number, (costs, axes) in enumerate(zip(layers, reaches(layers, input_shape), strict=True), 1):
        if axes and all(fields[number] != fields[source] for source in costs.sources):
            rows.append([_layer_label(number, costs), *map(_growth, axes)])
    if not rows:
        return
    axis_names = [AXIS_NAMES[letter] for letter in window_letters(len(input_shape) - 2).upper()]
    if all(len(set(row[1:])) == 1 for row in rows):
        axis_names = [listed(axis_names)]
    header = ["layer", *axis_names]
    listing = Listing(header, [row[: len(header)] for row in rows], left_aligned=len(header))
    lines = [
        "It starts at 1, and each layer adds (window - 1)*jump. The jump is the product of all earlier strides."
        " Padding counts too, so the field can be larger than the input."
    ]
    if any(costs.kind == "flatten" for costs in layers):
        lines.append("For flatten, the window is its whole input.")
    if any(axis.dilation > 1 for costs in layers for axis in costs.geometry):
        lines.append("With dilation, the window is 1 + (size - 1)*dilation cells wide.")
    if any(len(costs.sources) > 1 for costs in layers):
        lines.append("A layer with several inputs takes the largest of their fields.")
    yield Section("receptive field", FIELD_MEANING, listing=listing, lines=lines)


def network_section(layers: Sequence[Costs], input_shape: Shape, channels_last: bool) -> Section:
    """Make a table with a row for the input, a row for each layer, and a row of totals."""
    layout = _layout(input_shape, channels_last)
    header = ["layer", f"output\n{layout.name}", "parameters", "multiply-\nadds", "col", "receptive\nfield"]
    rows = [["input", times(layout.to_user_axes(input_shape)), "", "", "", ""]]
    notes = []
    fields = list(receptive_fields(layers, input_shape))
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
        notes.append("A ? is not known, because it depends on an operator that is not supported.")
    elif None in fields:
        notes.append("The receptive field is not known (?) after a reshape, a transpose or a very large enlargement.")
    return Section(listing=Listing(header, rows, totals=1, legend=_network_legend(layers, layout)), lines=notes)


def output_text(costs: Costs, channels_last: bool) -> str:
    """Write a layer's output shape, such as 1x28x28x6, with "?" for whatever is not known."""
    if not costs.output:
        return "?"
    return "x".join(str(size or "?") for size in _user_shape(costs.output, channels_last))


def shares_one_kernel(costs: Costs) -> bool:
    return costs.parameters - costs.biases < costs.output[1] * costs.geometry.taps


def parameters_sum(costs: Costs) -> str:
    """Write how the parameters are counted: filters × channels × window + biases."""
    if not costs.is_computed:
        return ""
    if costs.kind == "batchnorm":
        return f"2×{costs.parameters // 2}"
    if costs.kind not in ("conv", "dense"):
        return ""
    factors = list(costs.geometry.size)
    if not shares_one_kernel(costs):
        filters = costs.output[1]
        channels = (costs.parameters - costs.biases) // (filters * prod(factors))
        factors = [filters, channels, *factors]
    weights = "×".join(map(str, factors))
    return f"{weights} + {costs.biases}" if costs.biases else weights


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


def _network_legend(layers: Sequence[Costs], layout: Layout) -> list[str]:
    legend = [f"{layout.name} is {' x '.join(AXIS_NAMES[letter] for letter in layout.name.upper())}."]
    strided = [costs for costs in layers if any(axis.stride > 1 for axis in costs.geometry)]
    if any(not costs.transposed for costs in strided):
        legend.append("/2 means stride 2.")
    if any(costs.transposed for costs in strided):
        legend.append("*2 means transposed, with stride 2.")
    if any(list(costs.sources) != [before] for before, costs in enumerate(layers)):
        legend.append("'of' names the layers that a layer reads, where 0 is the input.")
    return [*legend, "col is the matrix that im2col makes, with a row for each window."]


def _letters_listing(costs: Costs, input_shape: Shape) -> Listing:
    """Explain the letters of the formulas, and give their values."""
    geometry = costs.geometry
    letters = window_letters(len(geometry)).upper()
    axis_names = listed([AXIS_NAMES[letter] for letter in letters])

    def per_axis(prefix: str, noun: str, sizes: Shape) -> list[str]:
        names = ", ".join(prefix + letter for letter in letters)
        return [names, f"{axis_names} of the {noun}", ", ".join(map(str, sizes))]

    input_row = per_axis("", "input", input_shape[2:])
    filter_row = per_axis("F", "filter (kernel)", geometry.size)
    output_row = per_axis("O", "output", costs.output[2:])
    padding = "cells cut from each side of the output" if costs.transposed else "cells added on each side of the input"
    rows = [
        input_row,
        filter_row,
        output_row,
        ["S", "stride: how far the filter moves in one step", one_or_each([axis.stride for axis in geometry])],
        ["P", f"padding: {padding}", one_or_each(geometry.pad)],
        [
            "dilation",
            "distance between the cells that the filter reads",
            one_or_each([axis.dilation for axis in geometry]),
        ],
        [
            "N, C, FN",
            "number of images, channels and filters",
            f"{input_shape[0]}, {input_shape[1]}, {costs.output[1]}",
        ],
    ]
    roles: dict[str, Role] = {input_row[0]: "input", filter_row[0]: "weights", output_row[0]: "result"}
    return Listing(["letter", "meaning", "value"], rows, left_aligned=2, is_prose=True, roles=roles)


def _field_formula(axis: Axis, letter: str, field: int, transposed: bool) -> Sentence:
    """Work out one layer's receptive field along one axis."""
    formula = "({weights} - 1)*dilation"
    filled_in = f"({{weights}} - 1)*{axis.dilation}"
    if transposed and axis.dilation == 1:
        formula = "floor(({weights} - 1) / S)"
        filled_in = f"floor(({{weights}} - 1) / {axis.stride})"
    elif transposed:
        common = gcd(axis.stride, axis.dilation)
        formula = "floor(({weights} - 1)*gcd(S, dilation) / S)*dilation / gcd(S, dilation)"
        filled_in = f"floor(({{weights}} - 1)*{common} / {axis.stride})*{axis.dilation} / {common}"
    return [
        *_coloured(f"{AXIS_NAMES[letter]:6} = 1 + {formula}", weights=f"F{letter}"),
        *_coloured(f" = 1 + {filled_in} = {{input}}", weights=axis.kernel, input=field),
    ]


def _growth(reach: Reach) -> str:
    """Work out a layer's receptive field along one axis, from the field before it."""
    if reach.formula:
        earlier, window, jump = reach.formula
        return f"{earlier} + ({window} - 1)*{jump} = {reach.field}"
    if len(reach.extents) > 1:
        return f"{reach.field}, for the output that sees most"
    return str(reach.field)


def _multiply_adds_formula(costs: Costs) -> str:
    rows, _ = costs.col_shape or (0, 0)
    weights = costs.parameters - costs.biases
    return f"{costs.macs:,}: rows of col * weights = {rows}*{weights}"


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


def _size_formula(axis: Axis, letter: str, before_name: str, after_name: str) -> list[Sentence]:
    """Work out the output size along one axis, such as H, whose two ends have names such as "top" and "bottom".

    The short formula of the textbooks is used whenever it applies.
    """
    length, kernel, stride, dilation, before, after, outputs = axis
    if dilation == 1 and before == after:
        formula = "({input} + 2P - {weights}) / S"
        filled_in = f"({{input}} + 2*{before} - {{weights}}) / {stride}"
        if (length + 2 * before - kernel) % stride:
            formula = f"floor({formula})"
            filled_in = f"floor({filled_in})"
        steps = [f"{filled_in} + 1"]
    else:
        formula = f"floor(({{input}} + {before_name} + {after_name} - dilation*({{weights}}-1) - 1) / S)"
        steps = [
            f"floor(({{input}} + {before} + {after} - {dilation}*({{weights}}-1) - 1) / {stride}) + 1",
            f"floor({length + before + after - axis.span} / {stride}) + 1",
        ]
    return _worked_formula(f"{formula} + 1", steps, letter, length, kernel, outputs)


def _transposed_size_formula(axis: Axis, letter: str, before_name: str, after_name: str) -> list[Sentence]:
    """Work out the output size along one axis of a transposed convolution.

    Its `axis` is that of the ordinary convolution that it reverses, so the input and the output change places.
    """
    outputs, kernel, stride, dilation, before, after, length = axis
    output_padding = outputs - ((length - 1) * stride - before - after + axis.span)
    if dilation == 1 and before == after and not output_padding:
        formula = "({input} - 1)*S - 2P + {weights}"
        filled_in = f"({{input}} - 1)*{stride} - 2*{before} + {{weights}}"
    else:
        formula = f"({{input}}-1)*S - {before_name} - {after_name} + dilation*({{weights}}-1) + 1 + output_padding"
        filled_in = f"({{input}}-1)*{stride} - {before} - {after} + {dilation}*({{weights}}-1) + 1 + {output_padding}"
    return _worked_formula(formula, [filled_in], letter, length, kernel, outputs)


def _worked_formula(
    formula: str, steps: list[str], letter: str, length: int, kernel: int, outputs: int
) -> list[Sentence]:
    """Write a formula with letters, and then its steps with numbers. All are templates for `_coloured`."""
    in_letters = _coloured(f"{{result}} = {formula}", result=f"O{letter}", input=letter, weights=f"F{letter}")
    steps = [*steps[:-1], f"{steps[-1]} = {{result}}"]
    return [in_letters, *(_coloured(f"   = {step}", result=outputs, input=length, weights=kernel) for step in steps)]


def _coloured(template: str, **values: object) -> Sentence:
    """Fill in a template such as "{input} + 1". Each field is named after a role, and gets its colour."""
    sentence: Sentence = []
    for text, role, _, _ in Formatter().parse(template):
        sentence.append((text, ""))
        if role:
            sentence.append((str(values[role]), cast(Role, role)))
    return sentence

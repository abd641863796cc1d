"""Sizes and costs: the formula with its numbers filled in, and the table of a chain. No numpy here."""

from collections.abc import Iterator, Sequence
from typing import Any

from convcli.display.document import Listing, Section, counted
from convcli.geometry import Axis, Costs, Plan, Shape, receptive_fields
from convcli.notation import arrange, times

_NAMES = (("H", "top", "bottom"), ("W", "left", "right"))


def describe_window(plan: Plan) -> str:
    rows, columns = plan
    parts = [f"stride {_both(rows.stride, columns.stride)}"]
    if max(rows.dilation, columns.dilation) > 1:
        parts.append(f"dilation {_both(rows.dilation, columns.dilation)}")
    if len(set(plan.pad)) > 1:
        return ", ".join([*parts, "padding top {} bottom {} left {} right {}".format(*plan.pad)])
    return ", ".join([*parts, f"padding {rows.before}" if rows.before else "no padding"])


def unread_note(plan: Plan) -> str:
    parts = [
        f"last {counted(axis.unread, noun).removeprefix('1 ')}"
        for axis, noun in zip(plan, ("row", "column"), strict=True)
        if axis.unread
    ]
    return f"the stride leaves the {' and the '.join(parts)} unread" if parts else ""


def formula_sections(costs: Costs, input_shape: Shape, layout: str) -> Iterator[Section]:
    plan, axes = costs.plan, f"({', '.join(layout.upper())})"
    yield Section(verbatim=[line for axis, names in zip(plan, _NAMES, strict=True) for line in _formula(axis, *names)])
    facts = [
        ("input", f"{arrange(input_shape, layout)} as {axes}"),
        ("window", f"{times(plan.size)}, {describe_window(plan)}"),
        ("output", f"{arrange(costs.output, layout)}"),
        ("col", f"{costs.col_shape}: N*OH*OW rows, C*FH*FW columns"),
        ("parameters", f"{costs.parameters:,}"),
        ("multiply-adds", f"{costs.macs:,}"),
    ]
    yield Section(facts=facts + [("note", note) for note in [unread_note(plan)] if note])


def chain_section(layers: Sequence[Costs], input_shape: Shape, layout: str) -> Section:
    rows = [["input", times(arrange(input_shape, layout)), "", "", "", ""]]
    for index, (costs, field) in enumerate(zip(layers, receptive_fields(each.plan for each in layers), strict=True), 1):
        stride = _both(costs.plan.rows.stride, costs.plan.columns.stride)
        name = f"{index} {costs.name} {times(costs.plan.size)}" + (f" /{stride}" if stride != "1" else "")
        output = times(arrange(costs.output, layout))
        rows.append([name, output, f"{costs.parameters:,}", f"{costs.macs:,}", times(costs.col_shape), times(field)])
    rows.append(
        ["total", "", f"{sum(each.parameters for each in layers):,}", f"{sum(each.macs for each in layers):,}", "", ""]
    )
    header = ["layer", f"output\n{layout}", "parameters", "multiply-\nadds", "col", "receptive\nfield"]
    notes = [f"Layer {index}: {note}." for index, each in enumerate(layers, 1) if (note := unread_note(each.plan))]
    return Section(figure=Listing(header, rows), lines=notes)


def shape_facts(layers: Sequence[Costs], input_shape: Shape, layout: str) -> dict[str, Any]:
    """For JSON. Sizes are the last layer's, and costs are totals."""
    each = layer_facts(layers, layout)
    totals = {"parameters": sum(costs.parameters for costs in layers), "macs": sum(costs.macs for costs in layers)}
    last = {key: value for key, value in each[-1].items() if key != "layer"}
    return {"input_shape": arrange(input_shape, layout), "layout": layout, **last, **totals, "layers": each}


def layer_facts(layers: Sequence[Costs], layout: str) -> list[dict[str, Any]]:
    return [
        {
            "layer": costs.name,
            "oh": costs.output[2],
            "ow": costs.output[3],
            "pad": costs.plan.pad,
            "unread": [axis.unread for axis in costs.plan],
            "output_shape": arrange(costs.output, layout),
            "col_shape": costs.col_shape,
            "parameters": costs.parameters,
            "macs": costs.macs,
            "receptive_field": field,
        }
        for costs, field in zip(layers, receptive_fields(costs.plan for costs in layers), strict=True)
    ]


def _formula(axis: Axis, size: str, before: str, after: str) -> list[str]:
    length, kernel, stride, dilation, first, last, outputs = axis
    return [
        f"O{size} = floor(({size} + {before} + {after} - dilation*(F{size}-1) - 1) / stride) + 1",
        f"   = floor(({length} + {first} + {last} - {dilation}*({kernel}-1) - 1) / {stride}) + 1",
        f"   = floor({length + first + last - axis.span} / {stride}) + 1 = {outputs}",
    ]


def _both(down: int, across: int) -> str:
    return str(down) if down == across else f"{down},{across}"

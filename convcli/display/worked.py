"""A `WorkedSum` written out as on a blackboard, and as JSON. This is what the `explain` setting shows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from convcli.display import integers
from convcli.display.arithmetic import TERMS_SHOWN, addition, sign_before
from convcli.display.document import Matrix, Section, figure, listed
from convcli.display.palette import Role
from convcli.engine.arrays import Array
from convcli.explain.matrices import Cell, Grid, has_random_weights, is_padding, unravel
from convcli.explain.worked_sum import TermGroup, WorkedSum, parse_index, work_out_gradient, work_out_output
from convcli.files.vectors import jsonable
from convcli.geometry import Shape
from convcli.layers.activations import LINEAR
from convcli.layers.layer import Layer, input_changes, sums_changes
from convcli.network.run import Run
from convcli.notation import commas, counted

RANDOM_WEIGHTS = "The weights are random, as in a layer that is not trained yet."
STAMP = "Each input value is multiplied by the whole kernel. That result, a stamp, is added to the output."
GROUPS_SHOWN = 4

_CELLS_LISTED = 5
_AXIS_NOUNS = {1: ("cell",), 2: ("row", "column"), 3: ("slice", "row", "column")}
GRADIENT_ORIGINS = {
    "dx": "For each output that used this input cell, multiply its gradient by the weight on the cell. Then add up.",
    "dW": "For each output, multiply its gradient by the input cell that was under this weight. Then add up.",
    "db": "Add up the gradients of all outputs of this filter.",
}
_FACTOR_ROLES: dict[str, Role] = {"weights": "weights", "weight": "weights", "input": "input"}


@np.errstate(all="ignore")
def explained(run: Run, argument: str) -> tuple[dict[str, Any], list[Section]]:
    """Work out one value, for JSON and for people. The `argument` is an index, such as "0,1" or "dx:0,1"."""
    stage, _, index = argument.rpartition(":")
    stage = stage.strip()
    if stage in ("", "out"):
        worked = work_out_output(run.network, parse_index(index, run.network.output_shape, "the output"))
    else:
        worked = work_out_gradient(run, stage, index)
    return _json_facts(worked), list(sum_sections(worked))


def sum_sections(worked: WorkedSum) -> Iterator[Section]:
    """Show where a value comes from, then its terms, then each step from their total to the value."""
    if worked.gradient:
        yield Section(worked.name, GRADIENT_ORIGINS[worked.gradient])
    else:
        yield Section(worked.name, f"comes from {origin(worked)}", lines=_notes(worked.layer))
    if worked.is_copied_alpha:
        yield Section(facts=[("alpha", "is copied from the window's centre"), ("value", figure(worked.value))])
        return
    yield from _term_sections(worked)
    result = ("value", f"{worked.name} = {figure(worked.value)}")
    yield Section(facts=[*_combining(worked), *after_the_sum(worked), result])


def _notes(layer: Layer) -> list[str]:
    """Say what a reader must know to follow the terms."""
    notes = [f"The window is shown as {change}." for change in input_changes(layer)]
    if layer.description.transposed:
        notes.append(STAMP)
    if has_random_weights(layer):
        notes.append(RANDOM_WEIGHTS)
    return notes + integers.zero_point_notes(layer)


def origin(worked: WorkedSum) -> str:
    """Say which cells of the input an output comes from."""
    description = worked.layer.description
    if not worked.cells:
        return f"the {description.kind} layer"
    if not all(worked.cells):
        return "no input cell: the stamps leave a gap here"
    window = f"input {spans(worked.cells)}"
    if worked.col_row is not None:
        return f"{window}: row {worked.col_row} of col"
    return f"{window}, whose stamps cover it" if description.transposed else window


def spans(cells: Sequence[Sequence[int]]) -> str:
    """Describe a window, as in "rows 0 to 2, columns 1 to 3". With dilation, it is "rows 0, 2 and 4"."""
    nouns = _AXIS_NOUNS.get(len(cells), ())
    return ", ".join(_span(noun, side) for noun, side in zip(nouns, cells, strict=True))


def _span(noun: str, side: Sequence[int]) -> str:
    if len(side) == 1:
        return f"{noun} {side[0]}"
    if abs(side[1] - side[0]) == 1:
        return f"{noun}s {side[0]} to {side[-1]}"
    if len(side) <= _CELLS_LISTED:
        return f"{noun}s {listed(side)}"
    return f"{noun}s {side[0]}, {side[1]}, ..., {side[-1]}"


def after_the_sum(worked: WorkedSum, write: Callable[[float], str] = figure) -> Iterator[tuple[str, str]]:
    """Give a labelled line for each step from the total to the value. `write` formats a number."""
    if worked.adjusted is not None:
        yield "then", f"{', '.join(sums_changes(worked.layer))}: {write(worked.adjusted)}"
    if worked.bias is not None:
        yield "bias", addition([worked.before_bias, worked.bias], worked.before_activation, write)
    activation = worked.activation
    if worked.requantizing:
        yield from integers.requantizing_facts(worked.layer, worked.requantizing, worked.channel)
    elif activation.name != LINEAR.name:
        among = ", together with the other channels at this position," if activation.mixes_channels else ""
        yield "activation", f"{activation.name} of {write(worked.before_activation)}{among} is {write(worked.value)}"
    if worked.is_regularized:
        yield "regularizer", addition([worked.total, worked.remainder], worked.value, write)


def _json_facts(worked: WorkedSum) -> dict[str, Any]:
    groups = worked.groups
    facts: dict[str, Any] = {"index": worked.place, "value": jsonable(worked.value)}
    if worked.gradient:
        return {"stage": worked.stage, **facts, "terms": sum(group.term_count for group in groups)}
    facts["col_row"] = worked.col_row
    facts["window"] = jsonable(np.array([group.values for group in groups]))
    if worked.requantizing:
        facts["accumulator"] = int(worked.requantizing.accumulators[worked.channel])
    if groups[0].factors is None:
        facts["winner"] = worked.winner
    else:
        facts["weights"] = jsonable(np.array([group.factors for group in groups]))
        facts["channel_sums"] = jsonable(worked.subtotals)
    return facts


def _term_sections(worked: WorkedSum) -> Iterator[Section]:
    groups = worked.groups
    if not groups or not all(worked.cells):
        return
    if worked.cells:
        yield from (_group_section(worked, group) for group in groups[:GROUPS_SHOWN])
    # Without a window, each group is a single term. A few get a line each, and many stand in a row.
    elif len(groups) <= GROUPS_SHOWN:
        yield Section(facts=[(group.label, _single_term(group)) for group in groups])
    elif groups[0].factors is not None:
        values = np.array([group.values for group in groups])
        factors = np.array([group.factors for group in groups])
        row = TermGroup("", values, factors, values_name="input", total=worked.total)
        yield Section(matrices=_tables(worked, row), alike=False)


def _single_term(group: TermGroup) -> str:
    value = figure(group.values.item())
    return value if group.factors is None else f"{value} × {figure(group.factors.item())}"


def _group_section(worked: WorkedSum, group: TermGroup) -> Section:
    tables = _tables(worked, group)
    if worked.gradient:  # The factors of a gradient lie in the same cells as its values.
        tables = [_labelled_by_cell(table, group) for table in tables]
    else:
        tables[0] = _labelled_by_cell(_with_marks(tables[0], worked, group), group)
    shows_total = worked.gradient or group.factors is not None
    lines = [f"sum: {_group_addition(group)}"] if shows_total else []
    if worked.gradient and group.takes_part is not None and not group.takes_part.all():
        lines.append("The products with a factor of 0 are left out.")
    return Section(group.label, matrices=tables, alike=False, lines=lines)


def _tables(worked: WorkedSum, group: TermGroup) -> list[Matrix]:
    """Make tables of a group's values and, if it has factors, of those and of the products."""
    tables = [_table(group.values, group.values_name, "gradient" if worked.gradient else "input")]
    if group.factors is not None:
        tables.append(_table(group.factors, f"× {group.factors_name}", _FACTOR_ROLES[group.factors_name]))
        tables.append(_table(group.products, "= products", "result"))
    return tables


def _table(values: Array, title: str, role: Role) -> Matrix:
    """The table has a column for each cell of the last axis, and a row for each cell of all the others."""
    grid = Grid.of(values.reshape(-1, values.shape[-1]))
    return Matrix(*grid, title, role=role, row_label=lambda row: commas(unravel(row, values.shape[:-1])[1:]))


def _cell_at(group: TermGroup, row: int, column: int) -> Shape:
    """Find the cell of the tensor that a row and a column of a group's table stand for."""
    index = (*unravel(row, group.values.shape[:-1])[1:], column)
    return tuple(side[place] for side, place in zip(group.cells, index, strict=True))


def _labelled_by_cell(table: Matrix, group: TermGroup) -> Matrix:
    return table._replace(
        row_label=lambda row: commas(_cell_at(group, row, 0)[:-1]),
        column_label=lambda column: str(_cell_at(group, 0, column)[-1]),
    )


def _with_marks(window: Matrix, worked: WorkedSum, group: TermGroup) -> Matrix:
    """Mark the padding and the winner in the table of a window."""
    geometry = worked.layer.geometry
    has_padded_input = bool(geometry) and not worked.layer.description.transposed

    def cell(row: int, column: int) -> Cell:
        tap = row * window.shape[1] + column
        if group.takes_part is not None and not group.takes_part.item(tap):
            return float("-inf"), "padding"
        value, _ = window.cell(row, column)
        if tap == worked.winner:
            return value, "winner"
        if has_padded_input and is_padding(geometry, _cell_at(group, row, column)):
            return value, "padding"
        return value, ""

    return window._replace(cell=cell)


def _combining(worked: WorkedSum) -> Iterator[tuple[str, str]]:
    """Give the labelled lines that combine the groups into the total."""
    groups = worked.groups
    if not groups:
        yield "sum", "is 0, because no output depends on this cell"
    elif worked.operation == "max":
        yield (
            "maximum",
            f"the largest value, at cell {commas(worked.winning_tap)} of the window. In a tie, the first counts",
        )
    elif worked.operation == "median":
        yield "sorted", _around_the_middle(_in_order(worked))
        middle = "middle" if len(_in_order(worked)) % 2 else "upper middle"
        yield "median", f"the {middle} value, at cell {commas(worked.winning_tap)} of the window"
    elif worked.operation == "average":
        yield "sum", _group_addition(groups[0])
        if not worked.requantizing:
            yield "average", f"{figure(worked.total)} / {counted(worked.divisor or 0, 'cell')}"
    elif worked.operation == "hypot":
        sign = sign_before(worked.total, figure)
        yield "length", f"hypot({', '.join(map(figure, worked.subtotals))}) {sign} {figure(worked.total)}"
    elif len(groups) > 1:
        yield _adding_groups(worked)


def _in_order(worked: WorkedSum) -> list[float]:
    """List the values among which a pooling picks, from the smallest to the largest."""
    values = np.sort(worked.groups[0].terms)
    return (values[~np.isnan(values)] if worked.layer.input.missing else values).tolist()


def _around_the_middle(values: list[float]) -> str:
    """Write sorted values with the median in brackets, as in "1, 3, [4], 9". Dots stand for those far from it."""
    if not values:
        return "no values"
    middle = len(values) // 2
    shown = range(max(0, middle - TERMS_SHOWN // 2), min(len(values), middle + TERMS_SHOWN // 2 + 1))
    texts = [f"[{figure(values[place])}]" if place == middle else figure(values[place]) for place in shown]
    if shown.start > 0:
        texts.insert(0, "...")
    if shown.stop < len(values):
        texts.append("...")
    return ", ".join(texts)


def _adding_groups(worked: WorkedSum) -> tuple[str, str]:
    text = addition(worked.subtotals, worked.total)
    if not worked.cells:
        return "sum", text
    hidden = len(worked.groups) - GROUPS_SHOWN
    if hidden > 0:
        text += f" ({counted(hidden, 'plane' if worked.gradient else 'channel')} not shown above)"
    return "planes" if worked.gradient else "channels", text


def _group_addition(group: TermGroup) -> str:
    # One term more than is shown tells `addition` that the sum goes on.
    return addition(group.terms[: TERMS_SHOWN + 1].tolist(), group.total)

"""One output value, worked out as on a blackboard."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from convcli.analysis.cells import Explanation
from convcli.display import matrices
from convcli.display.document import Mark, Matrix, Section, figure
from convcli.engine.arrays import Array
from convcli.formats.vectors import jsonable
from convcli.layers.activations import LINEAR
from convcli.layers.convolution import ConvStep
from convcli.layers.pooling import PoolStep

_CHANNELS_SHOWN = 4
_TERMS_SHOWN = 9


def explanation_facts(found: Explanation) -> dict[str, Any]:
    facts = {
        "index": found.place,
        "value": jsonable(found.value),
        "col_row": found.col_row,
        "window": jsonable(found.window),
    }
    if found.weights is None:
        return facts | {"winner": found.winner}
    return facts | {"weights": jsonable(found.weights), "channel_sums": jsonable(found.products.sum((1, 2)))}


def explanation_sections(found: Explanation) -> Iterator[Section]:
    step, name = found.step, f"output[{', '.join(map(str, found.place))}]"
    rows, columns = _cells(found)
    where = f"input rows {rows[0]} to {rows[-1]}, columns {columns[0]} to {columns[-1]}"
    yield Section(name, f"comes from {where}: row {found.col_row} of col")
    if step.alpha == "kept" and found.cell.channels[0] == step.output.colours:
        yield Section(facts=[("alpha", "is copied from the window's centre"), ("value", figure(found.value))])
        return
    with np.errstate(all="ignore"):
        sections = list(_convolution(found, step) if isinstance(step, ConvStep) else _pooling(found))
    *tables, last = sections
    weighted = (
        [("alpha", "colours above are times alpha, and their result is divided by the window's alpha")]
        if step.alpha == "weighted"
        else []
    )
    yield from tables
    yield last._replace(facts=[*weighted, *last.facts, ("value", f"{name} = {figure(found.value)}")])


def _convolution(found: Explanation, step: ConvStep) -> Iterator[Section]:
    assert found.weights is not None
    products = found.products
    sums = products.sum((1, 2))
    for index, channel in enumerate(found.channels[:_CHANNELS_SHOWN]):
        tables = [
            _window(found, found.window[index]),
            matrices.of_array(found.weights[index], "× weights"),
            matrices.of_array(products[index], "= products"),
        ]
        yield Section(
            f"channel {channel}", matrices=tables, alike=False, lines=[f"sum: {_sum(products[index].ravel().tolist())}"]
        )
    total, facts = sums.sum().item(), []
    if len(sums) > 1:
        hidden = f" ({len(sums) - _CHANNELS_SHOWN} not shown above)" if len(sums) > _CHANNELS_SHOWN else ""
        facts.append(("channels", _sum(sums.tolist()) + hidden))
    if step.bias is not None and step.biased and found.cell.channels[0] < len(step.bias):
        bias = step.bias[found.cell.channels[0]].astype(sums.dtype).item()
        facts.append(("bias", _sum([total, bias])))
        total += bias
    if (activation := step.layer.activation) is not LINEAR:
        among = ", among this position's channels," if activation.mixes_channels else ""
        facts.append(("activation", f"{activation.name} of {figure(total)}{among} is {figure(found.value)}"))
    yield Section(facts=facts)


def _pooling(found: Explanation) -> Iterator[Section]:
    step, takes_part = found.step, found.takes_part
    assert isinstance(step, PoolStep) and takes_part is not None
    values = found.window[0]
    table = _window(found, values if takes_part.all() else np.where(takes_part, values, -np.inf))
    yield Section(f"channel {found.channels[0]}", matrices=[table])
    terms = values[takes_part].tolist()
    if step.layer.average:
        yield Section(
            facts=[("sum", _sum(terms)), ("average", f"{figure(sum(terms))} / {len(terms)} cells that count")]
        )
    else:
        down, across = divmod(found.winner or 0, values.shape[1])
        yield Section(facts=[("maximum", f"the first of the largest, at cell {down},{across} of the window")])


def _cells(found: Explanation) -> tuple[range, range]:
    plan = found.step.plan
    return plan.rows.window(found.cell.rows[0]), plan.columns.window(found.cell.columns[0])


def _window(found: Explanation, values: Array) -> Matrix:
    rows, columns = _cells(found)

    def mark(row: int, column: int) -> Mark:
        if row * len(columns) + column == found.winner:
            return "winner"
        return "padding" if matrices.is_padding(found.step.plan, rows[row], columns[column]) else ""

    table = matrices.of_array(values, "window", mark)
    return table._replace(row_label=lambda row: str(rows[row]), column_label=lambda column: str(columns[column]))


def _sum(terms: Sequence[float]) -> str:
    words = [f"{'-' if term < 0 else '+'} {figure(abs(term))}" for term in terms[1:_TERMS_SHOWN]]
    return " ".join(
        [figure(terms[0]), *words, *(["+ ..."] if len(terms) > _TERMS_SHOWN else []), "=", figure(sum(terms))]
    )

"""One output value, worked out as on a blackboard."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from convcli.display import integers
from convcli.display.document import Matrix, Section, figure
from convcli.engine.arrays import Array, Readable
from convcli.explain.gradient import Part, WorkedGradient, explain_gradient
from convcli.explain.matrices import Cell, is_padding, place_of
from convcli.explain.output import Explanation, explain
from convcli.files.vectors import jsonable
from convcli.layers import alpha
from convcli.layers.activations import LINEAR
from convcli.network.network import Network
from convcli.notation import commas, counted, indexed

_CHANNELS_SHOWN = 4
_TERMS_SHOWN = 9
_NOUNS = ((), ("cells",), ("rows", "columns"), ("slices", "rows", "columns"))


def explanation_facts(found: Explanation) -> dict[str, Any]:
    terms = found.terms
    facts = {
        "index": found.place,
        "value": jsonable(found.value),
        "col_row": terms.col_row,
        "window": jsonable(terms.values),
    }
    if found.integers:
        facts["accumulator"] = int(found.integers.accumulators[found.channel])
    if terms.weights is None:
        return facts | {"winner": terms.winner}
    return facts | {"weights": jsonable(terms.weights), "channel_sums": jsonable(found.sums)}


def explanation_sections(found: Explanation) -> Iterator[Section]:
    layer, name = found.layer, indexed("output", found.place)
    yield Section(name, f"comes from {origin(found)}", lines=integers.centring_notes(layer))
    if alpha.is_copied(layer, found.channel):
        yield Section(facts=[("alpha", "is copied from the window's centre"), ("value", figure(found.value))])
        return
    yield from _tables(found)
    yield Section(facts=[*_combining(found), *after_the_sum(found), ("value", f"{name} = {figure(found.value)}")])


def origin(found: Explanation) -> str:
    cells, row = found.terms.cells, found.terms.col_row
    if not cells:
        return f"the {found.layer.description.kind} layer"
    if not all(cells):
        return "no input cell: the stamps leave a gap here"
    ending = (
        f": row {row} of col" if row is not None else ", whose stamps cover it" * found.layer.description.transposed
    )
    return f"input {spans(cells)}{ending}"


def spans(cells: Sequence[Sequence[int]]) -> str:
    return ", ".join(f"{noun} {side[0]} to {side[-1]}" for noun, side in zip(_NOUNS[len(cells)], cells, strict=True))


def _tables(found: Explanation) -> Iterator[Section]:
    terms = found.terms
    if not all(terms.cells):
        return
    if not terms.cells and len(terms.values) <= _CHANNELS_SHOWN:
        weights = (
            [""] * len(terms.values)
            if terms.weights is None
            else [f" × {figure(each)}" for each in terms.weights.tolist()]
        )
        lines = zip(terms.labels, terms.values.tolist(), weights, strict=True)
        yield Section(facts=[(label, figure(value) + weight) for label, value, weight in lines])
    elif not terms.cells and terms.weights is not None:
        rows = {"input": terms.values, "× weights": terms.weights, "= products": found.products}
        yield Section(matrices=[as_table(values, title) for title, values in rows.items()], alike=False)
    for index, label in enumerate(terms.labels[:_CHANNELS_SHOWN] if terms.cells else ()):
        tables, lines_below = [_window(found, terms.values[index])], []
        if terms.weights is not None:
            tables += [as_table(terms.weights[index], "× weights"), as_table(found.products[index], "= products")]
            lines_below = [f"sum: {as_sum(found.products[index].flat[: _TERMS_SHOWN + 1].tolist(), found.sums[index])}"]
        yield Section(label, matrices=tables, alike=False, lines=lines_below)


def _combining(found: Explanation) -> Iterator[tuple[str, str]]:
    terms = found.terms
    if terms.winner is not None:
        cell = commas(place_of(terms.winner, terms.values.shape[1:])[1:])
        yield "maximum", f"the first of the largest, at cell {cell} of the window"
    elif terms.divisor is not None:
        yield "sum", as_sum(terms.values[0][terms.takes_part][: _TERMS_SHOWN + 1].tolist(), found.total)
        if not found.integers:
            yield "average", f"{figure(found.total)} / {terms.divisor} cells that count"
    elif terms.is_length:
        yield "length", f"hypot({', '.join(map(figure, found.sums))}) = {figure(found.total)}"
    elif len(found.sums) > 1:
        hidden = len(found.sums) - _CHANNELS_SHOWN if terms.cells else 0
        yield (
            "channels" if terms.cells else "sum",
            as_sum(found.sums, found.total) + f" ({hidden} not shown above)" * (hidden > 0),
        )


def after_the_sum(found: Explanation, written: Callable[[float], str] = figure) -> Iterator[tuple[str, str]]:
    activation = found.layer.epilogue.activation
    if alpha.is_weighted(found.layer):
        yield "alpha", "colours above are times alpha, and their result is divided by the window's alpha"
    if found.bias is not None:
        yield "bias", as_sum([found.total, found.bias], found.before_activation, written)
    if found.integers:
        yield from integers.working(found.layer, found.integers, found.channel)
    elif activation.name != LINEAR.name:
        among = ", among this position's channels," if activation.mixes_channels else ""
        yield "activation", f"{activation.name} of {written(found.before_activation)}{among} is {written(found.value)}"


def as_table(values: Array, title: str) -> Matrix:
    """With a row for each cell of all the axes but the last."""
    rows, outer = values.reshape(-1, values.shape[-1]), values.shape[:-1]

    def label(row: int) -> str:
        return commas(place_of(row, outer)[1:])

    return Matrix((len(rows), rows.shape[1]), lambda row, column: (rows[row, column].item(), ""), title, "", label)


def _window(found: Explanation, values: Array) -> Matrix:
    terms, layer, table = found.terms, found.layer, as_table(values, "window")

    def place(row: int, column: int) -> tuple[int, ...]:
        taps = (*place_of(row, values.shape[:-1])[1:], column)
        return tuple(side[tap] for side, tap in zip(terms.cells, taps, strict=True))

    def cell(row: int, column: int) -> Cell:
        value, tap = table.cell(row, column)[0], row * table.shape[1] + column
        if terms.takes_part is not None and not terms.takes_part.item(tap):
            return float("-inf"), "padding"
        is_padded = (
            bool(layer.geometry) and not layer.description.transposed and is_padding(layer.geometry, place(row, column))
        )
        return value, "winner" if tap == terms.winner else "padding" if is_padded else ""

    return table._replace(
        cell=cell,
        row_label=lambda row: commas(place(row, 0)[:-1]),
        column_label=lambda column: str(place(0, column)[-1]),
    )


def as_sum(terms: Sequence[float], total: float, written: Callable[[float], str] = figure) -> str:
    words = [f"{'-' if term < 0 else '+'} {written(abs(term))}" for term in terms[1:_TERMS_SHOWN]]
    return " ".join([written(terms[0]), *words, *(["+ ..."] if len(terms) > _TERMS_SHOWN else []), "=", written(total)])


# One value of a gradient, worked out as on a blackboard.


_PLANES_SHOWN = 4
_SLOPES = {
    "dx": ("every output that read this cell, times the weight that it gave it", "weight"),
    "dW": ("every output that used this weight, times the input cell under it", "input"),
    "db": ("every output of this filter", ""),
}


def gradient_facts(found: WorkedGradient) -> dict[str, Any]:
    terms = sum(int(np.count_nonzero(part.slopes)) for part in found.parts)
    return {"stage": found.stage, "index": found.place, "value": jsonable(found.value), "terms": terms}


def gradient_sections(found: WorkedGradient) -> Iterator[Section]:
    name = indexed(found.stage, found.place)
    origin, slope = _SLOPES[found.stage.rpartition(".")[2]]
    yield Section(name, f"sums the gradient of {origin}")
    sums: list[float] = []
    for part in found.parts:
        slopes = part.slopes.reshape(*part.slopes.shape[:2], -1)
        for image, channel in np.argwhere(slopes.any(2)).tolist():
            plane = Part(part.name, *(np.atleast_1d(each[image, channel]) for each in part[1:]))
            sums.append((plane.dsums * plane.slopes).sum(where=plane.slopes != 0).item())
            if len(sums) <= _PLANES_SHOWN:
                yield _plane(f"image {image}, channel {channel}", plane, slope, sums[-1])
    facts = [] if sums else [("sum", "has no terms: no output depends on this cell")]
    if len(sums) > 1:
        hidden = f" ({counted(len(sums) - _PLANES_SHOWN, 'plane')} not shown above)" * (len(sums) > _PLANES_SHOWN)
        facts.append(("planes", as_sum(sums, found.total) + hidden))
    if found.is_regularized:
        facts.append(("regularizer", as_sum([found.total, found.value - found.total], found.value)))
    yield Section(facts=[*facts, ("value", f"{name} = {figure(found.value)}")])


def _plane(title: str, plane: Part, slope: str, total: float) -> Section:
    """Cut down to the outputs that take part."""
    box = tuple(slice(cells.min(), cells.max() + 1) for cells in np.nonzero(plane.slopes))
    dsums, slopes = plane.dsums[box], plane.slopes[box]
    products = np.where(slopes != 0, dsums * slopes, 0)
    named: dict[str, Array] = {plane.name: dsums} | ({f"× {slope}": slopes, "= products": products} if slope else {})

    def row_label(row: int) -> str:
        return commas(
            int(cell + side.start) for cell, side in zip(place_of(row, dsums.shape[:-1])[1:], box, strict=False)
        )

    labels = {"row_label": row_label, "column_label": lambda column: str(box[-1].start + column)}
    tables = [as_table(values, words)._replace(**labels) for words, values in named.items()]  # type: ignore[arg-type]
    return Section(
        title, matrices=tables, alike=False, lines=[f"sum: {as_sum(products[slopes != 0][:10].tolist(), total)}"]
    )


# One value worked out, whether it is an output or a gradient.


def explained(network: Network, dout: Readable | None, argument: str) -> tuple[dict[str, Any], list[Section]]:
    """For JSON, and for people. The `argument` is an index, which may follow a stage and a colon."""
    stage, _, index = argument.rpartition(":")
    if stage.strip() in ("", "out"):
        found = explain(network, index)
        return explanation_facts(found), list(explanation_sections(found))
    worked = explain_gradient(network, dout, stage.strip(), index)
    return gradient_facts(worked), list(gradient_sections(worked))

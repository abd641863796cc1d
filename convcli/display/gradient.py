"""One value of a gradient, worked out as on a blackboard."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from convcli.display.document import Section, figure
from convcli.display.explanation import as_sum, as_table
from convcli.engine.arrays import Array
from convcli.formats.vectors import jsonable
from convcli.notation import commas, counted, indexed
from convcli.trace.gradient import Part, WorkedGradient
from convcli.trace.matrices import place_of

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

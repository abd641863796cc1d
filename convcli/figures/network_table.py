"""What the figure of a network says about each layer: its settings, output shape, parameters and receptive field."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convcli.costs import Costs, receptive_fields
from convcli.display.document import Listing, listed, printable
from convcli.display.shapes import (
    AXIS_NAMES,
    FIELD_MEANING,
    NetworkOutline,
    output_text,
    parameters_sum,
    shares_one_kernel,
)
from convcli.figures.handout import Handout, Part, as_paragraphs
from convcli.geometry import Shape
from convcli.layers.activations import LINEAR
from convcli.layers.settings import SETTINGS_OF_KIND, Description
from convcli.layout import Layout
from convcli.notation import counted, describe_window, one_or_each, times

HEADER = ("layer", "settings", "output shape", "parameters", "receptive field")

_MAX_NAME_LENGTH = 32
# A reader can work out the output shapes of these kinds from their settings.
_PREDICTABLE_KINDS = {*SETTINGS_OF_KIND, "edges", "multiply", "quantize", "dequantize"}


class LayerRow(NamedTuple):
    """One row of the table. In an exercise, a text that the reader must work out is None."""

    label: str
    output: str | None = ""
    parameters: str | None = ""
    field: str | None = ""
    settings: str = ""
    formula: str = ""
    """How the parameters are counted, such as "6×1×5×5 + 6"."""
    name: str = ""
    """In a model, the name of the layer's output."""
    sources: Sequence[int] = ()
    shape: Shape = ()
    """The output's shape as (N, C, ...), for a picture of it. It is empty if there must be no picture."""
    has_weights: bool = False


class NetworkTable(NamedTuple):
    """All that is needed to draw a network, in any format."""

    title: str
    note: str
    rows: list[LayerRow]
    """The input's row and each layer's, so that a row's index is its layer's number."""
    total: LayerRow
    legend: list[str]


def network_table(outline: NetworkOutline, blank: bool) -> NetworkTable:
    """Describe a network. A `blank` table is an exercise."""
    layers, descriptions, input_shape, channels_last = outline
    layout = Layout(len(input_shape) - 2, channels_last, len(input_shape))
    rows = [LayerRow("input", times(layout.to_user_axes(input_shape)), shape=() if blank else input_shape)]
    fields = receptive_fields(layers, input_shape)
    for number, (costs, description, field) in enumerate(zip(layers, descriptions, fields, strict=True), 1):
        row = LayerRow(
            label=f"{number} {printable(costs.operator or costs.kind)}",
            output=output_text(costs, channels_last),
            parameters="?" if costs.kind == "unknown" else f"{costs.parameters:,}",
            field="?" if field is None else times(field),
            settings=", ".join(_settings(number, costs, description)),
            formula=parameters_sum(costs),
            name=_shortened(printable(costs.name)),
            sources=costs.sources,
            shape=costs.output if all(costs.output) else (),
            has_weights=costs.parameters > 0,
        )
        rows.append(_as_question(row, costs) if blank else row)

    is_complete = all(costs.is_computed for costs in layers)
    parameters = None if blank else f"{sum(costs.parameters for costs in layers):,}"
    total = LayerRow("total" if is_complete else "known total", parameters=parameters)
    note = f"shapes are {' x '.join(AXIS_NAMES[letter] for letter in layout.name.upper())}"
    legend = ["Fill in the empty cells."] if blank else []
    legend += _legend(layers, rows)
    return NetworkTable(f"A network of {counted(len(layers), 'layer')}", note, rows, total, legend)


def network_handout(table: NetworkTable) -> Handout:
    rows = []
    for row in [*table.rows, table.total]:
        settings = "; ".join(filter(None, [row.settings, row.name and f"name: {row.name}"]))
        parameters = f"{row.formula} = {row.parameters}" if row.formula else row.parameters
        rows.append([row.label, settings, row.output or "", parameters or "", row.field or ""])
    listing = Listing(HEADER, rows, left_aligned=2)
    return Handout(table.title, table.note, [Part(listing=listing, paragraphs=as_paragraphs(table.legend))])


def _as_question(row: LayerRow, costs: Costs) -> LayerRow:
    """Leave out all that a reader can work out. The shape after a layer such as a reshape has to be given."""
    is_predictable = costs.is_computed and (costs.kind in _PREDICTABLE_KINDS or _leaves_one_row(costs))
    return row._replace(
        output=None if is_predictable else row.output,
        parameters=None if costs.is_computed else row.parameters,
        field=row.field if row.field in ("", "?") else None,
        formula="",
        shape=(),
        has_weights=False,
    )


def _leaves_one_row(costs: Costs) -> bool:
    """Tell whether a model's reshape or mean turns each image into one row of values."""
    return costs.kind in ("reshape", "mean") and len(costs.output) == 2


def _shortened(name: str) -> str:
    """Keep the end of a long name, because the names of one model often start alike."""
    return name if len(name) <= _MAX_NAME_LENGTH else f"…{name[1 - _MAX_NAME_LENGTH :]}"


def _settings(number: int, costs: Costs, description: Description | None) -> Iterator[str]:
    """Give all that the layer's output shape and parameters follow from, but no size that follows from its input."""
    if list(costs.sources) != [number - 1] and costs.sources:
        yield f"reads {listed([source or 'the input' for source in costs.sources])}"
    if description is None or not costs.is_computed:
        if costs.refusal:
            yield "not supported"
        return
    if costs.kind == "pool":
        yield from _pooling_settings(costs, description)
    elif costs.kind == "conv":
        yield from _conv_settings(costs, description)
    elif costs.kind == "dense":
        yield counted(costs.output[1], "unit")
    elif costs.kind == "edges":
        yield f"two kernels of {times(costs.geometry.size)}, {describe_window(costs.geometry)}"
    elif _leaves_one_row(costs):
        yield "of each map" if costs.kind == "mean" else "into one row"
    if costs.kind in ("conv", "dense") and not costs.biases:
        yield "no bias"
    if description.activation.name != LINEAR.name:
        yield description.activation.name


def _pooling_settings(costs: Costs, description: Description) -> Iterator[str]:
    noun = {"max": "maximum", "avg": "average"}.get(description.mode, description.mode)
    if description.global_:
        yield f"{noun} of each whole map"
        return
    yield f"{noun} of {times(costs.geometry.size)}"
    yield describe_window(costs.geometry)
    if description.ceil:
        yield "size rounded up"


def _conv_settings(costs: Costs, description: Description) -> Iterator[str]:
    filters, size = costs.output[1], times(costs.geometry.size)
    if costs.transposed:
        yield "transposed"
    if shares_one_kernel(costs):
        yield f"one kernel of {size} for all channels"
    else:
        yield f"{counted(filters, 'filter')} of {size}"
        if description.depthwise:
            yield "depthwise"
        elif description.groups > 1:
            yield f"{description.groups} groups"
    yield describe_window(costs.geometry)
    if any(description.output_padding):
        yield f"output padding {one_or_each(description.output_padding)}"


def _legend(layers: Sequence[Costs], rows: list[LayerRow]) -> Iterator[str]:
    kinds = {costs.kind for costs in layers}
    if kinds & {"conv", "dense"}:
        yield "Parameters are weights and biases. Each filter or unit has one bias, unless the layer has no bias."
    if "batchnorm" in kinds:
        yield "A batchnorm learns a scale and a shift for each channel. Its mean and variance are not counted."
    yield f"The receptive field is {FIELD_MEANING}. Padding counts too."
    if any("?" in (text or "") for row in rows for text in (row.output, row.parameters, row.field)):
        yield "A ? is not known, as after a reshape or an operator that is not supported."

"""A layer's output shape, parameters, multiply-adds and receptive field, worked out from shapes alone."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape, WindowGeometry
from convcli.notation import counted

if TYPE_CHECKING:
    from fractions import Fraction


class Costs(NamedTuple):
    """What `convcli shape` reports about one layer."""

    kind: str
    output: Shape
    geometry: WindowGeometry = WindowGeometry()
    col_shape: tuple[int, int] | None = None
    parameters: int = 0
    macs: int = 0
    """The number of multiply-accumulate operations."""
    transposed: bool = False
    sources: Sequence[int] = (0,)
    """The numbers of the layers that this one reads, where 0 is the network's input."""
    name: str = ""
    """In a model, the name of the layer's output tensor."""
    operator: str = ""
    refusal: str = ""
    """Why a model's `operator` is not supported."""
    is_computed: bool = True
    """False for an unsupported operator, and for layers whose sizes depend on one. Their `output` is the shape that
    the model's file states. A size that the file leaves open is 0, and the shape is empty if the file states none."""
    biases: int = 0
    """How many of a convolution's `parameters` are biases."""

    @property
    def unread_note(self) -> str:
        """A note about the end of the input that no window reaches. It is empty if all of the input is read."""
        rank = len(self.geometry)
        nouns = ("cell",) if rank == 1 else ("slice", "row", "column")[3 - rank :]
        parts = []
        for axis, noun in zip(self.geometry, nouns, strict=True):
            if axis.unread:
                parts.append(f"last {noun}" if axis.unread == 1 else f"last {counted(axis.unread, noun)}")
        if self.transposed or not parts:
            return ""
        return f"the stride leaves the {' and the '.join(parts)} unread"


def count_groups(channels: int, groups: int, depthwise: bool) -> int:
    """Return the number of groups, after checking it against the input's channels."""
    if depthwise and groups not in (1, channels):
        raise ConvError(f"a depthwise layer has a group for each of the {channels} channels, not {groups}")
    _require_groups(groups, channels, f"the input's {channels} channels", MisfitError)
    return channels if depthwise else groups


def count_filters(filters: int | None, groups: int, depthwise: bool = False) -> int:
    """Return the number of filters, after checking it against the groups.

    By default, a depthwise layer has one filter for each channel, and any other layer has just one.
    """
    if filters is None:
        filters = groups if depthwise else 1
    if depthwise and filters % groups:
        raise ConvError(
            f"a depthwise layer cannot share {counted(filters, 'filter')} evenly among {groups} channels",
            f"For {filters} on each channel, give {setting('filters', filters * groups)}.",
        )
    _require_groups(groups, filters, f"the {filters} filters", ConvError)
    return filters


def conv_costs(
    geometry: WindowGeometry, images: int, channels: int, filters: int, groups: int, bias: bool, transposed: bool
) -> Costs:
    col_shape = geometry.col_shape(images, filters if transposed else channels)
    weights = filters * channels // groups * geometry.taps
    output = (images, filters, *(geometry.lengths if transposed else geometry.outputs))
    biases = filters if bias else 0
    macs = weights * col_shape[0]
    return Costs("conv", output, geometry, col_shape, weights + biases, macs, transposed, biases=biases)


def receptive_fields(layers: Sequence[Costs], input_shape: Shape) -> Iterator[Shape | None]:
    """Yield each layer's receptive field: how many cells of the input one output sees, along each axis.

    The field is None from an unsupported operator onwards. A layer's *jump* is the distance between two neighbouring
    outputs, measured in cells of the network's input.
    """
    rank = len(input_shape) - 2
    fields: list[list[int | Fraction]] = [[1] * rank]
    jumps: list[list[int | Fraction]] = [[1] * rank]
    shapes = [input_shape, *(layer.output for layer in layers)]
    is_known = [True]
    for layer in layers:
        sources = layer.sources
        is_known.append(layer.is_computed and all(is_known[source] for source in sources))
        field = [max(fields[source][index] for source in sources) for index in range(rank)]
        jump = list(jumps[sources[0]])
        for index, axis in enumerate(layer.geometry[:rank]):
            if layer.transposed:
                field[index] += (axis.span - 1) // axis.stride * jump[index]
                jump[index] = _exact_quotient(jump[index], axis.stride)
            else:
                field[index] += (axis.span - 1) * jump[index]
                jump[index] *= axis.stride
        # An output without spatial axes sees the whole of the layer's input.
        if len(layer.output) == 2 or layer.kind == "mean":
            for index, length in enumerate(shapes[sources[0]][2:][:rank]):
                field[index] += (length - 1) * jump[index]
        fields.append(field)
        jumps.append(jump)
        yield tuple(map(ceil, field)) if is_known[-1] else None


def _require_groups(groups: int, total: int, what: str, error: type[ConvError]) -> None:
    if total % groups:
        divisors = [str(number) for number in range(1, min(total, 4096) + 1) if total % number == 0]
        raise error(f"{groups} groups do not divide {what}", f"Groups can be {', '.join(divisors)}.")


def _exact_quotient(jump: int | Fraction, stride: int) -> Fraction:
    """Divide exactly. A transposed layer's outputs lie between its inputs, so their jump can be a fraction."""
    from fractions import Fraction

    return Fraction(jump, stride)

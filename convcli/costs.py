"""What a layer makes and what it takes, from shapes alone."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape, WindowGeometry
from convcli.notation import counted

if TYPE_CHECKING:
    from fractions import Fraction


class Costs(NamedTuple):
    kind: str
    output: Shape
    geometry: WindowGeometry = WindowGeometry()
    col_shape: tuple[int, int] | None = None
    parameters: int = 0
    macs: int = 0
    transposed: bool = False
    sources: Sequence[int] = (0,)
    """The numbers of the layers that it reads, where 0 is the network's input."""
    name: str = ""
    """That of its output, in a model."""
    operator: str = ""
    refusal: str = ""
    """Why a model's `operator` is not supported."""
    is_computed: bool = True
    """False for such an operator, and for layers whose sizes depend on one. Their `output` is what the file states,
    with 0 for a size that it leaves open, and no axes if it says nothing."""
    biases: int = 0
    """How many of a convolution's parameters they are."""

    @property
    def unread_note(self) -> str:
        nouns = ("cell",) if len(self.geometry) == 1 else ("slice", "row", "column")[3 - len(self.geometry) :]
        unread = [(axis.unread, noun) for axis, noun in zip(self.geometry, nouns, strict=True) if axis.unread]
        parts = [f"last {counted(*each).removeprefix('1 ')}" for each in unread]
        return f"the stride leaves the {' and the '.join(parts)} unread" if parts and not self.transposed else ""


def count_groups(channels: int, groups: int, depthwise: bool) -> int:
    if depthwise and groups not in (1, channels):
        raise ConvError(f"a depthwise layer has a group for each of the {channels} channels, not {groups}")
    _require_groups(groups, channels, f"the input's {channels} channels", MisfitError)
    return channels if depthwise else groups


def count_filters(filters: int | None, groups: int, depthwise: bool = False) -> int:
    """Unless they are given, a depthwise layer has one for each channel, and any other just one."""
    if filters is None:
        filters = groups if depthwise else 1
    if depthwise and filters % groups:
        raise ConvError(
            f"a depthwise layer cannot share {counted(filters, 'filter')} evenly among {groups} channels",
            f"For {filters} on each channel, give {setting('filters', filters * groups)}.",
        )
    _require_groups(groups, filters, f"the {filters} filters", ConvError)
    return filters


def _require_groups(groups: int, total: int, what: str, error: type[ConvError]) -> None:
    if total % groups:
        divisors = [str(number) for number in range(1, min(total, 4096) + 1) if total % number == 0]
        raise error(f"{groups} groups do not divide {what}", f"Groups can be {', '.join(divisors)}.")


def conv_costs(
    geometry: WindowGeometry, images: int, channels: int, filters: int, groups: int, bias: bool, transposed: bool
) -> Costs:
    col_shape = geometry.col_shape(images, filters if transposed else channels)
    weights = filters * channels // groups * geometry.taps
    output = (images, filters, *(geometry.lengths if transposed else geometry.outputs))
    biases, macs = filters * bias, weights * col_shape[0]
    return Costs("conv", output, geometry, col_shape, weights + biases, macs, transposed, biases=biases)


def _divided(jump: int | Fraction, stride: int) -> Fraction:
    """A transposed layer's outputs lie between its inputs."""
    from fractions import Fraction

    return Fraction(jump, stride)


def receptive_fields(layers: Sequence[Costs], input_shape: Shape) -> Iterator[Shape | None]:
    """How many input cells along each axis one output of each layer can see. None behind an unknown operator."""
    rank = len(input_shape) - 2
    fields: list[list[int | Fraction]] = [[1] * rank]
    jumps: list[list[int | Fraction]] = [[1] * rank]
    shapes = [input_shape, *(layer.output for layer in layers)]
    is_known = [True]
    for layer in layers:
        numbers = layer.sources
        is_known.append(layer.is_computed and all(is_known[number] for number in numbers))
        field = [max(fields[number][index] for number in numbers) for index in range(rank)]
        jump = list(jumps[numbers[0]])
        for index, axis in enumerate(layer.geometry[:rank]):
            if layer.transposed:
                field[index] += (axis.span - 1) // axis.stride * jump[index]
                jump[index] = _divided(jump[index], axis.stride)
            else:
                field[index] += (axis.span - 1) * jump[index]
                jump[index] *= axis.stride
        if len(layer.output) == 2 or layer.kind == "mean":  # What has no axes left sees all that its input had.
            for index, length in enumerate(shapes[numbers[0]][2:][:rank]):
                field[index] += (length - 1) * jump[index]
        fields.append(field)
        jumps.append(jump)
        yield tuple(map(ceil, field)) if is_known[-1] else None

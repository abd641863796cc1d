"""A layer's output shape, parameters, multiply-adds and receptive field, worked out from shapes alone."""

from collections.abc import Iterator, Sequence
from math import gcd, prod
from typing import NamedTuple

from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Axis, Shape, WindowGeometry
from convcli.notation import counted

_MAX_PERIOD = 2**12  # A network that enlarges its input this many times has no known receptive field.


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


class Reach(NamedTuple):
    """The cells of the network's input that a tensor's cells depend on, along one axis.

    After a layer that enlarges its input, neighbouring cells may depend on different numbers of input cells. That
    pattern repeats, so one period of it is kept.
    """

    extents: Sequence[tuple[int, int] | None] = ((0, 0),)
    """For each cell of one period, the first and the last input cell. It is None if the cell depends on none."""
    jump: int = 1
    """How far the extents move from one period to the next. Usually it is the product of the strides so far."""
    formula: tuple[int, int, int] | None = None
    """The earlier field, the window and the earlier jump, if the field is `earlier + (window - 1) * jump`."""

    @property
    def field(self) -> int:
        """The receptive field of the cell that sees most."""
        return max((last - first + 1 for first, last in filter(None, self.extents)), default=0)

    def extent_of(self, cells: range) -> tuple[int, int] | None:
        """Find the first and the last input cell that any of these cells depends on."""
        period = len(self.extents)
        ends: list[int] = []
        for cell in (*cells[:period], *cells[-period:]):  # The cells in between only repeat these.
            periods, phase = divmod(cell, period)
            ends += (end + periods * self.jump for end in self.extents[phase] or ())
        return (min(ends), max(ends)) if ends else None


def receptive_fields(layers: Sequence[Costs], input_shape: Shape) -> Iterator[Shape | None]:
    """Yield each layer's receptive field: how many cells of the input one output sees, along each axis.

    The field is None if it is not known.
    """
    for axes in reaches(layers, input_shape):
        yield None if axes is None else tuple(reach.field for reach in axes)


def reaches(layers: Sequence[Costs], input_shape: Shape) -> list[list[Reach] | None]:
    """Work out each layer's `Reach` along each axis of the input.

    It is None from an unsupported operator onwards, and from a reshape or a transpose, which mix up the axes.
    """
    rank = len(input_shape) - 2
    shapes = [input_shape, *(layer.output for layer in layers)]
    by_tensor: list[list[Reach] | None] = [[Reach()] * rank]
    for layer in layers:
        sources = [(by_tensor[source], shapes[source]) for source in layer.sources]
        known = [(axes, shape) for axes, shape in sources if axes is not None]
        flattens = prod(layer.output[2:]) == 1 and layer.output[:1] == input_shape[:1]
        mixes_axes = layer.kind in ("reshape", "transpose") and not flattens
        if mixes_axes or not layer.is_computed or len(known) < len(sources):
            by_tensor.append(None)
            continue
        after = []
        for index in range(rank):
            reach, length = _merged([(axes[index], _length(shape, index)) for axes, shape in known])
            after.append(_reach_after(layer, index, reach, length))
        by_tensor.append(after if all(len(reach.extents) < _MAX_PERIOD for reach in after) else None)
    return by_tensor[1:]


def _length(shape: Shape, index: int) -> int:
    """The size of one spatial axis. A tensor that no longer has that axis counts as having one cell."""
    return shape[2 + index] if 2 + index < len(shape) else 1


def _merged(sources: Sequence[tuple[Reach, int]]) -> tuple[Reach, int]:
    """Combine the reaches of a layer's inputs, each with its length. The widest field counts.

    The jump is that of the longest input, because a shorter one is only broadcast.
    """
    reach, length = max(sources, key=lambda source: (source[1], source[0].field))
    extra = max(source.field for source, _ in sources) - reach.field
    extents = [extent and (extent[0], extent[1] + extra) for extent in reach.extents]
    return Reach(extents, reach.jump), length


def _reach_after(layer: Costs, index: int, reach: Reach, length: int) -> Reach:
    """Follow one axis through a layer, whose input has this `reach` and this `length`."""
    if index < len(layer.geometry):
        axis = layer.geometry[index]
        return _after_transposed(reach, axis) if layer.transposed else _after_window(reach, axis)
    outputs = _length(layer.output, index)
    if layer.kind == "upsample":  # It is a transposed layer whose kernel is as long as its stride.
        factor = outputs // length
        return _after_transposed(reach, Axis(outputs, factor, factor, 1, 0, 0, length))
    if outputs == 1:  # A flatten, a dense layer or a mean has one window, which covers all of its input.
        return _after_window(reach, Axis(length, length, 1, 1, 0, 0, 1))
    return reach


def _after_window(reach: Reach, axis: Axis) -> Reach:
    period = len(reach.extents)
    common = gcd(period, axis.stride)
    extents = [reach.extent_of(axis.window(output)) for output in range(period // common)]
    formula = (reach.field, axis.span, reach.jump) if period == 1 else None
    return Reach(extents, reach.jump * axis.stride // common, formula)


def _after_transposed(reach: Reach, axis: Axis) -> Reach:
    """An output depends on the cells for which `cell * stride + tap * dilation - before` is that output."""
    common = gcd(axis.stride, axis.dilation)
    tap_step, cell_step = axis.stride // common, axis.dilation // common
    extents: list[tuple[int, int] | None] = []
    for output in range(min(len(reach.extents) * axis.stride, _MAX_PERIOD)):
        offset, remainder = divmod(output + axis.before, common)
        first_tap = offset * pow(cell_step, -1, tap_step) % tap_step
        count = 0 if remainder else len(range(first_tap, axis.kernel, tap_step))
        last_cell = (offset - first_tap * cell_step) // tap_step
        extents.append(reach.extent_of(range(last_cell, last_cell - count * cell_step, -cell_step)))
    return Reach(extents, reach.jump)


def _require_groups(groups: int, total: int, what: str, error: type[ConvError]) -> None:
    if total % groups:
        divisors = [str(number) for number in range(1, min(total, 4096) + 1) if total % number == 0]
        raise error(f"{groups} groups do not divide {what}", f"Groups can be {', '.join(divisors)}.")

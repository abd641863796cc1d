"""From an input and descriptions of layers to a network. A layout comes from evidence, and never from a guess."""

from collections.abc import Callable, Sequence

import numpy as np

from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape
from convcli.inputs import Input
from convcli.layers.description import Description
from convcli.layers.numbers import magnitude
from convcli.layout import Layout, layout_name
from convcli.network import Network
from convcli.notation import counted, times

Outcomes = dict[Layout, Network | ConvError]


def bind(
    input: Input,
    descriptions: Sequence[Description] = (),
    numbered: bool = False,
    confirm: Callable[[Network], object] | None = None,
) -> Network:
    """`confirm` is further evidence: it raises a `MisfitError` for a network that cannot be the right one."""
    input = input._replace(magnitude=magnitude(input.array))
    outcomes: Outcomes = {}
    for layout in _layouts(input, descriptions):
        try:
            outcomes[layout] = network = Network(input, layout, descriptions, numbered)
            if confirm:
                confirm(network)
        except ConvError as error:
            outcomes[layout] = error
    layout, reason = _choose(input, outcomes) if len(outcomes) > 1 else (next(iter(outcomes)), "")
    if isinstance(chosen := outcomes[layout], ConvError):
        raise chosen
    chosen.layout_reason = reason
    return chosen


def bind_shape(shape: Shape, descriptions: Sequence[Description], channels_last: bool | None) -> Network:
    """For sizes and costs alone, so no weights are drawn. `shape` is (N, C, ...)."""
    weightless = [
        each._replace(kernel_initializer="zeros", normalize_kernel=False) if each.kind in ("conv", "dense") else each
        for each in descriptions
    ]
    layout = Layout(len(shape) - 2, bool(channels_last), len(shape))
    # Like a picture, these zeros say nothing about the order of the weights unless a layout is given.
    zeros = np.broadcast_to(np.float32(0), layout._replace(channels_last=True).own(shape))
    input = Input(zeros, None if channels_last is None else layout.name, is_picture=True)
    return Network(input, layout, weightless, numbered=True)


def _layouts(input: Input, descriptions: Sequence[Description]) -> list[Layout]:
    """The readings of the input that are worth trying, the most usual first."""
    shape, name = input.array.shape, input.layout and layout_name(input.layout)
    if input.is_picture:
        return [Layout.of_picture(name or "nhwc", shape)]
    if descriptions and descriptions[0].kind == "dense" and len(shape) in (1, 2):
        return [Layout(0, Layout.named(name or "nhwc", (1, 1)).channels_last, len(shape))]
    if name:
        usual = [Layout.named(name, shape)]
    else:
        names = ["channels_first", "channels_last"] if len(shape) > 2 else ["channels_last"]
        usual = [Layout.named(each, shape) for each in names]
    leaves_rank_open = name in (None, "nchw", "nhwc", "channels_first", "channels_last") and input.row_is_1d
    if leaves_rank_open and any(np.ndim(each.kernel) == 3 for each in descriptions):  # type: ignore[arg-type]
        if len(shape) == 3:
            return usual + [each._replace(rank=1) for each in usual]
        if shape[:-1] in ((), (1,)):
            return [*usual, Layout(1, False, len(shape))]
    return usual


def _choose(input: Input, outcomes: Outcomes) -> tuple[Layout, str]:
    shape, first = input.array.shape, next(iter(outcomes))
    fitting = [layout for layout, outcome in outcomes.items() if not isinstance(outcome, MisfitError)]
    if len(shape) < 3:
        return (fitting or [first])[0], ""
    if input.layout and layout_name(input.layout) in ("nchw", "nhwc"):
        return _as_named(input, outcomes, fitting), ""
    if len(fitting) == 1:
        return fitting[0], "the only one that fits"
    if not fitting and input.layout:
        return first, ""
    if all(layout.rank > 1 for layout in fitting):
        pictures = [layout for layout in outcomes if layout.rank > 1 and _looks_like_pictures(layout.engine(shape))]
        if len(pictures) == 1 and not any(_is_thin(outcomes[each]) for each in fitting if each != pictures[0]):
            return pictures[0], "the only one that looks like pictures"
    if not fitting:
        errors = {layout.name: error for layout, error in outcomes.items() if isinstance(error, ConvError)}
        reasons = "; ".join(f"as {name}, {error.message}" for name, error in errors.items())
        raise ConvError(f"shape {shape} fits in no {setting('layout')}: {reasons}", errors[first.name].remedy)
    if set(shape[1:]) == {1} and (len(shape) > 3 or shape[0] == 1):
        return fitting[0], "both are the same"
    raise _ambiguous(input, fitting)


def _as_named(input: Input, outcomes: Outcomes, fitting: list[Layout]) -> Layout:
    """The name of a 2-D layout settles that the window has two axes, unless it then has no room to slide down."""
    (flat, outcome), (line, _) = outcomes.items()
    if line in fitting and isinstance(outcome, MisfitError):
        raise ConvError(outcome.message, f"If this is a 1-D layer, give {setting('layout', line.name)}.")
    if line in fitting and isinstance(outcome, Network):
        plans = [layer.plan for layer in outcome.layers if np.ndim(layer.description.kernel) == 3]  # type: ignore[arg-type]
        if plans[0][0].kernel == plans[0][0].length:
            raise _ambiguous(input, fitting)
    return flat


def _looks_like_pictures(shape: tuple[int, ...]) -> bool:
    return shape[1] in (1, 3) and min(shape[2:]) >= 4


def _is_thin(outcome: Network | ConvError) -> bool:
    """Signals are often stored as pictures that are one cell high or wide, so their looks say nothing."""
    has_window = isinstance(outcome, Network) and any(layer.plan for layer in outcome.layers)
    return has_window and isinstance(outcome, Network) and min(outcome.x.shape[2:]) == 1


def _ambiguous(input: Input, layouts: list[Layout]) -> ConvError:
    shape, readings = input.array.shape, []
    names = [layout.axes if len({each.rank for each in layouts}) > 1 else layout.name for layout in layouts]
    for name, layout in zip(names, layouts, strict=True):
        images, channels, *sides = layout.engine(shape)
        many = f"{counted(images, 'signal')} with " if layout.rank == 1 else ""
        readings.append(f"{name} ({many}{counted(channels, 'channel')} of {times(sides)})")
    makers = {False: "PyTorch", True: "Keras"}
    choices = [
        setting("layout", name) + (f" ({makers[layout.channels_last]})" if name == layout.name else "")
        for name, layout in zip(names, layouts, strict=True)
    ]
    return ConvError(f"shape {shape} can be read as {' or '.join(readings)}", f"Say which with {' or '.join(choices)}.")

"""From an input and descriptions of layers to a network. A layout comes from evidence, and never from a guess."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape
from convcli.layers.dtypes import magnitude
from convcli.layers.quantizing import STORING
from convcli.layers.settings import QUANTIZING, Description
from convcli.layout import Layout, layout_name, window_rank
from convcli.network.inputs import Input
from convcli.network.network import Network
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
    try:
        outcomes = _outcomes(input, _layouts(input, descriptions), descriptions, numbered, confirm)
        layout, reason = _choose(input, outcomes, descriptions)
        if isinstance(chosen := outcomes[layout], ConvError):
            raise chosen
    except MisfitError as error:
        if not input.layout_origin:
            raise
        origin = f"The layout {input.layout} comes from {input.layout_origin}."
        raise MisfitError(error.message, f"{error.remedy} {origin}".strip()) from None
    chosen.layout_reason = reason or (input.layout_origin and f"from {input.layout_origin}")
    return chosen


def bind_shape(shape: Shape, descriptions: Sequence[Description], channels_last: bool | None) -> Network:
    """For sizes and costs alone, so no weights are drawn. `shape` is (N, C, ...)."""
    weightless = [
        each.replace(kernel_initializer="zeros", normalize_kernel=False) if each.kind in ("conv", "dense") else each
        for each in descriptions
    ]
    # These change no size, and some of them would need integers.
    unset: dict[str, Any] = dict.fromkeys(QUANTIZING | STORING)
    weightless = [each.replace(**unset) for each in weightless]
    layout = Layout(len(shape) - 2, bool(channels_last), len(shape))
    # Like a picture, these zeros say nothing about the order of the weights unless a layout is given.
    zeros = np.broadcast_to(np.float32(0), layout._replace(channels_last=True).to_user_axes(shape))
    input = Input(zeros, None if channels_last is None else layout.name, is_picture=True)
    return Network(input, layout, weightless, numbered=True)


def _layouts(input: Input, descriptions: Sequence[Description]) -> list[Layout]:
    """The readings of the input that are worth trying."""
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


def _outcomes(
    input: Input,
    layouts: list[Layout],
    descriptions: Sequence[Description],
    numbered: bool = False,
    confirm: Callable[[Network], object] | None = None,
) -> Outcomes:
    outcomes: Outcomes = {}
    for layout in layouts:
        try:
            outcomes[layout] = network = Network(input, layout, descriptions, numbered)
            if confirm:
                confirm(network)
        except ConvError as error:
            outcomes[layout] = error
    return outcomes


def _choose(input: Input, outcomes: Outcomes, descriptions: Sequence[Description]) -> tuple[Layout, str]:
    """The first rule that names a layout decides. Its reason is for the summary."""
    rules = [
        (_the_only_reading, ""),
        (_a_row_as_a_matrix, ""),
        (_as_named, ""),
        (_the_only_fit, "the only one that fits"),
        (_like_pictures, "the only one that looks like pictures"),
        (_all_the_same, "both are the same"),
    ]
    for rule, reason in rules:
        if layout := rule(input, outcomes):
            return layout, reason
    error = _ambiguous(input, fitting) if (fitting := _fitting(outcomes)) else _nothing_fits(input, outcomes)
    raise type(error)(error.message, f"{error.remedy} {_signals_hint(input, outcomes, descriptions)}".strip())


def _fitting(outcomes: Outcomes) -> list[Layout]:
    return [layout for layout, outcome in outcomes.items() if not isinstance(outcome, MisfitError)]


def _most_usual(layouts: Iterable[Layout]) -> Layout:
    return max(layouts, key=lambda layout: (layout.rank, not layout.channels_last))


def _the_only_reading(input: Input, outcomes: Outcomes) -> Layout | None:
    return _most_usual(outcomes) if len(outcomes) == 1 else None


def _a_row_as_a_matrix(input: Input, outcomes: Outcomes) -> Layout | None:
    """Unless its weights only fit it as a signal."""
    return _most_usual(_fitting(outcomes) or outcomes) if input.array.ndim < 3 else None


def _as_named(input: Input, outcomes: Outcomes) -> Layout | None:
    """The name of a 2-D layout settles that the window has two axes, unless it then has no room to slide down."""
    if not input.layout:
        return None
    line, flat = sorted(outcomes, key=lambda layout: layout.rank)
    outcome, fitting = outcomes[flat], _fitting(outcomes)
    if line not in fitting:
        return flat
    if window_rank(layout_name(input.layout)) is None:
        return None
    if isinstance(outcome, MisfitError):
        raise MisfitError(outcome.message, f"If this is a 1-D layer, give {setting('layout', line.name)}.")
    if isinstance(outcome, Network):
        geometries = [layer.geometry for layer in outcome.layers if np.ndim(layer.description.kernel) == 3]  # type: ignore[arg-type]
        if geometries[0][0].kernel == geometries[0][0].length:
            raise _ambiguous(input, fitting)
    return flat


def _the_only_fit(input: Input, outcomes: Outcomes) -> Layout | None:
    return fitting[0] if len(fitting := _fitting(outcomes)) == 1 else None


def _like_pictures(input: Input, outcomes: Outcomes) -> Layout | None:
    pictures = [each for each in outcomes if each.rank > 1 and _looks_like_pictures(each.engine(input.array.shape))]
    has_rival = any(each.rank == 1 or _is_thin(outcomes[each]) for each in _fitting(outcomes) if each not in pictures)
    return pictures[0] if len(pictures) == 1 and not has_rival else None


def _all_the_same(input: Input, outcomes: Outcomes) -> Layout | None:
    shape, fitting = input.array.shape, _fitting(outcomes)
    is_one_cell_each = set(shape[1:]) == {1} and (len(shape) > 3 or shape[0] == 1)
    return _most_usual(fitting) if fitting and is_one_cell_each else None


def _looks_like_pictures(shape: tuple[int, ...]) -> bool:
    return shape[1] in (1, 3) and min(shape[2:]) >= 4


def _is_thin(outcome: Network | ConvError) -> bool:
    """Signals are often stored as pictures that are one cell high or wide, so their looks say nothing."""
    has_window = isinstance(outcome, Network) and any(layer.geometry for layer in outcome.layers)
    return has_window and isinstance(outcome, Network) and min(outcome.x.shape[2:]) == 1


def _signals_hint(input: Input, outcomes: Outcomes, descriptions: Sequence[Description]) -> str:
    """Three axes are tried as signals only under 1-D weights, but other windows may be meant so too."""
    if input.array.ndim != 3 or any(layout.rank == 1 for layout in outcomes):
        return ""
    lines = _outcomes(input, [layout._replace(rank=1) for layout in outcomes], descriptions)
    choices = [setting("layout", layout.name) for layout in _fitting(lines)]
    return f"For a batch of 1-D signals, give {' or '.join(choices)}." if choices else ""


def _nothing_fits(input: Input, outcomes: Outcomes) -> ConvError:
    errors = {layout: error for layout, error in outcomes.items() if isinstance(error, ConvError)}
    reasons = "; ".join(f"as {layout.name}, {error.message}" for layout, error in errors.items())
    message = f"shape {input.array.shape} fits in no {setting('layout')}: {reasons}"
    return ConvError(message, errors[_most_usual(errors)].remedy)


def _ambiguous(input: Input, layouts: list[Layout]) -> ConvError:
    shape, readings = input.array.shape, []
    names = [layout.axes if len({each.rank for each in layouts}) > 1 else layout.name for layout in layouts]
    for name, layout in zip(names, layouts, strict=True):
        images, channels, *sides = layout.engine(shape)
        many = f"{counted(images, 'signal')} with " if layout.rank == 1 else ""
        readings.append(f"{name} ({many}{counted(channels, 'channel')} of {times(sides)})")
    if len({reading.partition(" ")[2] for reading in readings}) == 1:
        brackets = {False: "outer", True: "innermost"}
        readings = [
            f"{each[:-1]}, in the {brackets[layout.channels_last]} brackets)"
            for each, layout in zip(readings, layouts, strict=True)
        ]
    makers = {False: "PyTorch", True: "Keras"}
    choices = [
        setting("layout", name) + (f" ({makers[layout.channels_last]})" if name == layout.name else "")
        for name, layout in zip(names, layouts, strict=True)
    ]
    return ConvError(f"shape {shape} can be read as {' or '.join(readings)}", f"Say which with {' or '.join(choices)}.")

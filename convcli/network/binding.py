"""Binding descriptions of layers to an input, which gives a network. The main task is to find the input's layout.

Every layout that is worth trying is bound, and then rules choose among the outcomes. If the evidence does not decide,
that is an error: a layout is never guessed.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape
from convcli.layers.dtypes import magnitude
from convcli.layers.quantizing import STORAGE_SETTINGS
from convcli.layers.settings import QUANTIZING, Description
from convcli.layout import Layout, layout_name, window_rank
from convcli.network.inputs import Input
from convcli.network.network import Network
from convcli.notation import counted, times

Outcomes = dict[Layout, Network | ConvError]
"""For each layout that was tried, the network or the error that it gave."""


def bind(
    input: Input,
    descriptions: Sequence[Description] = (),
    numbered: bool = False,
    confirm: Callable[[Network], object] | None = None,
) -> Network:
    """Bind the layers to the input, in the layout that the evidence points to.

    If `numbered`, an error names its layer. `confirm` is further evidence: it raises a `MisfitError` for a network that
    cannot be the right one.
    """
    input = input.with_missing_counted()._replace(magnitude=magnitude(input.array))
    if descriptions:
        input.require_rule_for_no_data()
    try:
        outcomes = _try_layouts(input, _candidate_layouts(input, descriptions), descriptions, numbered, confirm)
        layout, reason = _choose(input, outcomes, descriptions)
        chosen = outcomes[layout]
        if isinstance(chosen, ConvError):
            raise chosen
    except MisfitError as error:
        if not input.layout_origin:
            raise
        origin = f"The layout {input.layout} comes from {input.layout_origin}."
        raise MisfitError(error.message, f"{error.remedy} {origin}".strip()) from None
    if not reason and input.layout_origin:
        reason = f"from {input.layout_origin}"
    chosen.layout_reason = reason
    return chosen


def bind_shape(shape: Shape, descriptions: Sequence[Description], channels_last: bool | None) -> Network:
    """Bind layers to an input of shape (N, C, ...) for their sizes and costs alone, so no weights are drawn."""
    # These settings change no size, and some of them would need an input of integers.
    unset: dict[str, Any] = dict.fromkeys(QUANTIZING | STORAGE_SETTINGS)
    weightless = []
    for description in descriptions:
        if description.kind in ("conv", "dense"):
            weightless.append(description.replace(kernel_initializer="zeros", normalize_kernel=False, **unset))
        else:
            weightless.append(description.replace(**unset))
    layout = Layout(len(shape) - 2, bool(channels_last), len(shape))
    # Like a picture, these zeros say nothing about the order of the weights unless a layout is given.
    zeros = np.broadcast_to(np.float32(0), layout._replace(channels_last=True).to_user_axes(shape))
    input = Input(zeros, None if channels_last is None else layout.name, is_picture=True)
    return Network(input, layout, weightless, numbered=True)


def _candidate_layouts(input: Input, descriptions: Sequence[Description]) -> list[Layout]:
    """Return the layouts of the input that are worth trying."""
    shape = input.array.shape
    name = layout_name(input.layout) if input.layout else input.layout
    if input.is_picture:
        return [Layout.of_picture(name or "nhwc", shape)]
    if descriptions and descriptions[0].kind == "dense" and len(shape) in (1, 2):
        channels_last = Layout.named(name or "nhwc", (1, 1)).channels_last
        return [Layout(0, channels_last, len(shape))]

    if name:
        names = [name]
    elif len(shape) > 2:
        names = ["channels_first", "channels_last"]
    else:
        names = ["channels_last"]
    layouts = [Layout.named(candidate, shape) for candidate in names]

    # Weights with three axes may be one 2-D filter over several channels, or the filters of a 1-D layer.
    may_be_1d = name in (None, "nchw", "nhwc", "channels_first", "channels_last") and input.row_is_1d
    if may_be_1d and any(map(_has_three_axis_weights, descriptions)):
        if len(shape) == 3:
            return layouts + [layout._replace(rank=1) for layout in layouts]
        is_one_row = shape[:-1] in ((), (1,))
        if is_one_row:
            return [*layouts, Layout(1, False, len(shape))]
    return layouts


def _has_three_axis_weights(description: Description) -> bool:
    return description.kernel is not None and description.kernel.ndim == 3


def _try_layouts(
    input: Input,
    layouts: list[Layout],
    descriptions: Sequence[Description],
    numbered: bool = False,
    confirm: Callable[[Network], object] | None = None,
) -> Outcomes:
    outcomes: Outcomes = {}
    for layout in layouts:
        try:
            network = Network(input, layout, descriptions, numbered)
            if confirm:
                confirm(network)
            outcomes[layout] = network
        except ConvError as error:
            outcomes[layout] = error
    return outcomes


def _choose(input: Input, outcomes: Outcomes, descriptions: Sequence[Description]) -> tuple[Layout, str]:
    """Return the layout from the first rule that names one, and that rule's reason for the summary."""
    rules = [
        (_the_only_candidate, ""),
        (_a_row_as_a_matrix, ""),
        (_as_named, ""),
        (_the_only_fit, "the only layout that fits"),
        (_like_pictures, "guessed from the shape"),
        (_all_the_same, "both layouts give the same result"),
    ]
    for rule, reason in rules:
        if layout := rule(input, outcomes):
            return layout, reason
    fitting = _fitting_layouts(outcomes)
    error = _ambiguity_error(input, fitting) if fitting else _nothing_fits_error(input, outcomes)
    raise type(error)(error.message, f"{error.remedy} {_signals_hint(input, outcomes, descriptions)}".strip())


def _fitting_layouts(outcomes: Outcomes) -> list[Layout]:
    """Return the layouts in which the shapes fit. An error of another kind is no evidence against a layout."""
    return [layout for layout, outcome in outcomes.items() if not isinstance(outcome, MisfitError)]


def _most_usual(layouts: Iterable[Layout]) -> Layout:
    """Prefer the layout with the most spatial axes, and then the one with its channels first."""
    return max(layouts, key=lambda layout: (layout.rank, not layout.channels_last))


# The rules. Each returns a layout, or None to leave the choice to the next rule.


def _the_only_candidate(input: Input, outcomes: Outcomes) -> Layout | None:
    return _most_usual(outcomes) if len(outcomes) == 1 else None


def _a_row_as_a_matrix(input: Input, outcomes: Outcomes) -> Layout | None:
    """An array with one or two axes is a matrix, unless the weights fit it only as a 1-D signal."""
    return _most_usual(_fitting_layouts(outcomes) or outcomes) if input.array.ndim < 3 else None


def _as_named(input: Input, outcomes: Outcomes) -> Layout | None:
    """The name of a 2-D layout settles that the window has two axes, unless it then has no room to slide down."""
    if not input.layout:
        return None
    layout_1d, layout_2d = sorted(outcomes, key=lambda layout: layout.rank)
    fitting = _fitting_layouts(outcomes)
    if layout_1d not in fitting:
        return layout_2d
    if window_rank(layout_name(input.layout)) is None:
        return None
    outcome = outcomes[layout_2d]
    if isinstance(outcome, MisfitError):
        raise MisfitError(outcome.message, f"If this is a 1-D layer, give {setting('layout', layout_1d.name)}.")
    if isinstance(outcome, Network):
        layer = next(layer for layer in outcome.layers if _has_three_axis_weights(layer.description))
        vertical = layer.geometry[0]
        if vertical.kernel == vertical.length:
            raise _ambiguity_error(input, fitting)
    return layout_2d


def _the_only_fit(input: Input, outcomes: Outcomes) -> Layout | None:
    fitting = _fitting_layouts(outcomes)
    return fitting[0] if len(fitting) == 1 else None


def _like_pictures(input: Input, outcomes: Outcomes) -> Layout | None:
    """Take the one layout in which the input looks like pictures, unless another would make it signals."""
    shape = input.array.shape
    pictures = [layout for layout in outcomes if layout.rank > 1 and _looks_like_pictures(layout.engine(shape))]
    others = [layout for layout in _fitting_layouts(outcomes) if layout not in pictures]
    may_be_signals = any(layout.rank == 1 or _is_thin(outcomes[layout]) for layout in others)
    return pictures[0] if len(pictures) == 1 and not may_be_signals else None


def _all_the_same(input: Input, outcomes: Outcomes) -> Layout | None:
    """If each image is a single value, the layout makes no difference."""
    shape = input.array.shape
    fitting = _fitting_layouts(outcomes)
    is_one_cell_each = set(shape[1:]) == {1} and (len(shape) > 3 or shape[0] == 1)
    return _most_usual(fitting) if fitting and is_one_cell_each else None


def _looks_like_pictures(shape: Shape) -> bool:
    _, channels, *sides = shape
    return channels in (1, 3) and min(sides) >= 4


def _is_thin(outcome: Network | ConvError) -> bool:
    """Tell whether a window slides over an input that is one cell high or wide, which is how signals are often held."""
    if not isinstance(outcome, Network):
        return False
    has_window = any(layer.geometry for layer in outcome.layers)
    return has_window and min(outcome.x.shape[2:]) == 1


# The errors.


def _signals_hint(input: Input, outcomes: Outcomes, descriptions: Sequence[Description]) -> str:
    """Suggest the 1-D layouts that fit an array with three axes, unless they have been tried already.

    They are tried only with 1-D weights, but a layer with another window may be meant for signals too.
    """
    if input.array.ndim != 3 or any(layout.rank == 1 for layout in outcomes):
        return ""
    outcomes_1d = _try_layouts(input, [layout._replace(rank=1) for layout in outcomes], descriptions)
    choices = [setting("layout", layout.name) for layout in _fitting_layouts(outcomes_1d)]
    return f"For a batch of 1-D signals, give {' or '.join(choices)}." if choices else ""


def _nothing_fits_error(input: Input, outcomes: Outcomes) -> ConvError:
    errors = {layout: error for layout, error in outcomes.items() if isinstance(error, ConvError)}
    reasons = "; ".join(f"as {layout.name}, {error.message}" for layout, error in errors.items())
    message = f"the input of shape {input.array.shape} does not fit with any {setting('layout')}: {reasons}"
    return ConvError(message, errors[_most_usual(errors)].remedy)


def _ambiguity_error(input: Input, layouts: list[Layout]) -> ConvError:
    """Return the error that asks the user to choose among `layouts`, saying what each would make of the input."""
    shape = input.array.shape
    ranks_differ = len({layout.rank for layout in layouts}) > 1
    meanings = [_describe_input(layout, shape) for layout in layouts]
    meanings_are_alike = len(set(meanings)) == 1
    interpretations = []
    choices = []
    for layout, meaning in zip(layouts, meanings, strict=True):
        name = layout.axes if ranks_differ else layout.name
        if meanings_are_alike:
            brackets = "innermost" if layout.channels_last else "outer"
            interpretations.append(f"{name} ({meaning}, in the {brackets} brackets)")
        else:
            interpretations.append(f"{name} ({meaning})")
        choice = setting("layout", name)
        if name == layout.name:
            choice += " (Keras)" if layout.channels_last else " (PyTorch)"
        choices.append(choice)
    message = f"the input of shape {shape} can be read as {' or '.join(interpretations)}"
    return ConvError(message, f"To choose one, add {' or '.join(choices)}.")


def _describe_input(layout: Layout, shape: Shape) -> str:
    """Say what an array of this shape holds in this layout, such as "3 channels of 8x8"."""
    images, channels, *sides = layout.engine(shape)
    signals = f"{counted(images, 'signal')} with " if layout.rank == 1 else ""
    return f"{signals}{counted(channels, 'channel')} of {times(sides)}"

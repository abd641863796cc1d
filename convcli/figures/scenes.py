"""Which figure a layer gets, and which part of the layer it shows."""

import numpy as np

from convcli.errors import ConvError, setting
from convcli.explain.excerpt import Excerpt, Focus, weight_in_focus
from convcli.explain.matrices import has_random_weights
from convcli.explain.worked_sum import parse_index
from convcli.figures import forward, gradients, pooling_gradient
from convcli.figures.description import BoxKey, Figure
from convcli.figures.exercises import as_exercise
from convcli.figures.legend import with_meanings
from convcli.figures.panels import Panels
from convcli.figures.thumbnails import thumbnails_of
from convcli.geometry import WindowGeometry
from convcli.layers.conv import weights_of
from convcli.layers.layer import Layer
from convcli.network.network import Backward, Network
from convcli.notation import counted, describe_border, describe_window, times

_GRADIENTS = {"dx": "dx", "dw": "dW", "db": "db"}


@np.errstate(all="ignore")
def figure_of(
    network: Network,
    backward: Backward | None = None,
    explain: str | None = None,
    bare: bool = False,
    with_col: bool = True,
    blank: bool = False,
) -> Figure:
    """Make the figure of a network's only layer.

    It shows the backward pass if there is one, unless `explain` asks for an output. A `bare` figure has no numbers,
    and a `blank` one has no results.
    """
    (layer,) = network.layers
    if layer.reduction.operation != "dot" and not layer.reduction.is_pooling:
        message = "this filter combines two kernels to find edges, but a figure can show only one kernel"
        raise ConvError(message, f"Draw one of them, for example with {setting('kernel', 'sobel-x')}.")
    focus = Focus()
    explained_key = None
    if explain is not None:
        typed_stage, _, index = explain.rpartition(":")
        stage = _GRADIENTS.get(typed_stage.strip().lower().removeprefix("1."), "output")
        focus, explained_key = _focus(network, layer, stage, index)
        if stage == "output":
            backward = None

    excerpt = Excerpt(layer, focus, starts_in_the_middle=network.input.is_picture and not bare)
    figure = _untitled_figure(Panels(network, excerpt, bare), backward)
    if explained_key is not None:
        figure = figure._replace(explained=explained_key, still=figure.answers[explained_key])
    if blank:
        figure = as_exercise(figure, excerpt, bool(backward))
    equations = with_meanings(figure.equations if with_col else figure.equations[:-1], excerpt, bool(backward))
    left_out = _left_out_notes(excerpt)
    notes = [_window_note(excerpt), *left_out]
    if not bare and has_random_weights(layer):
        notes.append("the weights are random")
    return figure._replace(
        title=f"{_title(layer)}, backward" if backward else _title(layer),
        note="; ".join(notes),
        equations=equations,
        thumbnails=[] if bare else thumbnails_of(network, excerpt, with_output=not (backward or blank)),
        is_partial=bool(left_out) or not excerpt.is_uncut,
    )


def _untitled_figure(panels: Panels, backward: Backward | None) -> Figure:
    layer = panels.excerpt.layer
    is_transposed = layer.description.transposed
    if not backward:
        return forward.transposed_figure(panels) if is_transposed else forward.sliding_figure(panels)
    if layer.reduction.is_pooling:
        draw = pooling_gradient.of_pooling
    elif is_transposed:
        draw = gradients.of_transposed
    else:
        draw = gradients.of_convolution
    return draw(panels, backward.tensors[-1], backward.layers[0])


def _focus(network: Network, layer: Layer, stage: str, index_text: str) -> tuple[Focus, BoxKey]:
    """Find what must be shown to explain one value, and the key of that value's box."""
    is_transposed = layer.description.transposed
    if stage == "dW":
        focus = weight_in_focus(layer, parse_index(index_text, weights_of(layer).values.shape, stage))
        return focus, (stage, focus.filter or 0, focus.channel or 0, *(focus.tap or ()))
    if stage == "db":
        (channel,) = parse_index(index_text, layer.output.shape[1:2], stage)
        focus = Focus(channel=channel) if is_transposed else Focus(filter=channel)
        return focus, (stage, channel)

    layout = network.layout if stage == "dx" else network.output_layout
    shape = network.input_shape if stage == "dx" else network.output_shape
    image, channel, *place = layout.engine(parse_index(index_text, shape, stage), missing=0)
    stage_of_positions = "dx" if is_transposed else "output"  # The window slides over the other one.
    if stage == stage_of_positions:
        focus = Focus(image, filter=channel, position=tuple(place))
    else:
        focus = Focus(image, channel=channel, cell=tuple(place))
    return focus, (stage, channel, *place)


def _title(layer: Layer) -> str:
    if layer.reduction.is_pooling:
        return f"{layer.reduction.operation.capitalize()} pooling"
    return "Transposed convolution" if layer.description.transposed else "Convolution"


def _window_note(excerpt: Excerpt) -> str:
    layer = excerpt.layer
    geometry = WindowGeometry(excerpt.geometry[1:]) if excerpt.is_row else excerpt.geometry
    note = f"window {times(geometry.size)}, {describe_window(geometry)}"
    if any(geometry.pad):
        note += describe_border(layer.padding.mode, layer.padding.value)
        if layer.description.transposed:
            note += ", which is cut off the output"
        elif not layer.padding.counts:
            note += ", which is ignored"
    return note


def _left_out_notes(excerpt: Excerpt) -> list[str]:
    """Say which images, channels and filters are shown, unless all of them are."""
    layer = excerpt.layer
    images, channels = layer.input.shape[:2]
    filters = layer.output.shape[1]
    if layer.description.transposed:
        shown_channels, shown_filters = excerpt.filters, excerpt.channels
    else:
        shown_channels, shown_filters = excerpt.channels, excerpt.filters

    parts = []
    if images > 1:
        parts.append(f"image {excerpt.image} of {images:,}")
    if len(shown_channels) < channels:
        if len(shown_channels) == 1:
            parts.append(f"channel {shown_channels[0]} of {channels:,}")
        else:
            parts.append(f"{len(shown_channels)} of {counted(channels, 'channel')}")
    is_per_channel = len(excerpt.group_filters) == len(excerpt.group_channels) == 1
    if not is_per_channel and len(shown_filters) < filters:
        parts.append(f"{len(shown_filters)} of {counted(filters, 'filter')}")
    return [f"showing {', '.join(parts)}"] if parts else []

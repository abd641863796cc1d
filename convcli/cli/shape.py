"""The command `shape`. It has its own module, so that it starts without the other commands and without NumPy."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from convcli import notation
from convcli.cli.groups import option, switch
from convcli.cli.options import (
    FigureOptions,
    FilterAndWindowFlags,
    JsonOption,
    LayerFileOption,
    LayerOption,
    LayoutOption,
    ModelOptions,
    UseBiasOption,
    default_layout,
)
from convcli.costs import Costs, conv_costs, count_filters, count_groups
from convcli.display import shapes
from convcli.display.document import Section
from convcli.display.terminal import show, show_json
from convcli.errors import ConvError
from convcli.geometry import Shape
from convcli.layers.settings import Description
from convcli.layout import is_channels_last, layout_name

if TYPE_CHECKING:
    from convcli.cli.building import Builder
    from convcli.cli.layer_lines import LayerLine
    from convcli.network.network import Network


@dataclass(eq=False, repr=False)
class SizeOptions:
    """The sizes of the input and of the filter."""

    h: Annotated[int | None, option("", "--h --H", "H", "The height of the input.", min=1)] = None
    w: Annotated[
        int | None,
        option(
            "",
            "--w --W",
            "W",
            "The width of the input, if it differs from --h. With --w and no --h, the input is 1-D.",
            min=1,
        ),
    ] = None
    d: Annotated[int | None, option("", "--d --D", "D", "The depth of the input, for a 3-D convolution.", min=1)] = None
    c: Annotated[int, option("", "--c --C", "C", "The number of input channels. A colour picture has 3.", min=1)] = 1
    n: Annotated[int, option("", "--n --N", "N", "The number of images in the batch.", min=1)] = 1
    fh: Annotated[int | None, option("", "--fh --FH", "FH", "The height of the filter.", min=1)] = None
    fw: Annotated[
        int | None, option("", "--fw --FW", "FW", "The width of the filter, if it differs from --fh.", min=1)
    ] = None
    fd: Annotated[
        int | None, option("", "--fd --FD", "FD", "The depth of the filter, if it differs from --fh.", min=1)
    ] = None


def shape(
    sizes: SizeOptions,
    settings: FilterAndWindowFlags,
    model: ModelOptions,
    figure: FigureOptions,
    use_bias: UseBiasOption = True,
    layer: LayerOption = None,
    layer_file: LayerFileOption = None,
    layout: LayoutOption = None,
    plain: Annotated[bool, switch("", "plain", "Print only the output size, such as: 3 3")] = False,
    json: JsonOption = False,
) -> None:
    """Compute the output size and the cost of a layer or a network. No data is needed. You can type the letters of
    the formula in upper or lower case: --S is --stride, --P is --pad, and --FN is --filters.

    convcli shape --h 4 --fh 2 --stride 1
    convcli shape --H 224 --C 3 --FH 7 --FN 64 --S 2 --P 3
    convcli shape --h 5 --fh 3 --stride 2 --pad 1 --figure window.gif
    convcli shape --h 28 --layer-file samples/lenet.txt --figure lenet.png
    convcli shape --model samples/models/tiny.tflite
    """
    is_network = bool(layer or layer_file)
    model.require_one_source(is_network)
    if (is_network or model.model) and any([sizes.fh, sizes.fw, sizes.fd, *settings.values()]):
        raise ConvError(
            "flags such as --fh, --stride and --filters describe one layer, but you gave a network",
            "Put them inside each --layer, as in: --layer 'conv --size 3 --stride 2 --filters 8'",
        )
    _check_figure(figure, is_network or model.model is not None)
    figure.check(json or plain)
    if model.model is not None:
        layers, descriptions, input_shape, channels_last = _model_costs(model, sizes)
        _print(layers, input_shape, channels_last, is_network=True, plain=plain, json=json)
        if figure.wanted:
            from convcli.cli.jobs.figures import show_network

            outline = shapes.NetworkOutline(layers, descriptions, input_shape, channels_last)
            show_network(outline, figure, [Path(model.model)], quiet=plain or json)
        return
    input_shape = (sizes.n, sizes.c, *_input_sides(sizes, may_be_empty=is_network and sizes.c > 1))
    rank = len(input_shape) - 2
    if layout:
        channels_last = is_channels_last(layout_name(layout), rank)
    else:
        layout = default_layout()  # The sizes give the rank, so it only says where the channels go.
        channels_last = layout is not None and is_channels_last(layout)
    notes: list[tuple[str, str]] = []
    if is_network:
        network, builder = _bound_network(layer_file, layer or [], input_shape, layout, channels_last)
        layers = notation.up_to(network.costs, model.until)
        notes = builder.notes
    else:
        description = Description("conv", **settings)
        layers = [_layer_costs(_filter_size(sizes, description, rank), description, use_bias, input_shape)]
    if notes and not (plain or json):
        show([Section(facts=notes, verbatim=[""])], sys.stdout)
    _print(layers, input_shape, channels_last, is_network, plain, json)
    if figure.wanted and is_network:
        from convcli.cli.jobs.figures import show_network

        outline = shapes.NetworkOutline(layers, network.descriptions[: len(layers)], input_shape, channels_last)
        sources = [Path(layer_file) if layer_file else None, *builder.watch.files]
        show_network(outline, figure, sources, quiet=plain or json)
    elif figure.wanted:
        from convcli.cli.jobs.figures import show_geometry

        show_geometry(layers[0], input_shape, settings, figure, quiet=plain or json)


def _check_figure(figure: FigureOptions, is_network: bool) -> None:
    """Refuse the flags that this kind of figure cannot use."""
    if is_network and (figure.play or figure.delay is not None):
        flag = "--play" if figure.play else "--delay"
        raise ConvError(f"{flag} is for an animation, but the figure of a network does not move", f"Remove {flag}.")
    if figure.blank and not is_network:
        raise ConvError(
            "this figure shows only where the window goes, so --blank has no results to leave out",
            "For an exercise on sizes, give the layer as a network: --layer 'conv --size 3 --stride 2'",
        )


def _model_costs(
    options: ModelOptions, sizes: SizeOptions
) -> tuple[list[Costs], list[Description | None], Shape, bool]:
    """Return the costs and descriptions of a model's layers, the shape of its input, and whether channels are last."""
    from convcli.cli.jobs.listing import read_model_layers
    from convcli.models import ModelFile

    sides = _input_sides(sizes, may_be_empty=True)
    model = ModelFile(options.model or "")
    contents, input_shape = read_model_layers(model, sizes.n, sides, options.runtime, options.until)
    descriptions = [layer.description for layer in contents.layers]
    return [layer.costs for layer in contents.layers], descriptions, input_shape, model.layout.channels_last


def _print(
    layers: list[Costs], input_shape: Shape, channels_last: bool, is_network: bool, plain: bool, json: bool
) -> None:
    if json:
        show_json(shapes.shape_facts(layers, input_shape, channels_last), sys.stdout)
    elif plain:
        sizes = layers[-1].output[2:] or layers[-1].output[1:]
        if not (sizes and all(sizes)):
            refusal = next(costs.refusal for costs in layers if costs.refusal)
            raise ConvError(f"the output size is not known, because {refusal}", "Remove --plain to see the layers.")
        print(*sizes)
    elif is_network:
        show(shapes.network_sections(layers, input_shape, channels_last), sys.stdout)
    else:
        show(shapes.formula_sections(layers[0], input_shape, channels_last), sys.stdout)


def _input_sides(sizes: SizeOptions, may_be_empty: bool) -> Shape:
    """Return the input's (D, H, W), (H, W) or (W,). If `may_be_empty`, it may have none of these axes."""
    if sizes.h is not None:
        plane = (sizes.h, sizes.w or sizes.h)
        return (sizes.d, *plane) if sizes.d else plane
    if sizes.d or sizes.fh or not (sizes.w or may_be_empty):
        raise ConvError("shape needs the height of the input", "Add --h. For an input of 28x28, add --h 28.")
    return (sizes.w,) if sizes.w else ()


def _filter_size(sizes: SizeOptions, layer: Description, rank: int) -> Shape:
    if "size" in layer.given:
        if sizes.fh or sizes.fw or sizes.fd:
            raise ConvError("you gave the size of the filter twice", "Use either --size, or --fh, --fw and --fd.")
        return notation.per_axis(layer.given["size"], "size", rank)
    if sizes.fd and rank < 3:
        raise ConvError("--fd is the depth of the filter, but the input has no depth", "Add --d, or remove --fd.")
    default = sizes.fh if rank > 1 else sizes.fw
    if default is None:
        side, flag = ("height", "--fh") if rank > 1 else ("width", "--fw")
        raise ConvError(
            f"shape needs the {side} of the filter",
            f"Add {flag}, such as {flag} 3. For a network, use --layer or --layer-file.",
        )
    return (sizes.fd or default, default, sizes.fw or default)[-rank:]


def _layer_costs(size: Shape, layer: Description, use_bias: bool, input_shape: Shape) -> Costs:
    images, channels, *lengths = input_shape
    groups = count_groups(channels, layer.groups, layer.depthwise)
    filters = count_filters(layer.filters, groups, layer.depthwise)
    if layer.transposed:
        notation.check_border(layer.pad_mode, layer.pad_value, transposed=True)
    elif any(layer.output_padding):
        raise ConvError("--output-padding only works in a transposed convolution", "Add --transposed.")
    window = notation.window(len(size), layer.stride or 1, layer.pad, layer.dilation, layer.output_padding)
    bind = window.bind_transposed if layer.transposed else window.bind
    geometry = bind(tuple(lengths), size)
    return conv_costs(geometry, images, channels, filters, groups, use_bias, layer.transposed)


def _bound_network(
    layer_file: str | None, layers: list[str], shape: Shape, layout: str | None, channels_last: bool
) -> tuple[Network, Builder]:
    """Bind the layers to the input's shape. Also return the builder, which knows the files that were read."""
    from convcli.cli.building import Builder, looks_like_a_size
    from convcli.cli.layer_lines import read_layers
    from convcli.network.binding import bind_shape

    lines = [_with_default_filters(line) for line in read_layers(layer_file, layers)]
    for number, line in enumerate(lines, 1):
        kernel = line.settings.get("kernel", "").strip()
        # A layer file may have been written for `run`, where such a kernel works, so it only gets a note.
        if looks_like_a_size(kernel) and not line.is_from_file:
            size_flag = "--units" if line.kind == "dense" else "--size"
            message = f"layer {number}: --kernel {kernel} is one weight, not a size"
            raise ConvError(message, f"To give a size, write {size_flag} {kernel}.")
    builder = Builder()
    descriptions = builder.descriptions(lines, numbered=True)
    return bind_shape(shape, descriptions, channels_last if layout else None), builder


def _with_default_filters(line: LayerLine) -> LayerLine:
    """Give one filter to a conv layer that has only a size, as a layer that is described by --fh has."""
    if line.kind != "conv" or any(line.settings.get(name) for name in ("kernel", "depthwise")):
        return line
    return line._replace(settings={"filters": 1} | line.settings)

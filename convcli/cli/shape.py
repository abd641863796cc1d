"""The command `shape`. It has its own module, so that it starts without the other commands and without NumPy."""

import sys
from dataclasses import dataclass
from typing import Annotated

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
from convcli.display.terminal import show, show_json
from convcli.errors import ConvError
from convcli.geometry import Shape
from convcli.layers.settings import Description
from convcli.layout import is_channels_last, layout_name


@dataclass(eq=False, repr=False)
class SizeOptions:
    """The sizes of the input and of the filter."""

    h: Annotated[int | None, option("", "--h", "H", "The input's height.", min=1)] = None
    w: Annotated[int | None, option("", "--w", "W", "Its width. Default: --h. Without --h it is 1-D.", min=1)] = None
    d: Annotated[int | None, option("", "--d", "D", "Its depth, which makes it 3-D.", min=1)] = None
    c: Annotated[int, option("", "--c", "C", "Its channels.", min=1)] = 1
    n: Annotated[int, option("", "--n", "N", "Images in the batch.", min=1)] = 1
    fh: Annotated[int | None, option("", "--fh", "FH", "The filter's height.", min=1)] = None
    fw: Annotated[int | None, option("", "--fw", "FW", "Its width. Default: --fh.", min=1)] = None
    fd: Annotated[int | None, option("", "--fd", "FD", "Its depth. Default: --fh.", min=1)] = None


def shape(
    sizes: SizeOptions,
    settings: FilterAndWindowFlags,
    model: ModelOptions,
    figure: FigureOptions,
    use_bias: UseBiasOption = True,
    layer: LayerOption = None,
    layer_file: LayerFileOption = None,
    layout: LayoutOption = None,
    plain: Annotated[bool, switch("", "plain", "Print only the output's size along each axis.")] = False,
    json: JsonOption = False,
) -> None:
    """Work out output sizes and costs from numbers alone.

    convcli shape --h 4 --fh 2 --stride 1
    convcli shape --h 224 --c 3 --fh 7 --filters 64 --stride 2 --pad same
    convcli shape --h 5 --fh 3 --stride 2 --pad 1 --figure window.gif
    convcli shape --h 28 --layer-file lenet.txt
    convcli shape --model kws.tflite
    """
    is_network = bool(layer or layer_file)
    model.require_one_source(is_network)
    if (is_network or model.model) and any([sizes.fh, sizes.fw, sizes.fd, *settings.values()]):
        raise ConvError("with layers, the filter and window flags have no effect", "Put them inside each --layer.")
    if (is_network or model.model) and figure.wanted:
        raise ConvError("a figure shows one layer", "Give its window with --fh, --stride and --pad.")
    figure.check(json or plain)
    if model.model is not None:
        layers, input_shape, channels_last = _model_costs(model, sizes)
        _print(layers, input_shape, channels_last, is_network=True, plain=plain, json=json)
        return
    input_shape = (sizes.n, sizes.c, *_input_sides(sizes, may_be_empty=is_network and sizes.c > 1))
    rank = len(input_shape) - 2
    if layout:
        channels_last = is_channels_last(layout_name(layout), rank)
    else:
        layout = default_layout()  # The sizes give the rank, so it only says where the channels go.
        channels_last = layout is not None and is_channels_last(layout)
    if is_network:
        layers = notation.up_to(
            _network_costs(layer_file, layer or [], input_shape, layout, channels_last), model.until
        )
    else:
        description = Description("conv", **settings)
        layers = [_layer_costs(_filter_size(sizes, description, rank), description, use_bias, input_shape)]
    _print(layers, input_shape, channels_last, is_network, plain, json)
    if figure.wanted:
        from convcli.cli.jobs.figures import show_geometry

        show_geometry(layers[0], input_shape, settings, figure, quiet=plain or json)


def _model_costs(options: ModelOptions, sizes: SizeOptions) -> tuple[list[Costs], Shape, bool]:
    """Return the costs of a model's layers, the shape of its input, and whether it has channels last."""
    from convcli.cli.jobs.listing import read_model_layers
    from convcli.models import ModelFile

    sides = _input_sides(sizes, may_be_empty=True)
    model = ModelFile(options.model or "")
    contents, input_shape = read_model_layers(model, sizes.n, sides, options.runtime, options.until)
    return [layer.costs for layer in contents.layers], input_shape, model.layout.channels_last


def _print(
    layers: list[Costs], input_shape: Shape, channels_last: bool, is_network: bool, plain: bool, json: bool
) -> None:
    if json:
        show_json(shapes.shape_facts(layers, input_shape, channels_last), sys.stdout)
    elif plain:
        sizes = layers[-1].output[2:] or layers[-1].output[1:]
        if not (sizes and all(sizes)):
            refusal = next(costs.refusal for costs in layers if costs.refusal)
            raise ConvError(f"the output's size is not known, as {refusal}", "Leave out --plain to see the layers.")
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
        raise ConvError("shape needs the input's height", "Give --h, as in: convcli shape --h 28 --fh 3")
    return (sizes.w,) if sizes.w else ()


def _filter_size(sizes: SizeOptions, layer: Description, rank: int) -> Shape:
    if "size" in layer.given:
        if sizes.fh or sizes.fw or sizes.fd:
            raise ConvError("--size says what --fh, --fw and --fd do", "Leave out one or the other.")
        return notation.per_axis(layer.given["size"], "size", rank)
    if sizes.fd and rank < 3:
        raise ConvError("--fd is a filter's depth, and the input has none", "Add --d.")
    default = sizes.fh if rank > 1 else sizes.fw
    if default is None:
        side, flag = ("height", "--fh") if rank > 1 else ("width", "--fw")
        raise ConvError(f"shape needs the filter's {side}", f"Give {flag}, or layers with --layer or --layer-file.")
    return (sizes.fd or default, default, sizes.fw or default)[-rank:]


def _layer_costs(size: Shape, layer: Description, use_bias: bool, input_shape: Shape) -> Costs:
    images, channels, *lengths = input_shape
    groups = count_groups(channels, layer.groups, layer.depthwise)
    filters = count_filters(layer.filters, groups, layer.depthwise)
    if layer.transposed:
        notation.check_border(layer.pad_mode, layer.pad_value, transposed=True)
    elif any(layer.output_padding):
        raise ConvError("--output-padding belongs to a transposed layer", "Add --transposed.")
    window = notation.window(len(size), layer.stride or 1, layer.pad, layer.dilation, layer.output_padding)
    bind = window.bind_transposed if layer.transposed else window.bind
    geometry = bind(tuple(lengths), size)
    return conv_costs(geometry, images, channels, filters, groups, use_bias, layer.transposed)


def _network_costs(
    layer_file: str | None, layers: list[str], shape: Shape, layout: str | None, channels_last: bool
) -> list[Costs]:
    from convcli.cli.building import Builder
    from convcli.cli.layer_lines import read_layers
    from convcli.network.binding import bind_shape

    descriptions = Builder().descriptions(read_layers(layer_file, layers), numbered=True)
    return bind_shape(shape, descriptions, channels_last if layout else None).costs

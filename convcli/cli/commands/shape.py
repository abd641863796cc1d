"""shape."""

import sys
from dataclasses import dataclass
from typing import Annotated

from convcli import notation
from convcli.cli.groups import option, switch
from convcli.cli.options.window import Json, LayerFile, Layers, Layout, WindowOptions
from convcli.display import shapes
from convcli.display.terminal import show, show_json
from convcli.errors import ConvError
from convcli.geometry import Costs, Shape, conv_costs

_PANEL = "Sizes"


@dataclass(eq=False, repr=False)
class Sizes:
    h: Annotated[int | None, option(_PANEL, "--h", "H", "The input's height.", min=1)] = None
    w: Annotated[int | None, option(_PANEL, "--w", "W", "The input's width. Default: --h.", min=1)] = None
    c: Annotated[int, option(_PANEL, "--c", "C", "The input's channels.", min=1)] = 1
    n: Annotated[int, option(_PANEL, "--n", "N", "Images in the batch.", min=1)] = 1
    fh: Annotated[int | None, option(_PANEL, "--fh", "FH", "The filter's height.", min=1)] = None
    fw: Annotated[int | None, option(_PANEL, "--fw", "FW", "The filter's width. Default: --fh.", min=1)] = None
    filters: Annotated[int, option(_PANEL, "--filters", "FN", "The number of filters.", min=1)] = 1
    groups: Annotated[int, option(_PANEL, "--groups", "G", "Split channels and filters into G groups.", min=1)] = 1
    use_bias: Annotated[bool, switch(_PANEL, "use-bias", "Count a bias among the parameters.")] = True


def shape(
    sizes: Sizes,
    window: WindowOptions,
    layer: Layers = None,
    layer_file: LayerFile = None,
    layout: Layout = None,
    plain: Annotated[bool, switch("Output", "plain", "Print only OH OW.")] = False,
    json: Json = False,
) -> None:
    """Work out output sizes and costs from numbers alone.

    convcli shape --h 4 --fh 2 --stride 1
    convcli shape --h 224 --c 3 --fh 7 --filters 64 --stride 2 --pad same
    convcli shape --h 28 --layer-file lenet.txt
    """
    if sizes.h is None:
        raise ConvError("shape needs the input's height", "Give --h, as in: convcli shape --h 28 --fh 3")
    input_shape, order = (sizes.n, sizes.c, sizes.h, sizes.w or sizes.h), notation.layout(layout or "nchw")
    if chained := bool(layer or layer_file):
        if sizes.fh or sizes.fw or sizes.filters > 1 or vars(window) != vars(WindowOptions()):
            raise ConvError("with layers, the filter and window flags have no effect", "Put them inside each --layer.")
        from convcli.cli.building import chain_costs

        layers = chain_costs(layer_file, layer or [], input_shape, layout and order)
    else:
        layers = [_one_layer(sizes, window, input_shape)]
    if json:
        show_json(shapes.shape_facts(layers, input_shape, order), sys.stdout)
    elif plain:
        print(*layers[-1].plan.outputs)
    elif chained:
        show([shapes.chain_section(layers, input_shape, order)], sys.stdout)
    else:
        show(shapes.formula_sections(layers[0], input_shape, order), sys.stdout)


def _one_layer(sizes: Sizes, window: WindowOptions, input_shape: Shape) -> Costs:
    if sizes.fh is None:
        raise ConvError("shape needs the filter's height", "Give --fh, or layers with --layer or --layer-file.")
    if sizes.c % sizes.groups or sizes.filters % sizes.groups:
        raise ConvError(
            f"{sizes.groups} groups must divide both the {sizes.c} channels and the {sizes.filters} filters"
        )
    plan = window.window().bind(input_shape[2:], (sizes.fh, sizes.fw or sizes.fh))
    return conv_costs(plan, sizes.n, sizes.c, sizes.filters, sizes.groups, sizes.use_bias)

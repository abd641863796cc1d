"""How the window slides, and the options that many commands share."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from convcli.cli.groups import option, switch
from convcli.errors import ConvError, about
from convcli.layout import layout_name

Text = str | None

LAYOUT_VARIABLE = "CONVCLI_LAYOUT"

Layout = Annotated[
    Text,
    option(
        "input",
        "--layout --data-format",
        "AXES",
        "nchw (PyTorch) or nhwc (Keras); ncw or nwc for 1-D; ncdhw or ndhwc for 3-D.",
    ),
]
UseBias = Annotated[bool, switch("kernels", "use-bias", "On by default; --no-use-bias drops any bias.")]
Json = Annotated[bool, switch("output", "json", "Print one JSON object per input.")]
Layers = Annotated[
    list[str] | None, option("layers", "--layer", "TEXT", "A layer, such as 'pool --size 2'. Repeat it.")
]
LayerFile = Annotated[Text, option("layers", "--layer-file", "FILE", "One layer per line, before any --layer.")]


@dataclass(eq=False, repr=False)
class ModelOptions:
    model: Annotated[Text, option("layers", "--model", "FILE", "A .tflite or .onnx model, in place of layers.")] = None
    runtime: Annotated[
        Text, option("layers", "--runtime", "NAME", "tflite, tflite-optimized, xnnpack, cmsis-nn or onnxruntime.")
    ] = None
    until: Annotated[int | None, option("layers", "--until", "N", "Stop after layer N.", min=1)] = None

    def require_one_source(self, has_layers: bool) -> None:
        if self.model is not None and has_layers:
            raise ConvError("--model stands in for the layers, and there are both", "Leave out one or the other.")
        if self.model is None and self.runtime is not None:
            raise ConvError("--runtime picks the rounding of a model's layers", "Add --model, or give --rounding.")


FigureFile = Annotated[Text, option("figures", "--figure", "FILE", "Draw it, as .gif, .png, .svg or .html.")]


@dataclass(eq=False, repr=False)
class FigureOptions:
    figure: FigureFile = None
    play: Annotated[bool, switch("figures", "play", "Step through the figure in the terminal.")] = False

    col: Annotated[bool, switch("figures", "col", "On by default; --no-col leaves the matrices out of the figure.")] = (
        True
    )

    @property
    def wanted(self) -> bool:
        return self.figure is not None or self.play

    def check(self, prints_json: bool) -> None:
        if self.figure is not None:
            from convcli.display.figures.files import figure_format

            figure_format(Path(self.figure))
        if self.play and prints_json:
            raise ConvError(
                "--play prints tables, which a script cannot read", "Leave out --play, or --json and --plain."
            )


def default_layout() -> str | None:
    """For when there is no --layout. Unlike the flag, it was not said of this very input."""
    with about(LAYOUT_VARIABLE):
        return layout_name(name) if (name := os.environ.get(LAYOUT_VARIABLE)) else None


@dataclass(eq=False, repr=False)
class WindowOptions:
    size: Annotated[
        Text, option("windows", "--size --kernel-size --pool-size", "K", "The window: 3, or 2,3 with the height first.")
    ] = None
    stride: Annotated[
        Text, option("windows", "--stride --strides", "S", "The step: 1, or pool's size, unless given.")
    ] = None
    pad: Annotated[
        Text, option("windows", "--pad --padding", "P", "Numbers, valid (none), same, same-lower, full or causal.")
    ] = None
    pad_mode: Annotated[Text, option("windows", "--pad-mode", "MODE", "zeros, edge, reflect, symmetric or wrap.")] = (
        None
    )
    pad_value: Annotated[float | None, option("windows", "--pad-value", "V", "Pad with this constant.")] = None
    dilation: Annotated[
        Text, option("windows", "--dilation --dilation-rate", "D", "The distance between the window's cells.")
    ] = None


@dataclass(eq=False, repr=False)
class FilterOptions:
    filters: Annotated[
        int | None, option("kernels", "--filters", "N", "Make a layer of N filters that sum channels.")
    ] = None
    groups: Annotated[int | None, option("kernels", "--groups", "G", "Split channels and filters into G groups.")] = (
        None
    )
    depthwise: Annotated[bool, switch("kernels", "depthwise", "Give each channel filters of its own.")] = False
    transposed: Annotated[bool, switch("windows", "transposed", "The adjoint, which enlarges: ConvTranspose.")] = False
    output_padding: Annotated[
        Text, option("windows", "--output-padding", "P", "Further cells at the end of a transposed layer's output.")
    ] = None

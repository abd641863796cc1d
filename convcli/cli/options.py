"""The options that several commands share. Each dataclass is a group of options, with one field for each flag."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from convcli.cli.groups import LayerFlags, flag_of, option, switch
from convcli.errors import ConvError, about
from convcli.layers.settings import SETTINGS_OF_KIND, Family, settings_in
from convcli.layout import layout_name

LAYOUT_VARIABLE = "CONVCLI_LAYOUT"
_INPUT_HELP = "A picture, a tensor or text file, - or a matrix like '1,2;3,4'."
QUALITY_HELP = "For JPEG, WebP and AVIF. Default: 92, but a lossless WebP stays lossless."
COMPRESSION_HELP = "For TIFF: none, deflate, lzw or zstd. Default: the input's."
LINEAR_HELP = "Filter an sRGB picture in linear light, so that a blur does not darken edges."
MISSING_HELP = "What to do with NaN and no-data cells: ignore, fill, spread or none."

# Single arguments and options, as annotations for a command's parameters.

InputArgument = Annotated[str, typer.Argument(metavar="INPUT", help=_INPUT_HELP, show_default=False)]
InputArguments = Annotated[list[str], typer.Argument(metavar="INPUT...", help=_INPUT_HELP, show_default=False)]
LayoutOption = Annotated[
    str | None,
    option(
        "input",
        "--layout --data-format",
        "AXES",
        "nchw (PyTorch) or nhwc (Keras); ncw or nwc for 1-D; ncdhw or ndhwc for 3-D.",
    ),
]
JsonOption = Annotated[bool, switch("output", "json", "Print one JSON object per input.")]
LayerOption = Annotated[
    list[str] | None, option("layers", "--layer", "TEXT", "A layer, such as 'pool --size 2'. Repeat it.")
]
LayerFileOption = Annotated[
    str | None, option("layers", "--layer-file", "FILE", "One layer per line, before any --layer.")
]
FigureFileOption = Annotated[
    str | None, option("figures", "--figure", "FILE", "Draw it, as .gif, .png, .svg or .html.")
]
KernelLayoutOption = Annotated[str | None, flag_of("kernel_layout")]
UseBiasOption = Annotated[bool, flag_of("use_bias")]
SeedOption = Annotated[int, flag_of("seed")]

# A layer's flags come from the table of settings. A command gets those that were typed, in one dictionary.


def _flags_of_command(kind: str) -> LayerFlags:
    """Return a layer's flags for the command of the same name. Its --seed is in `InputOptions`."""
    left_out = settings_in(Family.SOURCE, "seed")
    return LayerFlags([name for name in settings_in(*SETTINGS_OF_KIND[kind]) if name not in left_out])


ConvFlags = Annotated[dict[str, Any], _flags_of_command("conv")]
PoolFlags = Annotated[dict[str, Any], _flags_of_command("pool")]
WindowFlags = Annotated[dict[str, Any], LayerFlags([Family.WINDOW])]
_FORMULA_LETTERS = {"stride": "--s --S", "pad": "--p --P", "filters": "--fn --FN"}
FilterAndWindowFlags = Annotated[dict[str, Any], LayerFlags([Family.FILTERS, Family.WINDOW], _FORMULA_LETTERS)]


@dataclass(eq=False, repr=False)
class ModelOptions:
    """Which model to run, and how."""

    model: Annotated[
        str | None, option("layers", "--model", "FILE", "A .tflite or .onnx model, in place of layers.")
    ] = None
    runtime: Annotated[
        str | None, option("layers", "--runtime", "NAME", "tflite, tflite-optimized, xnnpack, cmsis-nn or onnxruntime.")
    ] = None
    until: Annotated[int | None, option("layers", "--until", "N", "Stop after layer N.", min=1)] = None

    def require_one_source(self, has_layers: bool) -> None:
        if self.model is not None and has_layers:
            raise ConvError("--model stands in for the layers, and there are both", "Leave out one or the other.")
        if self.model is None and self.runtime is not None:
            raise ConvError("--runtime picks the rounding of a model's layers", "Add --model, or give --rounding.")


@dataclass(eq=False, repr=False)
class FigureOptions:
    """Whether and how to draw the work."""

    figure: FigureFileOption = None
    play: Annotated[bool, switch("figures", "play", "Step through the figure in the terminal.")] = False
    col: Annotated[bool, switch("figures", "col", "On by default; --no-col leaves the matrices out of the figure.")] = (
        True
    )

    @property
    def wanted(self) -> bool:
        return self.figure is not None or self.play

    def check(self, prints_json: bool) -> None:
        """Refuse a figure that could not be written or played, before any work is done."""
        if self.figure is not None:
            from convcli.figures.files import figure_format

            figure_format(Path(self.figure))
        if self.play and prints_json:
            raise ConvError(
                "--play prints tables, which a script cannot read", "Leave out --play, or --json and --plain."
            )


@dataclass(eq=False, repr=False)
class InputOptions:
    """How an input is interpreted and scaled."""

    layout: LayoutOption = None
    scale: Annotated[
        str | None, option("input", "--scale", "S", "Read x as (x * scale - mean) / std, such as 1/255.")
    ] = None
    mean: Annotated[str | None, option("input", "--mean", "M", "One number, or one per channel.")] = None
    std: Annotated[str | None, option("input", "--std", "S", "One number, or one per channel.")] = None
    bgr: Annotated[bool, switch("input", "bgr", "Reverse the colour channels, as OpenCV does.")] = False
    grey: Annotated[bool, switch("input", "grey", "Turn red, green and blue into grey, by Rec. 601.")] = False
    linear: Annotated[bool, switch("pictures", "linear", LINEAR_HELP)] = False
    missing: Annotated[str | None, option("input", "--missing", "RULE", MISSING_HELP)] = None
    alpha: Annotated[str, option("pictures", "--alpha", "auto|channel", "channel treats alpha as plain data.")] = "auto"
    seed: SeedOption = 0


@dataclass(eq=False, repr=False)
class OutputOptions:
    """What is written, and what is printed."""

    output: Annotated[
        str | None, option("output", "--output -o", "FILE", "A file, a folder/ or - for standard output.")
    ] = None
    format: Annotated[
        str | None, option("output", "--format", "NAME", "npy, csv, json, hex, mem, bin, h, png, jpg, tif, ...")
    ] = None
    output_layout: Annotated[
        str | None, option("output", "--output-layout", "AXES", "If it is not to be the input's.")
    ] = None
    range: Annotated[
        str, option("pictures", "--range", "RULE", "How values become pixels: auto, clip, abs, stretch or each.")
    ] = "auto"
    grid: Annotated[bool, switch("pictures", "grid", "Write the channels as a grid of tiles.")] = False
    bits: Annotated[str | None, option("pictures", "--bits", "8|16", "The pixels' depth, if not the input's.")] = None
    quality: Annotated[int | None, option("pictures", "--quality", "Q", QUALITY_HELP, min=1, max=100)] = None
    compression: Annotated[str | None, option("pictures", "--compression", "NAME", COMPRESSION_HELP)] = None
    metadata: Annotated[
        str | None,
        option("pictures", "--metadata", "LEVEL", "A photo's data to keep: none, basic or all (with the location)."),
    ] = None
    force: Annotated[bool, switch("output", "force", "Allow writing over an input.")] = False
    json: JsonOption = False
    steps: Annotated[bool | None, switch("output", "steps", "Print the matrices. On by default without -o.")] = None
    quiet: Annotated[bool, switch("output", "quiet", "Print no summary and no tables.", "-q")] = False
    verbose: Annotated[bool, switch("output", "verbose", "Also name the path taken and the result's type.", "-v")] = (
        False
    )
    threads: Annotated[int | None, option("output", "--threads", "N", "Use at most N cores.", min=1)] = None

    @property
    def shows_tables(self) -> bool:
        """Whether --steps is on. It is on by default without -o."""
        return self.output is None if self.steps is None else self.steps


@dataclass(eq=False, repr=False)
class InspectOptions:
    """Looking into the work: explanations, checks, dumps and the backward pass."""

    explain: Annotated[
        str | None, option("checking", "--explain", "INDEX", "Work out one value, such as 0,1,2 or dW:0,1.")
    ] = None
    check: Annotated[
        list[str] | None,
        option("checking", "--check", "FILE", "Compare a result, STAGE=FILE or a folder, and say why it differs."),
    ] = None
    check_type: Annotated[
        str | None, option("integers", "--check-type", "TYPE", "The words of a .bin or .hex file, if not the result's.")
    ] = None
    rtol: Annotated[
        float | None, option("checking", "--rtol", "R", "Allow a difference of atol + rtol * |ours|.", min=0)
    ] = None
    atol: Annotated[float | None, option("checking", "--atol", "A", "See --rtol.", min=0)] = None
    dump: Annotated[str | None, option("checking", "--dump", "DIR", "Store every stage there, in --format.")] = None
    dout: Annotated[
        str | None, option("training", "--dout", "GRADIENT", "Run backward from this: a file, a matrix or ones.")
    ] = None
    grads: Annotated[str | None, option("training", "--grads", "FILE.npz", "Store dx, dW and db.")] = None
    lr: Annotated[float | None, option("training", "--lr", "RATE", "Take one descent step, and store W and b too.")] = (
        None
    )

    @property
    def asks_question(self) -> bool:
        return self.explain is not None or bool(self.check)

    @property
    def exports(self) -> bool:
        return self.grads is not None or self.dump is not None


def default_layout() -> str | None:
    """Return the layout from the environment. Unlike --layout, it need not suit every input."""
    name = os.environ.get(LAYOUT_VARIABLE)
    with about(LAYOUT_VARIABLE):
        return layout_name(name) if name else None

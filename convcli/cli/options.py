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
_INPUT_HELP = "A file, a matrix like '1,2;3,4', random:4x4, or - for standard input."
QUALITY_HELP = "The quality of a JPEG, WebP or AVIF file: 1 to 100. Default: 92, but a lossless WebP stays lossless."
COMPRESSION_HELP = "How to compress a TIFF: none, deflate, lzw or zstd. Default: as in the input, if that is lossless."
LINEAR_HELP = "Work in linear light, so a blur does not darken edges. The picture must be sRGB."
MISSING_HELP = (
    "What to do with missing cells, such as NaN. With ignore, they are left out and stay missing. With fill, they "
    "get a value from their neighbours. With spread, each window that holds one gives a missing result. With none, "
    "a file's no-data value is an ordinary number."
)
OUTPUT_HELP = (
    "Save the result in this file. The extension chooses the format, as in y.npy or y.png. You can also give a "
    "folder, such as out/, or - for standard output."
)
BITS_HELP = "Bits per channel in the saved picture. Default: as in the input."
GREY_HELP = "Convert a colour picture to grey first. This uses the Rec. 601 weights for red, green and blue."
FORCE_HELP = "Allow an output file to replace an input file."
THREADS_HELP = "Use at most N processor cores. Default: all of them."
METADATA_HELP = (
    "Which metadata to keep: none, basic or all. With basic, a photo keeps its date, camera and author. With all, "
    "it also keeps its location."
)

# Single arguments and options, as annotations for a command's parameters.

InputArgument = Annotated[str, typer.Argument(metavar="INPUT", help=_INPUT_HELP, show_default=False)]
InputArguments = Annotated[list[str], typer.Argument(metavar="INPUT...", help=_INPUT_HELP, show_default=False)]
LayoutOption = Annotated[
    str | None,
    option(
        "input",
        "--layout --data-format",
        "AXES",
        "The order of the axes: nchw (PyTorch) or nhwc (Keras). The letters mean number of images, "
        "channels, height and width. For 1-D data use ncw or nwc. For 3-D data use ncdhw or ndhwc.",
    ),
]
JsonOption = Annotated[
    bool,
    switch("output", "json", "Print the result as JSON, for scripts. Each input gives one JSON object, on one line."),
]
LayerOption = Annotated[
    list[str] | None,
    option("layers", "--layer", "TEXT", "Add a layer, such as 'pool --size 2'. Repeat this flag for each layer."),
]
LayerFileOption = Annotated[
    str | None,
    option(
        "layers", "--layer-file", "FILE", "Read the layers from a file, one on each line. They come before any --layer."
    ),
]
FigureFileOption = Annotated[
    str | None, option("figures", "--figure", "FILE", "Draw a figure: .gif, .png, .svg, .html, .md or .tex.")
]
BlankOption = Annotated[
    bool,
    switch(
        "figures",
        "blank",
        "Leave every result out of the figure, to make an exercise. The same command without --blank "
        "makes its solution.",
    ),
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
        str | None, option("layers", "--model", "FILE", "Take the layers from a .tflite or .onnx model.")
    ] = None
    runtime: Annotated[
        str | None,
        option(
            "layers",
            "--runtime",
            "NAME",
            "Round the integer layers of a model as this runtime does. Choose tflite, tflite-optimized, "
            "xnnpack, cmsis-nn or onnxruntime.",
        ),
    ] = None
    until: Annotated[int | None, option("layers", "--until", "N", "Stop after layer N.", min=1)] = None

    def require_one_source(self, has_layers: bool) -> None:
        if self.model is not None and has_layers:
            raise ConvError("you gave both --model and layers", "Use either --model, or --layer and --layer-file.")
        if self.model is None and self.runtime is not None:
            raise ConvError(
                "--runtime only works with a model", "Add --model FILE. For your own layers, use --rounding."
            )


@dataclass(eq=False, repr=False)
class FigureOptions:
    """Whether and how to draw the work."""

    figure: FigureFileOption = None
    play: Annotated[bool, switch("figures", "play", "Show the figure in the terminal, one step at a time.")] = False
    col: Annotated[
        bool,
        switch(
            "figures",
            "col",
            "Show the im2col matrices in the figure. This is on by default. Use --no-col to leave them out.",
        ),
    ] = True
    blank: BlankOption = False
    delay: Annotated[
        float | None,
        option(
            "figures",
            "--delay",
            "SECONDS",
            "Show each step of a .gif for this long. It also sets the pace of Play in an .html page.",
        ),
    ] = None

    @property
    def wanted(self) -> bool:
        return self.figure is not None or self.play

    def check(self, prints_json: bool) -> None:
        """Refuse a figure that could not be written or played, before any work is done."""
        if self.figure is not None:
            from convcli.figures.files import check_delay, figure_format

            check_delay(self.delay, figure_format(Path(self.figure)))
        elif self.delay is not None:
            raise ConvError(
                "--delay only works with an animated figure", "Add --figure FILE.gif or --figure FILE.html."
            )
        if self.blank and not self.wanted:
            raise ConvError("--blank only works with a figure", "Add --figure FILE, such as --figure exercise.png.")
        if self.play and prints_json:
            raise ConvError("--play cannot be used with --json or --plain", "Remove one of these flags.")


@dataclass(eq=False, repr=False)
class InputOptions:
    """How an input is interpreted and scaled."""

    layout: LayoutOption = None
    scale: Annotated[
        str | None,
        option(
            "input",
            "--scale",
            "S",
            "Multiply the input by S first. For example, 1/255 turns pixels into values from 0 to 1. With "
            "--mean and --std, the input x becomes (x * scale - mean) / std.",
        ),
    ] = None
    mean: Annotated[
        str | None,
        option(
            "input", "--mean", "M", "Subtract M from the input, after --scale. Give one number, or one per channel."
        ),
    ] = None
    std: Annotated[
        str | None,
        option("input", "--std", "S", "Divide the input by S, after --mean. Give one number, or one per channel."),
    ] = None
    bgr: Annotated[
        bool, switch("input", "bgr", "Put the colour channels in the order blue, green, red, as OpenCV does.")
    ] = False
    grey: Annotated[bool, switch("input", "grey", GREY_HELP)] = False
    linear: Annotated[bool, switch("pictures", "linear", LINEAR_HELP)] = False
    missing: Annotated[str | None, option("input", "--missing", "RULE", MISSING_HELP)] = None
    alpha: Annotated[
        str,
        option(
            "pictures",
            "--alpha",
            "auto|channel",
            "How to treat transparency (alpha). With auto, the colour of a transparent pixel does not count. "
            "With channel, alpha is filtered like any other channel.",
        ),
    ] = "auto"
    seed: SeedOption = 0


@dataclass(eq=False, repr=False)
class OutputOptions:
    """What is written, and what is printed."""

    output: Annotated[str | None, option("output", "--output -o", "FILE", OUTPUT_HELP)] = None
    format: Annotated[
        str | None,
        option(
            "output",
            "--format",
            "NAME",
            "The format of the output file. Examples: npy, csv, json, hex, mem, bin, h, png, jpg or tif. "
            "Default: from the extension of -o.",
        ),
    ] = None
    output_layout: Annotated[
        str | None,
        option(
            "output",
            "--output-layout",
            "AXES",
            "The order of the axes in the output, such as nhwc. Default: as in the input.",
        ),
    ] = None
    range: Annotated[
        str,
        option(
            "pictures",
            "--range",
            "RULE",
            "How to turn values into pixels. With clip, values that are too low or too high become black or "
            "white. With abs, the sign is dropped first. With stretch, the lowest value becomes black and the "
            "highest white. With each, every channel is stretched on its own. With auto, convcli chooses.",
        ),
    ] = "auto"
    grid: Annotated[bool, switch("pictures", "grid", "Save all channels in one picture, side by side in a grid.")] = (
        False
    )
    bits: Annotated[str | None, option("pictures", "--bits", "8|16", BITS_HELP)] = None
    quality: Annotated[int | None, option("pictures", "--quality", "Q", QUALITY_HELP, min=1, max=100)] = None
    compression: Annotated[str | None, option("pictures", "--compression", "NAME", COMPRESSION_HELP)] = None
    metadata: Annotated[
        str | None,
        option("pictures", "--metadata", "LEVEL", METADATA_HELP),
    ] = None
    force: Annotated[bool, switch("output", "force", FORCE_HELP)] = False
    json: JsonOption = False
    steps: Annotated[
        bool | None,
        switch("output", "steps", "Print the matrices of each step. This is on by default, unless you give -o."),
    ] = None
    quiet: Annotated[
        bool, switch("output", "quiet", "Do not print the summary or the tables. Errors are still printed.", "-q")
    ] = False
    verbose: Annotated[
        bool,
        switch("output", "verbose", "Also print the algorithm that was used and the number type of the output.", "-v"),
    ] = False
    threads: Annotated[int | None, option("output", "--threads", "N", THREADS_HELP, min=1)] = None

    @property
    def shows_tables(self) -> bool:
        """Whether --steps is on. It is on by default without -o."""
        return self.output is None if self.steps is None else self.steps


@dataclass(eq=False, repr=False)
class InspectOptions:
    """Looking into the work: explanations, checks, dumps and the backward pass."""

    explain: Annotated[
        str | None,
        option(
            "checking",
            "--explain",
            "INDEX",
            "Show the sum for one output value, such as 0,1. That is row 0, column 1. Give one number for each "
            "axis of the output. For a gradient, write dx:0,1 or dW:0,1.",
        ),
    ] = None
    check: Annotated[
        list[str] | None,
        option(
            "checking",
            "--check",
            "FILE",
            "Test your own result, which is a file or a matrix. If they differ, convcli looks for the "
            "cause. You can also give a folder like the one from --dump, or STAGE=FILE for one stage such as dx.",
        ),
    ] = None
    check_type: Annotated[
        str | None,
        option(
            "integers",
            "--check-type",
            "TYPE",
            "The number type in the .bin or .hex file of --check, such as int16. Default: the type of the output.",
        ),
    ] = None
    rtol: Annotated[
        float | None,
        option(
            "checking",
            "--rtol",
            "R",
            "The relative tolerance of --check. A value passes if it differs by at most atol + rtol * |expected|.",
            min=0,
        ),
    ] = None
    atol: Annotated[
        float | None,
        option(
            "checking",
            "--atol",
            "A",
            "The absolute tolerance of --check. For example, 0.01 accepts a difference of up to 0.01.",
            min=0,
        ),
    ] = None
    dump: Annotated[
        str | None,
        option(
            "checking",
            "--dump",
            "DIR",
            "Save every stage of the work in this folder, one file each. Choose their format with --format.",
        ),
    ] = None
    dout: Annotated[
        str | None,
        option(
            "training",
            "--dout",
            "GRADIENT",
            "Run the backward pass from this output gradient. Give a file or a matrix in the shape of the "
            "output. The word ones means that every value is 1.",
        ),
    ] = None
    grads: Annotated[
        str | None,
        option("training", "--grads", "FILE.npz", "Save the gradients dx, dW and db in this file. It needs --dout."),
    ] = None
    lr: Annotated[
        float | None,
        option(
            "training",
            "--lr",
            "RATE",
            "Update the weights once, with this learning rate. The new weights are W - RATE * dW. With --grads, "
            "the new W and b are saved too.",
        ),
    ] = None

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

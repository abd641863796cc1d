"""How the window slides, and the options that many commands share."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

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
            from convcli.figures.files import figure_format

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


# What is read, what is written, and what is shown of the work.


_ONE_INPUT = "A picture, a tensor or text file, - or a matrix like '1,2;3,4'."
QUALITY_HELP = "For JPEG, WebP and AVIF. Default: 92, but a lossless WebP stays lossless."
COMPRESSION_HELP = "For TIFF: none, deflate, lzw or zstd. Default: the input's."

Input = Annotated[str, typer.Argument(metavar="INPUT", help=_ONE_INPUT, show_default=False)]
Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help=_ONE_INPUT, show_default=False)]


@dataclass(eq=False, repr=False)
class InputOptions:
    layout: Layout = None
    scale: Annotated[Text, option("input", "--scale", "S", "Read x as (x * scale - mean) / std, such as 1/255.")] = None
    mean: Annotated[Text, option("input", "--mean", "M", "One number, or one per channel.")] = None
    std: Annotated[Text, option("input", "--std", "S", "One number, or one per channel.")] = None
    bgr: Annotated[bool, switch("input", "bgr", "Reverse the colour channels, as OpenCV does.")] = False
    grey: Annotated[bool, switch("input", "grey", "Turn red, green and blue into grey, by Rec. 601.")] = False
    alpha: Annotated[str, option("pictures", "--alpha", "auto|channel", "channel treats alpha as plain data.")] = "auto"


@dataclass(eq=False, repr=False)
class OutputOptions:
    output: Annotated[Text, option("output", "--output -o", "FILE", "A file, a folder/ or - for standard output.")] = (
        None
    )
    format: Annotated[
        Text, option("output", "--format", "NAME", "npy, csv, json, hex, mem, bin, h, png, jpg, tif, ...")
    ] = None
    output_layout: Annotated[Text, option("output", "--output-layout", "AXES", "If it is not to be the input's.")] = (
        None
    )
    range: Annotated[
        str, option("pictures", "--range", "RULE", "How values become pixels: auto, clip, abs, stretch or each.")
    ] = "auto"
    grid: Annotated[bool, switch("pictures", "grid", "Write the channels as a grid of tiles.")] = False
    bits: Annotated[Text, option("pictures", "--bits", "8|16", "The pixels' depth, if not the input's.")] = None
    quality: Annotated[int | None, option("pictures", "--quality", "Q", QUALITY_HELP, min=1, max=100)] = None
    compression: Annotated[Text, option("pictures", "--compression", "NAME", COMPRESSION_HELP)] = None
    metadata: Annotated[
        Text,
        option("pictures", "--metadata", "LEVEL", "A photo's data to keep: none, basic or all (with the location)."),
    ] = None
    force: Annotated[bool, switch("output", "force", "Allow writing over an input.")] = False
    json: Json = False
    steps: Annotated[bool | None, switch("output", "steps", "Print the matrices. On by default without -o.")] = None
    quiet: Annotated[bool, switch("output", "quiet", "Print no summary and no tables.", "-q")] = False
    verbose: Annotated[bool, switch("output", "verbose", "Also name the path taken and the result's type.", "-v")] = (
        False
    )
    threads: Annotated[int | None, option("output", "--threads", "N", "Use at most N cores.", min=1)] = None


@dataclass(eq=False, repr=False)
class InspectOptions:
    explain: Annotated[
        Text, option("checking", "--explain", "INDEX", "Work out one value, such as 0,1,2 or dW:0,1.")
    ] = None
    check: Annotated[
        list[str] | None,
        option("checking", "--check", "FILE", "Compare a result, STAGE=FILE or a folder, and say why it differs."),
    ] = None
    check_type: Annotated[
        Text, option("integers", "--check-type", "TYPE", "The words of a .bin or .hex file, if not the result's.")
    ] = None
    rtol: Annotated[
        float | None, option("checking", "--rtol", "R", "Allow a difference of atol + rtol * |ours|.", min=0)
    ] = None
    atol: Annotated[float | None, option("checking", "--atol", "A", "See --rtol.", min=0)] = None
    dump: Annotated[Text, option("checking", "--dump", "DIR", "Store every stage there, in --format.")] = None
    dout: Annotated[
        Text, option("training", "--dout", "GRADIENT", "Run backward from this: a file, a matrix or ones.")
    ] = None
    grads: Annotated[Text, option("training", "--grads", "FILE.npz", "Store dx, dW and db.")] = None
    lr: Annotated[float | None, option("training", "--lr", "RATE", "Take one descent step, and store W and b too.")] = (
        None
    )


# What describes one layer, on the command line or in `--layer`. Each field is one of a `Description`.


KernelLayout = Annotated[
    Text, option("kernels", "--kernel-layout", "ORDER", "The weights' axes, such as oihw, hwio, ohwi, oiw or dhwio.")
]


@dataclass(eq=False, repr=False)
class WeightOptions:
    kernel: Annotated[
        Text, option("kernels", "--kernel -k", "KERNEL", "A name (see 'convcli kernels'), a matrix or a file.")
    ] = None
    kernel_layout: KernelLayout = None
    reflatten: Annotated[
        Text, option("kernels", "--reflatten", "FROM:TO", "Flatten in one order, read back in another: hwio:oihw.")
    ] = None
    bias: Annotated[Text, option("kernels", "--bias", "B", "A number, one per filter, or a file.")] = None
    use_bias: UseBias = True
    kernel_initializer: Annotated[
        Text, option("training", "--kernel-initializer", "NAME", "Such as ones or he_normal. Default: glorot_uniform.")
    ] = None
    bias_initializer: Annotated[
        Text, option("training", "--bias-initializer", "NAME", "Such as 'constant(0.1)'. Default: zeros.")
    ] = None
    seed: Annotated[int | None, option("training", "--seed", "N", "For the initializers. Default: 0.")] = None
    kernel_regularizer: Annotated[
        Text, option("training", "--kernel-regularizer", "NAME", "l1, l2 or l1_l2, such as 'l2(0.01)'.")
    ] = None
    bias_regularizer: Annotated[Text, option("training", "--bias-regularizer", "NAME", "The same for the bias.")] = None
    activity_regularizer: Annotated[
        Text, option("training", "--activity-regularizer", "NAME", "The same for the output.")
    ] = None
    kernel_constraint: Annotated[
        Text,
        option("training", "--kernel-constraint", "NAME", "max_norm, min_max_norm, non_neg or unit_norm, after --lr."),
    ] = None
    bias_constraint: Annotated[Text, option("training", "--bias-constraint", "NAME", "The same for the bias.")] = None


@dataclass(eq=False, repr=False)
class KernelOptions:
    flip: Annotated[bool, switch("kernels", "flip", "Turn the kernel by 180 degrees: true convolution.")] = False
    flip_axis: Annotated[Text, option("kernels", "--flip-axis", "d|h|w|none", "Flip along this axis only.")] = None
    transpose_kernel: Annotated[bool, switch("kernels", "transpose-kernel", "Swap its rows and columns.")] = False
    normalize_kernel: Annotated[bool, switch("kernels", "normalize-kernel", "Make each filter sum to 1.")] = False
    algorithm: Annotated[Text, option("kernels", "--algorithm", "auto|im2col", "im2col turns faster paths off.")] = None


@dataclass(eq=False, repr=False)
class PoolOptions:
    mode: Annotated[Text, option("pooling", "--mode", "max|avg", "What to take of each window. Default: max.")] = None
    global_: Annotated[bool, switch("pooling", "global", "Take each whole map.")] = False
    ceil: Annotated[bool, switch("pooling", "ceil", "Round the output's size up, by PyTorch's rule.")] = False
    count_pad: Annotated[bool | None, switch("pooling", "count-pad", "Count the padding in an average.")] = None


@dataclass(eq=False, repr=False)
class ActivationOptions:
    activation: Annotated[Text, option("kernels", "--activation", "NAME", "Such as relu or 'leaky_relu(0.1)'.")] = None


@dataclass(eq=False, repr=False)
class TypeOptions:
    dtype: Annotated[
        Text, option("integers", "--dtype", "TYPE", "The result's type: intN or uintN of 2 to 64 bits, or a float.")
    ] = None
    rounding: Annotated[
        Text,
        option(
            "integers",
            "--rounding",
            "RULE",
            "floor, trunc, half-up (single), half-even, half-away, double, double-up, "
            "double-floor, floor-double, int16, float32 or float64.",
        ),
    ] = None
    overflow: Annotated[Text, option("integers", "--overflow", "RULE", "error, saturate or wrap.")] = None


def _integers(flag: str, metavar: str, words: str) -> Any:
    return option("integers", flag, metavar, words)


@dataclass(eq=False, repr=False)
class QuantizingOptions:
    input_zero: Annotated[Text, _integers("--input-zero", "Z", "The input's zero point, which padding holds.")] = None
    output_zero: Annotated[Text, _integers("--output-zero", "Z", "The output's zero point, where relu clamps.")] = None
    input_scale: Annotated[Text, _integers("--input-scale", "S", "The factor is input * kernel / output.")] = None
    output_scale: Annotated[Text, _integers("--output-scale", "S", "See --input-scale.")] = None
    multiplier: Annotated[Text, _integers("--multiplier", "M", "The factor is M * 2^(S-31), as in TFLite.")] = None
    shift: Annotated[Text, _integers("--shift", "S", "See --multiplier. A negative one shifts right.")] = None
    right_shift: Annotated[Text, _integers("--right-shift", "N", "The factor is 2^-N.")] = None


@dataclass(eq=False, repr=False)
class QuantizedKernelOptions:
    kernel_zero: Annotated[Text, _integers("--kernel-zero", "Z", "The weights' zero point.")] = None
    kernel_scale: Annotated[Text, _integers("--kernel-scale", "S", "The weights' scale.")] = None


@dataclass(eq=False, repr=False)
class _Source:
    from_: Annotated[int | None, option("layers", "--from", "N", "In a layer: read layer N, or 0 for the input.")] = (
        None
    )


@dataclass(eq=False, repr=False)
class _Merging:
    with_: Annotated[list[str] | None, option("layers", "--with", "N", "For add and concat: the other layers.")] = None


@dataclass(eq=False, repr=False)
class _Dense:
    units: Annotated[int | None, option("layers", "--units", "N", "For dense: the number of outputs.")] = None


@dataclass(eq=False, repr=False)
class _Norm:
    weights: Annotated[
        Text, option("layers", "--weights", "FILE:PREFIX", "For batchnorm: its arrays in an .npz or .safetensors file.")
    ] = None
    epsilon: Annotated[
        float | None, option("layers", "--epsilon", "E", "For batchnorm. Default: 1e-5, or 1e-3 for Keras's arrays.")
    ] = None


_ANY = (TypeOptions, _Source)
_QUANTIZED = (QuantizingOptions, QuantizedKernelOptions)
LAYER_OPTIONS: dict[str, tuple[type, ...]] = {
    "conv": (WeightOptions, FilterOptions, WindowOptions, KernelOptions, ActivationOptions, *_QUANTIZED, *_ANY),
    "pool": (WindowOptions, PoolOptions, QuantizingOptions, *_ANY),
    "dense": (_Dense, WeightOptions, ActivationOptions, *_QUANTIZED, *_ANY),
    "flatten": _ANY,
    "batchnorm": (_Norm, ActivationOptions, *_ANY),
    "activation": (ActivationOptions, QuantizingOptions, *_ANY),
    "add": (_Merging, ActivationOptions, QuantizingOptions, *_ANY),
    "concat": (_Merging, ActivationOptions, *_ANY),
}

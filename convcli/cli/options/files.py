"""What is read, what is written, and what is shown of the work."""

from dataclasses import dataclass
from typing import Annotated

import typer

from convcli.cli.groups import option, switch
from convcli.cli.options.window import Json, Layout, Text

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

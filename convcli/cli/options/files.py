"""What is read, what is written, and what is shown of the work."""

from dataclasses import dataclass
from typing import Annotated

import typer

from convcli.cli.groups import option, switch
from convcli.cli.options.window import Json, Layout

_INPUT, _OUTPUT, _INSIDE, _TRAINING = "Input", "Output", "Looking inside", "Training"
_ONE_INPUT = "A picture, a tensor file, a text matrix, - or a matrix like '1,2;3,4'."

Text = str | None
Input = Annotated[str, typer.Argument(metavar="INPUT", help=_ONE_INPUT, show_default=False)]
Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help=_ONE_INPUT, show_default=False)]


@dataclass(eq=False, repr=False)
class InputOptions:
    layout: Layout = None
    scale: Annotated[Text, option(_INPUT, "--scale", "S", "Read x as (x * scale - mean) / std, such as 1/255.")] = None
    mean: Annotated[Text, option(_INPUT, "--mean", "M", "One number, or one per channel.")] = None
    std: Annotated[Text, option(_INPUT, "--std", "S", "One number, or one per channel.")] = None
    bgr: Annotated[bool, switch(_INPUT, "bgr", "Reverse the colour channels, as OpenCV does.")] = False
    alpha: Annotated[str, option(_INPUT, "--alpha", "auto|channel", "channel treats alpha as plain data.")] = "auto"


@dataclass(eq=False, repr=False)
class OutputOptions:
    output: Annotated[Text, option(_OUTPUT, "--output -o", "FILE", "A file, a folder/ or - for standard output.")] = (
        None
    )
    format: Annotated[
        Text, option(_OUTPUT, "--format", "NAME", "npy, csv, json, hex, mem, bin, h, png, jpg, tif, ...")
    ] = None
    output_layout: Annotated[
        Text, option(_OUTPUT, "--output-layout", "nchw|nhwc", "If it is not to be the input's.")
    ] = None
    range: Annotated[
        str, option(_OUTPUT, "--range", "RULE", "How values become pixels: auto, clip, abs or stretch.")
    ] = "auto"
    grid: Annotated[bool, switch(_OUTPUT, "grid", "Write the channels as a grid of tiles.")] = False
    quality: Annotated[int, option(_OUTPUT, "--quality", "Q", "For JPEG, WebP and AVIF.", min=1, max=100)] = 92
    metadata: Annotated[
        Text, option(_OUTPUT, "--metadata", "LEVEL", "A photo's data to keep: none, basic or all (with the location).")
    ] = None
    force: Annotated[bool, switch(_OUTPUT, "force", "Allow writing over an input.")] = False
    json: Json = False
    steps: Annotated[bool | None, switch(_OUTPUT, "steps", "Print the matrices. On by default without -o.")] = None
    quiet: Annotated[bool, switch(_OUTPUT, "quiet", "Print no summary and no tables.", "-q")] = False
    threads: Annotated[int | None, option(_OUTPUT, "--threads", "N", "Use at most N cores.", min=1)] = None


@dataclass(eq=False, repr=False)
class InspectOptions:
    explain: Annotated[
        Text, option(_INSIDE, "--explain", "INDEX", "Work out one output value by hand, such as 0,1,2.")
    ] = None
    check: Annotated[
        list[str] | None,
        option(_INSIDE, "--check", "FILE", "Compare another result with ours, and say why it differs. Repeat it."),
    ] = None
    check_type: Annotated[
        Text, option(_INSIDE, "--check-type", "TYPE", "The words of a .bin or .hex file, if not the result's.")
    ] = None
    rtol: Annotated[
        float | None, option(_INSIDE, "--rtol", "R", "Allow a difference of atol + rtol * |ours|.", min=0)
    ] = None
    atol: Annotated[float | None, option(_INSIDE, "--atol", "A", "See --rtol.", min=0)] = None
    dump: Annotated[Text, option(_INSIDE, "--dump", "DIR", "Store every stage there, in --format.")] = None
    dout: Annotated[
        Text, option(_TRAINING, "--dout", "GRADIENT", "Run backward from this: a file, a matrix or ones.")
    ] = None
    grads: Annotated[Text, option(_TRAINING, "--grads", "FILE.npz", "Store dx, dW and db.")] = None
    lr: Annotated[float | None, option(_TRAINING, "--lr", "RATE", "Take one descent step, and store W and b too.")] = (
        None
    )

"""filter."""

from typing import Annotated

import typer

from convcli.cli.groups import option, switch
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options.files import COMPRESSION_HELP, QUALITY_HELP, InputOptions, OutputOptions
from convcli.cli.options.window import Text
from convcli.errors import ConvError

_INPUT = "A picture, a folder of them, or - for standard input."


def filter(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help=_INPUT, show_default=False)],
    kernel: Annotated[
        list[str] | None, option("", "--kernel -k", "KERNEL", "A name (see 'convcli kernels'), a matrix or a file.")
    ] = None,
    output: Annotated[Text, option("", "--output -o", "OUT", "A file, a folder/ or - for standard output.")] = None,
    format: Annotated[Text, option("", "--format", "NAME", "png, jpg, tif, webp, ... Default: the input's.")] = None,
    grey: Annotated[
        bool, option("", "--grey/--no-grey --gray/--no-gray", None, "Turn colour into grey first.")
    ] = False,
    bits: Annotated[Text, option("", "--bits", "8|16", "The depth. Default: the input's.")] = None,
    quality: Annotated[int | None, option("", "--quality", "Q", QUALITY_HELP, min=1, max=100)] = None,
    compression: Annotated[Text, option("", "--compression", "NAME", COMPRESSION_HELP)] = None,
    metadata: Annotated[
        Text,
        option(
            "", "--metadata", "LEVEL", "none; basic (the default): date, camera, author; or all, with the location."
        ),
    ] = None,
    range: Annotated[str, option("", "--range", "RULE", "Values to pixels: clip, abs or stretch.")] = "auto",
    pad_mode: Annotated[str, option("", "--pad-mode", "MODE", "Or zeros, reflect, symmetric or wrap.")] = "edge",
    skip_existing: Annotated[
        bool, switch("", "skip-existing", "Leave outputs that are newer than their inputs.")
    ] = False,
    force: Annotated[bool, switch("", "force", "Allow writing over an input.")] = False,
    json: Annotated[bool, switch("", "json", "Print one JSON object per file.")] = False,
    quiet: Annotated[bool, switch("", "quiet", "Print only errors.", "-q")] = False,
    threads: Annotated[int | None, option("", "--threads", "N", "Use at most N cores.", min=1)] = None,
) -> int:
    """Filter pictures as an editor does: the size is kept, and kernels apply in turn.

    convcli filter photo.jpg -k 'gaussian(2)' -o soft.jpg
    convcli filter photo.jpg --grey -k 'gaussian(1)' -k sobel -o edges.png
    convcli filter photos -k 'unsharp(2, 0.7)' -o sharp/ --skip-existing
    """
    if not (kernel or grey or bits or format or compression):
        raise ConvError(
            "there is no kernel",
            "Give one, such as -k sharpen, or -k identity just to convert. 'convcli kernels' lists them.",
        )
    if output is None:
        raise ConvError("there is no output", "Give -o FILE, -o FOLDER/ or -o - for standard output.")
    from convcli.cli.jobs.inputs import InputFiles

    files = InputFiles(inputs, threads)  # before the other imports, which then overlap with decoding
    from convcli.cli.jobs.filter import FilterJob

    lines = [LayerLine("conv", {"kernel": each, "pad": "same", "pad_mode": pad_mode}) for each in kernel or []]
    writing = OutputOptions(
        output=output,
        format=format,
        range=range,
        bits=bits,
        quality=quality,
        compression=compression,
        metadata=metadata,
        force=force,
        json=json,
        quiet=quiet,
        threads=threads,
    )
    return FilterJob(lines, InputOptions(layout="nhwc", grey=grey), writing, skip_existing).run(files)

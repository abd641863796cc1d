"""Every command but `shape`. A command's docstring is its help: what it does, and then examples.

The jobs are imported inside the commands, so that --help does not load NumPy.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from convcli import notation
from convcli.cli.groups import option, parser, switch
from convcli.cli.help import TOPICS, command_sections, topic_sections
from convcli.cli.layer_lines import LayerLine, read_layers
from convcli.cli.options import (
    COMPRESSION_HELP,
    LINEAR_HELP,
    MISSING_HELP,
    QUALITY_HELP,
    ConvFlags,
    FigureFileOption,
    FigureOptions,
    InputArgument,
    InputArguments,
    InputOptions,
    InspectOptions,
    JsonOption,
    KernelLayoutOption,
    LayerFileOption,
    LayerOption,
    LayoutOption,
    ModelOptions,
    OutputOptions,
    PoolFlags,
    SeedOption,
    WindowFlags,
)
from convcli.cli.quoting import last_row_of, with_quote_hint
from convcli.display import terminal
from convcli.errors import ConvError, one_of
from convcli.layers.settings import SETTINGS_OF_KIND
from convcli.notation import up_to

_PICTURES_HELP = "A picture, a folder of them, or - for standard input."
_ARCHIVES_AND_MODELS = (".npz", ".safetensors", ".tflite", ".onnx")
_TOPIC_ALIASES = {"models": "layers", "networks": "layers"}

TopicArgument = Annotated[str, typer.Argument(metavar="[TOPIC]", help="A topic, or a command for all of its flags.")]
AmendOption = Annotated[
    list[str] | None,
    option(
        "layers", "--amend", "'N: FLAGS'", "Add flags to layer N, as in '1: --flip'. N may be all: each conv and dense."
    ),
]


def conv(
    inputs: InputArguments,
    settings: ConvFlags,
    input_options: InputOptions,
    output_options: OutputOptions,
    inspect: InspectOptions,
    figure: FigureOptions,
) -> int:
    """Apply a kernel or a convolution layer. A plain kernel filters each channel on its own; --filters or a layer's
    weights sum the channels. As in Keras and PyTorch, the kernel is not flipped.

    convcli conv image.png --kernel ones2x2
    convcli conv x.npy --layout nchw --kernel w.npy --pad 1 -o y.npy
    convcli conv '1,2,3;4,5,6' --kernel '1,0;0,-1' --explain 0,1 --figure sum.png
    convcli conv x.npy --layout nchw --kernel w.npy --check theirs.npy
    """
    line = LayerLine("conv", settings)
    return _run_layers(inputs, lambda: [line], input_options, output_options, inspect, figure)


def pool(
    inputs: InputArguments,
    settings: PoolFlags,
    input_options: InputOptions,
    output_options: OutputOptions,
    inspect: InspectOptions,
    figure: FigureOptions,
) -> int:
    """Take the maximum, the average or the median of each window, which is 2 wide unless --size is given.

    convcli pool '1,2,3,4;5,6,7,8' --size 2
    convcli pool y.npy --layout nchw --size 3 --stride 2 --pad 1 -o z.npy
    convcli pool photo.jpg --mode avg --size 4 -o small.jpg
    """
    line = LayerLine("pool", settings)
    return _run_layers(inputs, lambda: [line], input_options, output_options, inspect, figure)


def run(
    inputs: InputArguments,
    *,
    layer: LayerOption = None,
    layer_file: LayerFileOption = None,
    model: ModelOptions,
    amend: AmendOption = None,
    input_options: InputOptions,
    output_options: OutputOptions,
    inspect: InspectOptions,
) -> int:
    """Apply a model, or a network of conv, pool, dense, flatten, batchnorm, activation, add and concat layers. Every
    layer is checked before any work is done.

    convcli run image.png --layer 'conv --kernel sobel-x' --layer pool
    convcli run x.npy --layer 'conv --kernel w.npy --pad 1' --layer 'add --with 0'
    convcli run x.npy --layer-file net.txt --dout ones --grads g.npz
    convcli run x.npy --model kws.tflite --check my-dumps/
    """
    model.require_one_source(bool(layer or layer_file))
    if model.model is not None:
        from convcli.cli.jobs.inputs import InputFiles
        from convcli.cli.jobs.models import ModelJob

        job = ModelJob(model, amend or [], input_options, output_options, inspect)
        return job.run(InputFiles(inputs, output_options.threads))

    def read_lines() -> list[LayerLine]:
        return up_to(read_layers(layer_file, layer or [], amend or []), model.until)

    return _run_layers(
        inputs,
        read_lines,
        input_options,
        output_options,
        inspect,
        FigureOptions(),
        numbered=True,
        layer_file=layer_file,
    )


def filter(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help=_PICTURES_HELP, show_default=False)],
    kernel: Annotated[
        list[str] | None, option("", "--kernel -k", "KERNEL", "A name (see 'convcli kernels'), a matrix or a file.")
    ] = None,
    output: Annotated[
        str | None, option("", "--output -o", "OUT", "A file, a folder/ or - for standard output.")
    ] = None,
    format: Annotated[
        str | None, option("", "--format", "NAME", "png, jpg, tif, webp, ... Default: the input's.")
    ] = None,
    grey: Annotated[
        bool, option("", "--grey/--no-grey --gray/--no-gray", None, "Turn colour into grey first.")
    ] = False,
    linear: Annotated[bool, switch("", "linear", LINEAR_HELP)] = False,
    missing: Annotated[str, option("", "--missing", "RULE", f"{MISSING_HELP} Default: ignore.")] = "ignore",
    bits: Annotated[str | None, option("", "--bits", "8|16", "The depth. Default: the input's.")] = None,
    quality: Annotated[int | None, option("", "--quality", "Q", QUALITY_HELP, min=1, max=100)] = None,
    compression: Annotated[str | None, option("", "--compression", "NAME", COMPRESSION_HELP)] = None,
    metadata: Annotated[
        str | None,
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
    seed: SeedOption = 0,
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
        error = ConvError(
            "filter needs a place to save the result", "Add -o FILE, -o FOLDER/, or -o - for standard output."
        )
        raise with_quote_hint(error) if last_row_of("--kernel", "-k") else error
    from convcli.cli.jobs.inputs import InputFiles

    files = InputFiles(inputs, threads)  # Decoding starts here, and overlaps with the next import.
    from convcli.cli.jobs.filter import FilterJob

    lines = [LayerLine("conv", {"kernel": name, "pad": "same", "pad_mode": pad_mode}) for name in kernel or []]
    output_options = OutputOptions(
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
    input_options = InputOptions(layout="channels_last", grey=grey, linear=linear, missing=missing, seed=seed)
    return FilterJob(lines, input_options, output_options, skip_existing).run(files)


def im2col(
    source: InputArgument, window: WindowFlags, input_options: InputOptions, output_options: OutputOptions
) -> int:
    """Unfold an input into a matrix: a row per output position (N, OH, OW), and a column per (C, FH, FW).

    convcli im2col '1,2,3;4,5,6;7,8,9' --size 2
    convcli im2col x.npy --layout nchw --size 3 --pad 1 -o col.npy
    """
    from convcli.cli.jobs.arrays import Im2colJob
    from convcli.cli.jobs.inputs import InputFiles

    return Im2colJob(window, input_options, output_options).run(InputFiles([source], output_options.threads))


def col2im(
    col: Annotated[str, typer.Argument(metavar="COL", help="A matrix, as im2col makes it.", show_default=False)],
    shape: Annotated[
        str, option("", "--shape", "SHAPE", "The shape to fold into, such as 1,1,3,3.", show_default=False)
    ],
    window: WindowFlags,
    output_options: OutputOptions,
    layout: LayoutOption = None,
    seed: SeedOption = 0,
) -> int:
    """Fold a matrix of windows back. Where windows overlap their cells add up: this is im2col's adjoint, not its
    inverse.

    convcli col2im '1,2,4,5;2,3,5,6' --shape 2,3 --size 2
    convcli col2im col.npy --shape 1,3,8,8 --size 3 --pad 1 -o x.npy
    """
    from convcli.cli.jobs.arrays import Col2imJob
    from convcli.cli.jobs.inputs import InputFiles

    sizes = notation.parse_integers(shape, "--shape", range(1, 6), 1, "3,3 or 1,1,3,3")
    job = Col2imJob(sizes, window, InputOptions(layout, seed=seed), output_options)
    return job.run(InputFiles([col], output_options.threads))


def show(inputs: InputArguments, input_options: InputOptions, output_options: OutputOptions) -> int:
    """Print a file's shape, type, range and values, with a preview. With -o, convert it. Of a model or an
    archive, list what it holds.

    convcli show image.png
    convcli show model.safetensors:conv1.weight
    convcli show image.png --layout nchw --scale 1/255 -o x.npy
    """
    from convcli.cli.jobs.arrays import ShowJob
    from convcli.cli.jobs.inputs import InputFiles

    if len(inputs) == 1 and output_options.output is None and inputs[0].lower().endswith(_ARCHIVES_AND_MODELS):
        from convcli.cli.jobs.listing import holds_many_arrays, show_contents

        if holds_many_arrays(inputs[0]):
            show_contents(Path(inputs[0]), output_options.json)
            return 0
    return ShowJob(input_options, output_options).run(InputFiles(inputs, output_options.threads))


def kernels(
    name: Annotated[
        str | None, typer.Argument(metavar="[KERNEL]", help="A name, a matrix or a file.", show_default=False)
    ] = None,
    figure: FigureFileOption = None,
    kernel_layout: KernelLayoutOption = None,
    json: JsonOption = False,
    seed: SeedOption = 0,
) -> None:
    """List the named kernels, or print one. --figure draws a kernel, or a layer's filters, enlarged.

    convcli kernels
    convcli kernels sobel-x
    convcli kernels 'gaussian(0.8)' --json
    convcli kernels model.safetensors:conv1.weight --figure filters.png
    """
    from convcli.cli.jobs.arrays import list_kernels, show_kernel

    if name is not None:
        show_kernel(name, kernel_layout, figure, json, seed)
    elif figure is not None:
        raise ConvError("--figure needs a kernel to draw", "Name one, as in: convcli kernels sobel-x --figure k.png")
    else:
        list_kernels(json)


def help(context: typer.Context, topic: TopicArgument = "help") -> None:
    """Print the flags on one topic.

    convcli help training
    convcli help conv
    """
    commands = context.find_root().command.commands  # type: ignore[attr-defined]
    name = one_of("topic", _TOPIC_ALIASES.get(topic, topic), [*TOPICS, *commands])
    if name in TOPICS:
        terminal.show(topic_sections(name, [*commands.values(), *map(parser, SETTINGS_OF_KIND)]), sys.stdout)
    else:
        terminal.show(command_sections(commands[name], f"convcli {name}", in_full=True), sys.stdout)


def _run_layers(
    inputs: list[str],
    read_lines: Callable[[], list[LayerLine]],
    input_options: InputOptions,
    output_options: OutputOptions,
    inspect: InspectOptions,
    figure: FigureOptions,
    numbered: bool = False,
    layer_file: str | None = None,
) -> int:
    """Carry out conv, pool or run. The layers are read late, so that this too overlaps with decoding."""
    from convcli.cli.jobs.inputs import InputFiles

    files = InputFiles(inputs, output_options.threads)  # Decoding starts here, and overlaps with the next import.
    from convcli.cli.jobs.layers import LayerJob

    return LayerJob(read_lines(), input_options, output_options, inspect, figure, numbered, layer_file).run(files)

"""Every command but `shape`. A command's docstring is its help: what it does, and then examples.

The jobs are imported inside the commands, so that --help does not load NumPy.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from convcli import notation
from convcli.cli.flags import last_row_of, with_quote_hint
from convcli.cli.groups import option, switch
from convcli.cli.layer_lines import LayerLine, read_layers
from convcli.cli.options import (
    BITS_HELP,
    COMPRESSION_HELP,
    FORCE_HELP,
    GREY_HELP,
    LINEAR_HELP,
    METADATA_HELP,
    MISSING_HELP,
    OUTPUT_HELP,
    QUALITY_HELP,
    THREADS_HELP,
    BlankOption,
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
from convcli.display import terminal
from convcli.errors import ConvError
from convcli.notation import up_to

_PICTURES_HELP = "A picture, a folder of pictures, or - for standard input."
_ARCHIVES_AND_MODELS = (".npz", ".safetensors", ".tflite", ".onnx")

HelpArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[WORD]", help="What you want to know about. A flag needs no dashes.")
]
AmendOption = Annotated[
    list[str] | None,
    option(
        "layers",
        "--amend",
        "'N: FLAGS'",
        "Add flags to layer N, as in '1: --flip'. Write 'all: --flip' to change every conv and dense layer.",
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
    """Slide a kernel over the input. At each position, multiply cell by cell and add up. As in Keras and PyTorch, the
    kernel is not flipped.

    convcli conv samples/image.png --kernel ones2x2
    convcli conv '1,2,3;4,5,6' --kernel '1,0;0,-1' --explain 0,1
    convcli conv random:5x5 --filters 2 --size 3 --pad 1 --figure window.gif
    convcli conv samples/x.npy --layout nchw --kernel samples/w.npy -o y.npy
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
    """Slide a window over the input, and keep one value from each position. By default the window is 2x2, and the
    largest value is kept.

    convcli pool '1,2,3,4;5,6,7,8' --size 2
    convcli pool samples/x.npy --layout nchw --size 3 --stride 2 --pad 1 -o y.npy
    convcli pool samples/photo.jpg --mode avg --size 4 -o small.jpg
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
    figure: FigureFileOption = None,
    blank: BlankOption = False,
) -> int:
    """Run several layers, one after another, or run a model file. The kinds of layer are conv, pool, dense, flatten,
    batchnorm, activation, add and concat. convcli checks all layers before it starts the work.

    convcli run samples/image.png --layer 'conv --kernel sobel-x' --layer pool
    convcli run random:4x4 --layer 'conv -k box3 --pad 1' --layer 'add --with 0'
    convcli run random:28x28 --layer-file samples/lenet.txt -o scores.npy
    convcli run samples/models/x.npy --model samples/models/tiny.tflite
    """
    model.require_one_source(bool(layer or layer_file))
    figure_options = FigureOptions(figure, blank=blank)
    if model.model is not None:
        from convcli.cli.jobs.inputs import InputFiles
        from convcli.cli.jobs.models import ModelJob

        job = ModelJob(model, amend or [], input_options, output_options, inspect, figure_options)
        return job.run(InputFiles(inputs, output_options.threads))

    def read_lines() -> list[LayerLine]:
        return up_to(read_layers(layer_file, layer or [], amend or []), model.until)

    return _run_layers(
        inputs,
        read_lines,
        input_options,
        output_options,
        inspect,
        figure_options,
        numbered=True,
        layer_file=layer_file,
    )


def filter(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help=_PICTURES_HELP, show_default=False)],
    kernel: Annotated[
        list[str] | None,
        option(
            "",
            "--kernel -k",
            "KERNEL",
            "The filter: a name, a matrix in quotes, or a file. Run 'convcli kernels' to see the names. Repeat "
            "this flag to apply several filters, one after another.",
        ),
    ] = None,
    output: Annotated[str | None, option("", "--output -o", "OUT", OUTPUT_HELP)] = None,
    format: Annotated[
        str | None,
        option("", "--format", "NAME", "The format to save, such as png, jpg, tif or webp. Default: as in the input."),
    ] = None,
    grey: Annotated[bool, option("", "--grey/--no-grey --gray/--no-gray", None, GREY_HELP)] = False,
    linear: Annotated[bool, switch("", "linear", LINEAR_HELP)] = False,
    missing: Annotated[str, option("", "--missing", "RULE", MISSING_HELP)] = "ignore",
    bits: Annotated[str | None, option("", "--bits", "8|16", BITS_HELP)] = None,
    quality: Annotated[int | None, option("", "--quality", "Q", QUALITY_HELP, min=1, max=100)] = None,
    compression: Annotated[str | None, option("", "--compression", "NAME", COMPRESSION_HELP)] = None,
    metadata: Annotated[
        str | None,
        option("", "--metadata", "LEVEL", f"{METADATA_HELP} Default: basic."),
    ] = None,
    range: Annotated[
        str,
        option(
            "",
            "--range",
            "RULE",
            "How to turn values into pixels: clip, abs or stretch. With clip, values that are too low or too "
            "high become black or white. With abs, the sign is dropped first. With stretch, the lowest value "
            "becomes black and the highest white.",
        ),
    ] = "auto",
    pad_mode: Annotated[
        str,
        option(
            "",
            "--pad-mode",
            "MODE",
            "What lies outside the picture, such as edge or zeros. With edge, the outermost pixels are "
            "repeated. The other modes are reflect, symmetric and wrap.",
        ),
    ] = "edge",
    skip_existing: Annotated[
        bool, switch("", "skip-existing", "Skip a picture if its output is already up to date.")
    ] = False,
    force: Annotated[bool, switch("", "force", FORCE_HELP)] = False,
    json: Annotated[bool, switch("", "json", "Print one JSON object for each file, for scripts.")] = False,
    quiet: Annotated[bool, switch("", "quiet", "Print only errors.", "-q")] = False,
    threads: Annotated[int | None, option("", "--threads", "N", THREADS_HELP, min=1)] = None,
    seed: SeedOption = 0,
) -> int:
    """Filter pictures, as a photo editor does. The result has the same size as the input. Repeat --kernel to apply
    several filters, one after another.

    convcli filter samples/photo.jpg -k 'gaussian(2)' -o soft.jpg
    convcli filter samples/photo.jpg --grey -k box3 -k sobel -o edges.png
    convcli filter samples -k 'unsharp(2, 0.7)' -o sharp/ --skip-existing
    """
    if not (kernel or grey or bits or format or compression):
        raise ConvError(
            "there is no kernel",
            "Add one, such as -k sharpen. To only convert a picture, use -k identity. Run 'convcli kernels' "
            "to see the names.",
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
    """Copy each window of the input into one row of a matrix, called col. The matrix has N*OH*OW rows: one for each
    position of the window. It has C*FH*FW columns: one for each cell of the window in each channel.

    convcli im2col '1,2,3;4,5,6;7,8,9' --size 2
    convcli im2col samples/x.npy --layout nchw --size 3 --pad 1 -o col.npy
    """
    from convcli.cli.jobs.arrays import Im2colJob
    from convcli.cli.jobs.inputs import InputFiles

    return Im2colJob(window, input_options, output_options).run(InputFiles([source], output_options.threads))


def col2im(
    col: Annotated[
        str,
        typer.Argument(
            metavar="COL", help="A matrix with one window in each row, as im2col makes it.", show_default=False
        ),
    ],
    shape: Annotated[
        str, option("", "--shape", "SHAPE", "The shape of the output, such as 3,3 or 1,1,3,3.", show_default=False)
    ],
    window: WindowFlags,
    output_options: OutputOptions,
    layout: LayoutOption = None,
    seed: SeedOption = 0,
) -> int:
    """Put each row of a col matrix back at the place of its window. Where windows overlap, their values are added. So
    col2im after im2col does not always give the original input. The backward pass uses col2im.

    convcli col2im '1,2,4,5;2,3,5,6' --shape 2,3 --size 2
    convcli col2im random:64x27 --shape 1,3,8,8 --size 3 --pad 1 -o x.npy
    """
    from convcli.cli.jobs.arrays import Col2imJob
    from convcli.cli.jobs.inputs import InputFiles

    sizes = notation.parse_integers(shape, "--shape", range(1, 6), 1, "3,3 or 1,1,3,3")
    job = Col2imJob(sizes, window, InputOptions(layout, seed=seed), output_options)
    return job.run(InputFiles([col], output_options.threads))


def show(inputs: InputArguments, input_options: InputOptions, output_options: OutputOptions) -> int:
    """Print the shape, the number type and the values of a file. Add -o to convert the file to another format. For a
    model, or a file with several arrays, show lists what is inside.

    convcli show samples/image.png
    convcli show random:int8:4x4 --seed 1
    convcli show samples/models/tiny.tflite
    convcli show samples/image.png --layout nchw --scale 1/255 -o x.npy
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
        str | None,
        typer.Argument(
            metavar="[KERNEL]", help="The name of a kernel, a matrix in quotes, or a file.", show_default=False
        ),
    ] = None,
    figure: FigureFileOption = None,
    kernel_layout: KernelLayoutOption = None,
    json: JsonOption = False,
    seed: SeedOption = 0,
) -> None:
    """List the kernels that have a name, or print the weights of one kernel. Add --figure to draw a kernel, or all
    the filters of a layer.

    convcli kernels
    convcli kernels sobel-x
    convcli kernels 'gaussian(0.8)' --json
    convcli kernels samples/w.npy --kernel-layout oihw --figure filters.png
    """
    from convcli.cli.jobs.arrays import list_kernels, show_kernel

    if name is not None:
        show_kernel(name, kernel_layout, figure, json, seed)
    elif figure is not None:
        raise ConvError("--figure needs a kernel to draw", "For example: convcli kernels sobel-x --figure kernel.png")
    else:
        list_kernels(json)


def help(context: typer.Context, words: HelpArgument = None) -> None:
    """Explain a term, a flag, a command or a topic. Run 'convcli help glossary' to see all the terms.

    convcli help padding
    convcli help receptive field
    convcli help --stride
    convcli help training
    convcli help conv
    """
    from convcli.cli.lookup import sections_about

    terminal.show(sections_about(" ".join(words or ["help"]), context.find_root().command), sys.stdout)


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

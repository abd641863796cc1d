"""im2col, col2im, show and kernels."""

from pathlib import Path
from typing import Annotated

import typer

from convcli import notation
from convcli.cli.groups import option
from convcli.cli.options.files import Input, InputOptions, Inputs, OutputOptions
from convcli.cli.options.layers import KernelLayout
from convcli.cli.options.window import FigureFile, Json, Layout, WindowOptions
from convcli.errors import ConvError


def im2col(source: Input, window: WindowOptions, reading: InputOptions, writing: OutputOptions) -> int:
    """Unfold an input into a matrix: a row per output position (N, OH, OW), and a column per (C, FH, FW).

    convcli im2col '1,2,3;4,5,6;7,8,9' --size 2
    convcli im2col x.npy --layout nchw --size 3 --pad 1 -o col.npy
    """
    from convcli.cli.jobs.arrays import Im2colJob
    from convcli.cli.jobs.inputs import InputFiles

    return Im2colJob(window, reading, writing).run(InputFiles([source], writing.threads))


def col2im(
    col: Annotated[str, typer.Argument(metavar="COL", help="A matrix, as im2col makes it.", show_default=False)],
    shape: Annotated[
        str, option("", "--shape", "SHAPE", "The shape to fold into, such as 1,1,3,3.", show_default=False)
    ],
    window: WindowOptions,
    writing: OutputOptions,
    layout: Layout = None,
) -> int:
    """Fold a matrix of windows back. Where windows overlap their cells add up: this is im2col's adjoint, not its
    inverse.

    convcli col2im '1,2,4,5;2,3,5,6' --shape 2,3 --size 2
    convcli col2im col.npy --shape 1,3,8,8 --size 3 --pad 1 -o x.npy
    """
    from convcli.cli.jobs.arrays import Col2imJob
    from convcli.cli.jobs.inputs import InputFiles

    sizes = notation.whole_numbers(shape, "--shape", range(1, 6), 1, "3,3 or 1,1,3,3")
    return Col2imJob(sizes, window, InputOptions(layout), writing).run(InputFiles([col], writing.threads))


def show(inputs: Inputs, reading: InputOptions, writing: OutputOptions) -> int:
    """Print a file's shape, type, range and values, with a preview. With -o, convert it. Of a model or an
    archive, list what it holds.

    convcli show image.png
    convcli show model.safetensors:conv1.weight
    convcli show image.png --layout nchw --scale 1/255 -o x.npy
    """
    from convcli.cli.jobs.arrays import ShowJob
    from convcli.cli.jobs.inputs import InputFiles

    if (
        len(inputs) == 1
        and writing.output is None
        and inputs[0].lower().endswith((".npz", ".safetensors", ".tflite", ".onnx"))
    ):
        from convcli.cli.jobs.listing import holds_many, show_contents

        if holds_many(inputs[0]):
            show_contents(Path(inputs[0]), writing.json)
            return 0
    return ShowJob(reading, writing).run(InputFiles(inputs, writing.threads))


def kernels(
    name: Annotated[
        str | None, typer.Argument(metavar="[KERNEL]", help="A name, a matrix or a file.", show_default=False)
    ] = None,
    figure: FigureFile = None,
    kernel_layout: KernelLayout = None,
    json: Json = False,
) -> None:
    """List the named kernels, or print one. --figure draws a kernel, or a layer's filters, enlarged.

    convcli kernels
    convcli kernels sobel-x
    convcli kernels 'gaussian(0.8)' --json
    convcli kernels model.safetensors:conv1.weight --figure filters.png
    """
    from convcli.cli.jobs.kernels import list_kernels, show_kernel

    if name is not None:
        show_kernel(name, kernel_layout, figure, json)
    elif figure is not None:
        raise ConvError("--figure needs a kernel to draw", "Name one, as in: convcli kernels sobel-x --figure k.png")
    else:
        list_kernels(json)

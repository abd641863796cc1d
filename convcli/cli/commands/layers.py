"""conv, pool and run."""

from collections.abc import Callable
from typing import Annotated

from convcli.cli.groups import option
from convcli.cli.layer_lines import LayerLine, read_layers
from convcli.cli.options.files import InputOptions, Inputs, InspectOptions, OutputOptions
from convcli.cli.options.layers import (
    ActivationOptions,
    KernelOptions,
    PoolOptions,
    QuantizedKernelOptions,
    QuantizingOptions,
    TypeOptions,
    WeightOptions,
)
from convcli.cli.options.window import FigureOptions, FilterOptions, LayerFile, Layers, ModelOptions, WindowOptions
from convcli.notation import up_to

Amendments = Annotated[
    list[str] | None,
    option(
        "layers", "--amend", "'N: FLAGS'", "Add flags to layer N, as in '1: --flip'. N may be all: each conv and dense."
    ),
]


def conv(
    inputs: Inputs,
    weights: WeightOptions,
    filters: FilterOptions,
    window: WindowOptions,
    kernel: KernelOptions,
    activation: ActivationOptions,
    quantizing: QuantizingOptions,
    quantized_kernel: QuantizedKernelOptions,
    types: TypeOptions,
    reading: InputOptions,
    writing: OutputOptions,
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
    line = LayerLine.of("conv", weights, filters, window, kernel, activation, quantizing, quantized_kernel, types)
    return _run(inputs, lambda: [line], reading, writing, inspect, figure)


def pool(
    inputs: Inputs,
    window: WindowOptions,
    pooling: PoolOptions,
    quantizing: QuantizingOptions,
    types: TypeOptions,
    reading: InputOptions,
    writing: OutputOptions,
    inspect: InspectOptions,
    figure: FigureOptions,
) -> int:
    """Take the maximum or the average of each window, which is 2 wide unless --size is given.

    convcli pool '1,2,3,4;5,6,7,8' --size 2
    convcli pool y.npy --layout nchw --size 3 --stride 2 --pad 1 -o z.npy
    convcli pool photo.jpg --mode avg --size 4 -o small.jpg
    """
    line = LayerLine.of("pool", window, pooling, quantizing, types)
    return _run(inputs, lambda: [line], reading, writing, inspect, figure)


def run(
    inputs: Inputs,
    *,
    layer: Layers = None,
    layer_file: LayerFile = None,
    model: ModelOptions,
    amend: Amendments = None,
    reading: InputOptions,
    writing: OutputOptions,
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

        return ModelJob(model, amend or [], reading, writing, inspect).run(InputFiles(inputs, writing.threads))

    def lines() -> list[LayerLine]:
        return up_to(read_layers(layer_file, layer or [], amend or []), model.until)

    return _run(inputs, lines, reading, writing, inspect, FigureOptions(), True, layer_file)


def _run(
    inputs: list[str],
    lines: Callable[[], list[LayerLine]],
    reading: InputOptions,
    writing: OutputOptions,
    inspect: InspectOptions,
    figure: FigureOptions,
    numbered: bool = False,
    layer_file: str | None = None,
) -> int:
    from convcli.cli.jobs.inputs import InputFiles

    files = InputFiles(inputs, writing.threads)  # before the other imports, which then overlap with decoding
    from convcli.cli.jobs.layers import LayerJob

    return LayerJob(lines(), reading, writing, inspect, figure, numbered, layer_file).run(files)

"""conv, pool and run."""

from typing import Annotated

from convcli.cli.groups import option
from convcli.cli.options.files import InputOptions, Inputs, InspectOptions, OutputOptions
from convcli.cli.options.layers import ConvOptions, LayerOptions, PoolOptions
from convcli.cli.options.window import LayerFile, Layers

Amendments = Annotated[
    list[str] | None, option("Layers", "--amend", "'N: FLAGS'", "Add flags to layer N, such as '1: --flip'. Repeat it.")
]


def conv(
    inputs: Inputs, layer: ConvOptions, reading: InputOptions, writing: OutputOptions, inspect: InspectOptions
) -> int:
    """Apply a kernel or a convolution layer. A 2-D kernel filters each channel on its own; --filters or 4-D weights
    make a layer, which sums the channels. As in Keras and PyTorch, the kernel is not flipped.

    convcli conv image.png --kernel ones2x2
    convcli conv *.jpg --kernel sharpen --pad same --pad-mode edge -o sharp/
    convcli conv x.npy --layout nchw --kernel w.npy --bias b.npy -o y.npy
    convcli conv '1,2,3;4,5,6' --kernel '1,0;0,-1' --explain 0,1
    convcli conv x.npy --kernel w.npy --check theirs.npy
    """
    return _one_layer(inputs, layer, reading, writing, inspect)


def pool(
    inputs: Inputs, layer: PoolOptions, reading: InputOptions, writing: OutputOptions, inspect: InspectOptions
) -> int:
    """Take the maximum or the average of each window. Padding takes no part, unless --pad-value or --pad-mode
    gives it a value, or --count-pad counts it in an average.

    convcli pool '1,2,3,4;5,6,7,8' --size 2
    convcli pool y.npy --layout nchw --size 3 --stride 2 --pad 1 -o z.npy
    convcli pool photo.jpg --mode avg --size 4 -o small.jpg
    """
    return _one_layer(inputs, layer, reading, writing, inspect)


def run(
    inputs: Inputs,
    *,
    layer: Layers = None,
    layer_file: LayerFile = None,
    amend: Amendments = None,
    reading: InputOptions,
    writing: OutputOptions,
    inspect: InspectOptions,
) -> int:
    """Apply a chain of conv and pool layers. Every layer is checked before any work is done.

    convcli run image.png --layer 'conv --kernel sobel-x' --layer pool
    convcli run image.png --layer-file lenet.txt -o features.npy
    convcli run x.npy --layer-file net.txt --dout ones --grads g.npz
    """
    from convcli.cli.building import describe_chain
    from convcli.cli.jobs.inputs import InputFiles
    from convcli.cli.jobs.layers import LayerJob

    files = InputFiles(inputs, writing.threads)
    described = describe_chain(layer_file, layer or [], amend or [])
    return LayerJob(described, reading, writing, inspect, numbered=True, layer_file=layer_file).run(files)


def _one_layer(
    inputs: list[str], layer: LayerOptions, reading: InputOptions, writing: OutputOptions, inspect: InspectOptions
) -> int:
    from convcli.cli.jobs.inputs import InputFiles

    files = InputFiles(inputs, writing.threads)  # before the other imports, which then overlap with decoding
    from convcli.cli.building import Described
    from convcli.cli.jobs.layers import LayerJob

    return LayerJob([Described(layer)], reading, writing, inspect).run(files)

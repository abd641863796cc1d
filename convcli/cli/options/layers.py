"""What describes one layer, on the command line or in `--layer`."""

from dataclasses import dataclass
from typing import Annotated

from convcli.cli.groups import option, switch
from convcli.cli.options.window import WindowOptions

_KERNEL, _LAYER, _TRAINING, _POOL = "Kernel", "Layer (as in Keras's Conv2D)", "Training", "Pooling"

Dtype = Annotated[str | None, option("Output", "--dtype", "TYPE", "The result's type, such as int16 or float64.")]
Text = str | None


@dataclass(eq=False, repr=False)
class _KernelOptions:
    kernel: Annotated[
        Text,
        option(
            _KERNEL, "--kernel -k", "KERNEL", "A name (see 'convcli kernels'), a matrix like '1,0;0,-1', or a file."
        ),
    ] = None
    kernel_layout: Annotated[
        Text,
        option(_KERNEL, "--kernel-layout", "ORDER", "The axes of 4-D weights: oihw (PyTorch), hwio (Keras) or ohwi."),
    ] = None
    flip: Annotated[bool, switch(_KERNEL, "flip", "Turn the kernel by 180 degrees: true convolution.")] = False
    flip_axis: Annotated[
        str, option(_KERNEL, "--flip-axis", "h|w|none", "Flip along this axis only.", show_default=False)
    ] = "none"
    transpose_kernel: Annotated[bool, switch(_KERNEL, "transpose-kernel", "Swap its rows and columns.")] = False
    reflatten: Annotated[
        Text, option(_KERNEL, "--reflatten", "FROM:TO", "Flatten in one order, read back in another: hwio:oihw.")
    ] = None
    normalize_kernel: Annotated[bool, switch(_KERNEL, "normalize-kernel", "Make each filter sum to 1.")] = False
    algorithm: Annotated[str, option(_KERNEL, "--algorithm", "auto|im2col", "im2col turns the faster paths off.")] = (
        "auto"
    )


@dataclass(eq=False, repr=False)
class ConvOptions(WindowOptions, _KernelOptions):
    filters: Annotated[
        int | None, option(_LAYER, "--filters", "N", "Make a layer of N filters, each summing all channels.")
    ] = None
    kernel_size: Annotated[Text, option(_LAYER, "--kernel-size", "K", "The window of a layer without --kernel.")] = None
    groups: Annotated[int, option(_LAYER, "--groups", "G", "Split channels and filters into G groups.")] = 1
    bias: Annotated[Text, option(_LAYER, "--bias", "B", "A number, one per filter, or a file.")] = None
    use_bias: Annotated[bool, switch(_LAYER, "use-bias", "On by default; --no-use-bias drops any bias.")] = True
    activation: Annotated[Text, option(_LAYER, "--activation", "NAME", "Such as relu, gelu or 'leaky_relu(0.1)'.")] = (
        None
    )
    kernel_initializer: Annotated[str, option(_LAYER, "--kernel-initializer", "NAME", "Such as ones or he_normal.")] = (
        "glorot_uniform"
    )
    bias_initializer: Annotated[str, option(_LAYER, "--bias-initializer", "NAME", "Such as 'constant(0.1)'.")] = "zeros"
    seed: Annotated[int, option(_LAYER, "--seed", "N", "For the initializers.")] = 0
    kernel_regularizer: Annotated[
        Text, option(_TRAINING, "--kernel-regularizer", "NAME", "l1, l2 or l1_l2, such as 'l2(0.01)'.")
    ] = None
    bias_regularizer: Annotated[Text, option(_TRAINING, "--bias-regularizer", "NAME", "The same for the bias.")] = None
    activity_regularizer: Annotated[
        Text, option(_TRAINING, "--activity-regularizer", "NAME", "The same for the output.")
    ] = None
    kernel_constraint: Annotated[
        Text,
        option(_TRAINING, "--kernel-constraint", "NAME", "max_norm, min_max_norm, non_neg or unit_norm, after --lr."),
    ] = None
    bias_constraint: Annotated[Text, option(_TRAINING, "--bias-constraint", "NAME", "The same for the bias.")] = None
    dtype: Dtype = None


@dataclass(eq=False, repr=False)
class _PoolingOptions:
    size: Annotated[str, option(_POOL, "--size --pool-size", "K", "The window: 2, or 2,3 with the height first.")] = "2"
    mode: Annotated[str, option(_POOL, "--mode", "max|avg", "What to take of each window.")] = "max"
    ceil: Annotated[bool, switch(_POOL, "ceil", "Round the output's size up, by PyTorch's rule.")] = False
    count_pad: Annotated[bool | None, switch(_POOL, "count-pad", "Count the padding in an average.")] = None


@dataclass(eq=False, repr=False)
class PoolOptions(WindowOptions, _PoolingOptions):
    dtype: Dtype = None


LayerOptions = ConvOptions | PoolOptions

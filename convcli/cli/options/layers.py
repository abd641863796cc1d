"""What describes one layer, on the command line or in `--layer`. Each field is one of a `Description`."""

from dataclasses import dataclass
from typing import Annotated, Any

from convcli.cli.groups import option, switch
from convcli.cli.options.window import FilterOptions, Text, UseBias, WindowOptions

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

"""The table of a layer's settings. Each is declared once here, and is then a flag, a Python keyword and a typed value.

`convcli shape` and `--help` read this table, so it must not load numpy. Parsers import what they need when they run.
"""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from math import inf
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from convcli import notation
from convcli.errors import ConvError, one_of, setting
from convcli.geometry import PAD_MODES, Shape
from convcli.layout import is_flat

if TYPE_CHECKING:
    from convcli.engine.arrays import Array
    from convcli.engine.word_type import WordType
    from convcli.layers.activations import Activation
    from convcli.layers.initializers import Initializer
    from convcli.layers.training import Constraint, Regularizer

type Parser[Value] = Callable[[str, Any], Value]
"""From a setting's name and what the user gave to the value that layers use. It raises a `ConvError` for bad input."""


class Family(Enum):
    """Settings that go together. A kind of layer usually takes whole families."""

    WEIGHTS = auto()
    FILTERS = auto()
    WINDOW = auto()
    KERNEL_CHANGES = auto()
    POOLING = auto()
    ACTIVATION = auto()
    TYPES = auto()
    QUANTIZING = auto()
    QUANTIZED_KERNEL = auto()
    SOURCE = auto()
    MERGING = auto()
    DENSE = auto()
    NORM = auto()
    EDGES = auto()
    MODEL = auto()


class Flag(NamedTuple):
    """How a setting appears on the command line."""

    topic: str
    """The page of `convcli help` that lists it."""
    metavar: str
    help: str
    """A command's --help prints only its first sentence, which should fit on one line."""
    type: Any = str
    aliases: str = ""


class Setting[Value]:
    """One row of the table. Reading it from a `Description` parses the user's value, once."""

    def __init__(self, family: Family, parse: Parser[Value], default: object, flag: Flag | None) -> None:
        self.family = family
        self.parse = parse
        self.default = default
        self.flag = flag

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, description: Description, owner: type) -> Value:
        given = description.given.get(self.name, self.default)
        value: Any = None if given is None else self.parse(self.name, given)
        vars(description)[self.name] = value  # Python looks there first from now on.
        return value

    def is_default(self, value: Any) -> bool:
        """None stands for the default. A number may also come as text, from NumPy, or once for each axis."""
        if value is None:
            return self.name != "seed"  # As in NumPy, a seed of None asks for other numbers each time.
        if isinstance(self.default, int):
            value = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(value, str):
                return set(value.split(",")) == {str(self.default)}
            if isinstance(value, list | tuple) and value:
                return all(self.is_default(number) for number in value)
        return isinstance(value, int | str | tuple) and value == self.default


def option[Value](family: Family, parse: Parser[Value], default: object, flag: Flag | None = None) -> Setting[Value]:
    return Setting(family, parse, default, flag)


def optional[Value](family: Family, parse: Parser[Value], flag: Flag | None = None) -> Setting[Value | None]:
    """A setting that is None unless it is given."""
    return Setting(family, parse, None, flag)


def switch(family: Family, topic: str, help: str, default: bool = False) -> Setting[bool]:
    return Setting(family, _boolean, default, Flag(topic, "", help, bool))


# The parsers.


def _boolean(name: str, value: Any) -> bool:
    return bool(value)


def _text(name: str, value: Any) -> str:
    return value


def _tuple(name: str, value: Any) -> Shape:
    return tuple(value)


def _tensor(name: str, value: Any) -> int | str:
    return value


def _tensors(name: str, value: Any) -> tuple[int | str, ...]:
    return tuple(value)


def _choice(what: str, choices: Iterable[str]) -> Parser[str]:
    return lambda name, value: one_of(what, value, choices)


def _count(name: str, value: Any) -> int:
    return notation.count(value, name, least=0 if name == "seed" else 1)


def _sizes(name: str, value: Any) -> Shape:
    return notation.sizes(value, name)


def _output_padding(name: str, value: Any) -> Shape:
    return notation.sizes(value, "output padding", least=0)


def _padding(name: str, value: Any) -> str | Shape:
    return notation.padding(value)


def _weight_axes(name: str, value: Any) -> str:
    return notation.weight_axes(value)


def _two_weight_orders(name: str, value: Any) -> tuple[str, str]:
    return notation.two_weight_orders(value)


def _array(name: str, value: Any, what: str = "") -> Array:
    from convcli.layers.dtypes import real_array

    return real_array(value, what or f"the {name}")


def _named_arrays(name: str, value: Any) -> Mapping[str, Any]:
    return value


def _number(name: str, value: Any) -> float:
    """An integer stays one, as a float might not hold it exactly."""
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, str) or _array(name, value, setting(name)).ndim:
        raise ConvError(f"{setting(name)} must be one number, not {value!r}")
    return float(value)


def _epsilon(name: str, value: Any) -> float:
    epsilon = _number(name, value)
    if not 0 <= epsilon < inf:
        raise ConvError(f"{setting(name)} must be finite and at least 0, not {epsilon:g}", "A common value is 1e-5.")
    return epsilon


def _vector(name: str, value: Any) -> Array:
    values = _array(name, value, setting(name))
    if not is_flat(values.shape):
        raise ConvError(f"{setting(name)} has shape {values.shape}", "Give one value, or one row of values.")
    if name.startswith("output") and values.size > 1:
        raise ConvError(f"{setting(name)} has {values.size} values", "Give only one value.")
    return values.ravel()


def _integers(low: int = -(2**63) + 1, high: int = 2**63 - 1) -> Parser[Array]:
    def parse(name: str, value: Any) -> Array:
        values = _vector(name, value)
        for number in values.tolist():
            if not number.is_integer():
                raise ConvError(f"{setting(name)} must be an integer, not {number:g}")
            if not low <= number <= high:
                raise ConvError(f"{setting(name)} must be from {low} to {high}, not {int(number)}")
        return values.astype("int64")

    return parse


def _scales(name: str, value: Any) -> Array:
    """Scales become float32, which is how model files hold them."""
    import numpy as np

    values = _vector(name, value)
    with np.errstate(over="ignore"):
        scales = values.astype(np.float32)
    is_valid = (scales > 0) & np.isfinite(scales)
    if not is_valid.all():
        raise ConvError(f"{setting(name)} must be above 0 and fit in float32, not {values[~is_valid][0]:g}")
    return scales


def _word_type(name: str, value: Any) -> WordType:
    from convcli.layers.dtypes import parse_result_type

    return parse_result_type(value)


def _rounding(name: str, value: Any) -> str:
    from convcli.engine.rounding import RULES

    return one_of("rounding", "half-up" if value == "single" else value, RULES)


def _overflow(name: str, value: Any) -> str:
    from convcli.engine.rounding import OVERFLOWS

    return one_of("overflow", value, OVERFLOWS)


def _activation(name: str, value: Any) -> Activation:
    from convcli.layers.activations import activation

    return activation(value)


def _initializer(name: str, value: Any) -> Initializer:
    from convcli.layers.initializers import initializer

    return initializer(value)


def _regularizer(name: str, value: Any) -> Regularizer | None:
    from convcli.layers.training import regularizer

    return regularizer(value)


def _constraint(name: str, value: Any) -> Constraint | None:
    from convcli.layers.training import constraint

    return constraint(value)


class Description:
    """A layer as its user describes it, before anything is known of its input: its kind and its settings.

    `Description("conv", stride="2,1").stride` is `(2, 1)`. The first argument of each row is the setting's family, and
    `SETTINGS_OF_KIND` says which kinds of layer take which families.
    """

    kernel = optional(
        Family.WEIGHTS,
        _array,
        Flag(
            "kernels",
            "KERNEL",
            "The weights: a name, a matrix in quotes, or a file. Examples: sobel-x, '1,0;0,-1', w.npy or "
            "random:3x3. Run 'convcli kernels' to see the names.",
            aliases="-k",
        ),
    )
    kernel_layout = optional(
        Family.WEIGHTS,
        _weight_axes,
        Flag(
            "kernels",
            "ORDER",
            "The order of the axes in the weights. Examples: oihw (PyTorch), hwio (Keras), ohwi (TFLite), oiw (1-D) "
            "or dhwio (3-D). The letter o is the output channels, and i is the input channels.",
        ),
    )
    reflatten = optional(
        Family.WEIGHTS,
        _two_weight_orders,
        Flag(
            "kernels",
            "FROM:TO",
            "Store the weights in one order of axes, and read them back in another. For example, hwio:oihw shows "
            "what happens if a program mixes up those two orders.",
        ),
    )
    bias = optional(
        Family.WEIGHTS,
        _array,
        Flag(
            "kernels",
            "B",
            "A number to add to each output value. You can also give one number per filter, such as 1,0,2, or a file.",
        ),
    )
    use_bias = switch(
        Family.WEIGHTS,
        "kernels",
        "Give the layer a bias. This is on by default. Use --no-use-bias for a layer without a bias.",
        default=True,
    )
    kernel_initializer = option(
        Family.WEIGHTS,
        _initializer,
        "glorot_uniform",
        Flag(
            "training",
            "NAME",
            "How to choose the weights if you give no --kernel. Examples: ones or he_normal. Default: "
            "glorot_uniform, which is random.",
        ),
    )
    bias_initializer = option(
        Family.WEIGHTS,
        _initializer,
        "zeros",
        Flag(
            "training",
            "NAME",
            "How to choose the bias if you give no --bias. Example: 'constant(0.1)'. Default: zeros.",
        ),
    )
    seed: Setting[int | None] = option(
        Family.WEIGHTS,
        _count,
        0,
        Flag(
            "input",
            "N",
            "Choose other random values. The same seed always gives the same values. It applies to arguments such "
            "as random:4x4, and to the weights from an initializer. Default: 0.",
            int,
        ),
    )
    kernel_regularizer = optional(
        Family.WEIGHTS,
        _regularizer,
        Flag(
            "training",
            "NAME",
            "Add a penalty for large weights to the loss. Choose l1, l2 or l1_l2. Example: 'l2(0.01)'.",
        ),
    )
    bias_regularizer = optional(
        Family.WEIGHTS,
        _regularizer,
        Flag("training", "NAME", "Add a penalty for a large bias to the loss. Example: 'l2(0.01)'."),
    )
    activity_regularizer = optional(
        Family.WEIGHTS,
        _regularizer,
        Flag("training", "NAME", "Add a penalty for large output values to the loss. Example: 'l1(0.01)'."),
    )
    kernel_constraint = optional(
        Family.WEIGHTS,
        _constraint,
        Flag(
            "training",
            "NAME",
            "Limit the weights after the update that --lr makes. Choose max_norm, min_max_norm, non_neg or unit_norm.",
        ),
    )
    bias_constraint = optional(
        Family.WEIGHTS,
        _constraint,
        Flag("training", "NAME", "Limit the bias after the update that --lr makes. Example: non_neg."),
    )

    filters = optional(
        Family.FILTERS,
        _count,
        Flag(
            "kernels",
            "N",
            "The number of filters, and so of output channels. Each filter reads all input channels and adds up the "
            "results.",
            int,
        ),
    )
    groups = option(
        Family.FILTERS,
        _count,
        1,
        Flag(
            "kernels",
            "G",
            "Split the channels and the filters into G groups. Each filter then reads only the channels of its own "
            "group. Default: 1.",
            int,
        ),
    )
    depthwise = switch(Family.FILTERS, "kernels", "Depthwise convolution: each filter reads only one channel.")
    transposed = switch(
        Family.FILTERS,
        "windows",
        "Transposed convolution, which makes the output larger. It is also called deconvolution. In PyTorch it "
        "is ConvTranspose2d.",
    )
    output_padding = option(
        Family.FILTERS,
        _output_padding,
        0,
        Flag(
            "windows", "P", "Add P rows and columns at the end of the output of a transposed convolution. Default: 0."
        ),
    )

    size = optional(
        Family.WINDOW,
        _sizes,
        Flag(
            "windows",
            "K",
            "The size of the window: 3 means 3x3. For 2 rows and 3 columns, write 2,3.",
            aliases="--kernel-size --pool-size",
        ),
    )
    stride = optional(
        Family.WINDOW,
        _sizes,
        Flag(
            "windows",
            "S",
            "How many cells the window moves in each step. For 2 down and 1 across, write 2,1. Default: 1, but "
            "pooling moves by the size of its window.",
            aliases="--strides",
        ),
    )
    pad = option(
        Family.WINDOW,
        _padding,
        0,
        Flag(
            "windows",
            "P",
            "Add a border of P cells, or 'same' to keep the size. With a stride of 2, 'same' gives half the size. "
            "The other names are valid (no border), same-lower, full and causal. Default: 0.",
            aliases="--padding",
        ),
    )
    pad_mode = option(
        Family.WINDOW,
        _choice("pad mode", PAD_MODES),
        "zeros",
        Flag(
            "windows",
            "MODE",
            "What the border holds, such as zeros or edge. For the row 1 2 3, two cells on the left are 0 0 "
            "(zeros), 1 1 (edge), 3 2 (reflect), 2 1 (symmetric) or 2 3 (wrap). Default: zeros.",
        ),
    )
    pad_value = optional(Family.WINDOW, _number, Flag("windows", "V", "Fill the border with this number.", float))
    dilation = option(
        Family.WINDOW,
        _sizes,
        1,
        Flag(
            "windows",
            "D",
            "Spread the window out: 2 reads every second cell. A 3x3 kernel then covers 5x5 cells. Default: 1.",
            aliases="--dilation-rate",
        ),
    )

    flip = switch(
        Family.KERNEL_CHANGES,
        "kernels",
        "Rotate the kernel by 180 degrees before it is used. This gives convolution as mathematics defines it.",
    )
    flip_axis = option(
        Family.KERNEL_CHANGES,
        _choice("axis", ("d", "h", "w", "none")),
        "none",
        Flag("kernels", "d|h|w|none", "Flip the kernel along one axis only: d (depth), h (height) or w (width)."),
    )
    transpose_kernel = switch(Family.KERNEL_CHANGES, "kernels", "Swap the rows and the columns of the kernel.")
    normalize_kernel = switch(
        Family.KERNEL_CHANGES,
        "kernels",
        "Divide each filter by the sum of its weights. For example, 1,2,1 becomes 0.25,0.5,0.25.",
    )
    algorithm = option(
        Family.KERNEL_CHANGES,
        _choice("algorithm", ("auto", "im2col")),
        "auto",
        Flag(
            "kernels",
            "auto|im2col",
            "How to compute the result. With auto, convcli chooses a fast method. With im2col, it always uses the "
            "plain matrix product. Default: auto.",
        ),
    )

    mode = option(
        Family.POOLING,
        _choice("mode", ("max", "avg", "average", "median")),
        "max",
        Flag(
            "pooling",
            "MODE",
            "What to take from each window: max, avg or median. These are the largest value, the average and the "
            "middle value. Default: max.",
        ),
    )
    global_ = switch(
        Family.POOLING, "pooling", "Use one window that covers the whole input. The output has one value per channel."
    )
    ceil = switch(
        Family.POOLING,
        "pooling",
        "Round the output size up, not down. The last window may then reach past the input. This is ceil_mode "
        "in PyTorch.",
    )
    count_pad = optional(
        Family.POOLING, _boolean, Flag("pooling", "", "Count the padding as zeros in an average.", bool)
    )

    activation = option(
        Family.ACTIVATION,
        _activation,
        "linear",
        Flag(
            "kernels",
            "NAME",
            "A function to apply to each output value, such as relu. Other examples: sigmoid, tanh or "
            "'leaky_relu(0.1)'.",
        ),
    )

    dtype = optional(
        Family.TYPES,
        _word_type,
        Flag(
            "integers",
            "TYPE",
            "The number type of the output. Examples: float32, int8 or uint12. An integer type can have 2 to 64 bits.",
        ),
    )
    rounding = optional(
        Family.TYPES,
        _rounding,
        Flag(
            "integers",
            "RULE",
            "How to round a result to an integer. The simple rules are floor, trunc, half-up (also called single), "
            "half-even and half-away. These rules copy the arithmetic of int8 runtimes: double, double-up, "
            "double-floor, floor-double, int16, float32 and float64.",
        ),
    )
    overflow = optional(
        Family.TYPES,
        _overflow,
        Flag(
            "integers",
            "RULE",
            "What to do with a value that does not fit the output type. Choose error (stop), saturate (use the "
            "nearest value that fits) or wrap (keep the low bits).",
        ),
    )

    input_zero = optional(
        Family.QUANTIZING,
        _integers(),
        Flag(
            "integers", "Z", "The zero point of the input: the integer that stands for 0. The padding holds this value."
        ),
    )
    kernel_zero = optional(
        Family.QUANTIZED_KERNEL,
        _integers(),
        Flag("integers", "Z", "The zero point of the weights: the integer that stands for 0."),
    )
    output_zero = optional(
        Family.QUANTIZING,
        _integers(),
        Flag(
            "integers",
            "Z",
            "The zero point of the output: the integer that stands for 0. With relu, no output is below it.",
        ),
    )
    input_scale = optional(
        Family.QUANTIZING,
        _scales,
        Flag(
            "integers",
            "S",
            "The scale of the input: the real value of one integer step. Each sum is multiplied by input scale * "
            "kernel scale / output scale.",
        ),
    )
    kernel_scale = optional(
        Family.QUANTIZED_KERNEL,
        _scales,
        Flag("integers", "S", "The scale of the weights: the real value of one integer step."),
    )
    output_scale = optional(
        Family.QUANTIZING,
        _scales,
        Flag("integers", "S", "The scale of the output: the real value of one integer step."),
    )
    multiplier = optional(
        Family.QUANTIZING,
        _integers(0, 2**31 - 1),
        Flag(
            "integers",
            "M",
            "Multiply each sum by M * 2^(S-31), where S is --shift. TFLite stores its scales in this form.",
        ),
    )
    shift = optional(
        Family.QUANTIZING,
        _integers(-128, 31),
        Flag("integers", "S", "The power of two that goes with --multiplier. A negative S shifts to the right."),
    )
    right_shift = optional(Family.QUANTIZING, _integers(0, 128), Flag("integers", "N", "Divide each sum by 2^N."))

    from_ = optional(
        Family.SOURCE,
        _tensor,
        Flag(
            "layers",
            "N",
            "Inside a layer: read the output of layer N, not of the previous layer. Use 0 for the input of the "
            "network.",
            int,
        ),
    )
    with_ = option(
        Family.MERGING,
        _tensors,
        (),
        Flag(
            "layers",
            "N",
            "Inside an add or concat layer: the number of the other layer to read. Use 0 for the input of the network.",
            list[str],
        ),
    )
    units = optional(Family.DENSE, _count, Flag("layers", "N", "Inside a dense layer: the number of outputs.", int))
    weights = optional(
        Family.NORM,
        _named_arrays,
        Flag(
            "layers",
            "FILE:PREFIX",
            "Inside a batchnorm layer: the .npz or .safetensors file that holds its arrays. For example, "
            "model.npz:bn1 reads bn1.weight, bn1.running_mean and so on.",
        ),
    )
    epsilon = optional(
        Family.NORM,
        _epsilon,
        Flag(
            "layers",
            "E",
            "Inside a batchnorm layer: a small number that is added to the variance. Default: 1e-5, or 1e-3 for "
            "arrays from Keras.",
            float,
        ),
    )

    operator = option(Family.EDGES, _text, "")
    """What an `edges` layer was given as its kernel, such as sobel."""

    kernel_name = option(Family.WEIGHTS, _text, "")
    """The name that was given as the kernel, such as box3. It becomes `kernel` once the input's axes are known."""
    kernel_is_random = option(Family.WEIGHTS, _boolean, False)
    """The kernel was generated for an argument such as random:3x3."""

    # The rest have no flags: the readers of model files set them.
    name = option(Family.SOURCE, _text, "")
    """The name of the layer's output tensor."""
    may_use_floats = option(Family.TYPES, _boolean, False)
    """The model's runtime may compute this integer layer in floats, so that near ties can round either way."""
    arrangement = option(Family.MODEL, _tuple, ())
    """For reshape, a shape; for transpose, an order of axes; for pad, the cells on each side; for upsample, factors."""
    flattens = option(Family.MODEL, _boolean, False)
    """A dense layer flattens its input, and a mean drops the axes that it averages."""
    constant = optional(Family.MODEL, _array)
    """One more operand of add or multiply, or the values of a `given` layer."""
    broadcasts = option(Family.MODEL, _boolean, False)
    gains = option(Family.MODEL, _tuple, ())
    """An integer multiplier for each input of a quantised add."""
    in_floats = option(Family.MODEL, _text, "")
    """How a quantised layer goes through float32. See `ThroughFloats`."""

    def __init__(self, kind: str, **settings: Any) -> None:
        if unknown := settings.keys() - SETTINGS.keys():
            raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
        self.kind = kind
        self.given = {
            name: settings[name]
            for name in sorted(settings, key=_POSITIONS.__getitem__)
            if not SETTINGS[name].is_default(settings[name])
        }
        """The settings that are not at their default, as the user gave them."""

    def __repr__(self) -> str:
        return f"Description({self.kind!r}, **{self.given!r})"

    def replace(self, **changes: Any) -> Self:
        """A copy with other settings, or of another kind."""
        return type(self)(**{"kind": self.kind} | self.given | changes)

    @property
    def is_quantized(self) -> bool:
        return not QUANTIZING.isdisjoint(self.given)

    def check(self) -> None:
        """Refuse what is wrong whatever the input is. Arrays of weights are left for the layer to check."""
        for name in self.given:
            if name not in ("kernel", "bias", "constant"):
                getattr(self, name)
        notation.check_border(self.pad_mode, self.pad_value, self.transposed)


SETTINGS: dict[str, Setting[Any]] = {name: row for name, row in vars(Description).items() if isinstance(row, Setting)}
_POSITIONS = {name: position for position, name in enumerate(SETTINGS)}

_COMMON = (Family.TYPES, Family.SOURCE)
SETTINGS_OF_KIND: dict[str, tuple[Family | str, ...]] = {
    "conv": (
        Family.WEIGHTS,
        Family.FILTERS,
        Family.WINDOW,
        Family.KERNEL_CHANGES,
        Family.ACTIVATION,
        Family.QUANTIZING,
        Family.QUANTIZED_KERNEL,
        *_COMMON,
    ),
    "pool": (Family.WINDOW, Family.POOLING, Family.QUANTIZING, *_COMMON),
    "dense": (Family.DENSE, Family.WEIGHTS, Family.ACTIVATION, Family.QUANTIZING, Family.QUANTIZED_KERNEL, *_COMMON),
    "flatten": _COMMON,
    "batchnorm": (Family.NORM, Family.ACTIVATION, *_COMMON),
    "activation": (Family.ACTIVATION, Family.QUANTIZING, *_COMMON),
    "add": (Family.MERGING, Family.ACTIVATION, Family.QUANTIZING, *_COMMON),
    "concat": (Family.MERGING, Family.ACTIVATION, *_COMMON),
}
"""The kinds of layer that users can write, and what each takes: families of settings, or single ones by name."""


def settings_in(*entries: Family | str) -> tuple[str, ...]:
    """The names of the settings in these families, one family after another. A name stands for that setting alone."""
    return tuple(name for entry in entries for name, row in SETTINGS.items() if entry in (row.family, name))


def settings_of(kind: str) -> frozenset[str]:
    return frozenset(settings_in(*SETTINGS_OF_KIND[kind]))


QUANTIZING = frozenset(settings_in(Family.QUANTIZING, Family.QUANTIZED_KERNEL))

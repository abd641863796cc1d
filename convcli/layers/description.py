"""A layer as its user describes it, before anything is known of its input."""

from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convcli import notation
from convcli.engine.arrays import Array
from convcli.engine.rounding import OVERFLOWS, RULES
from convcli.errors import ConvError, one_of, setting
from convcli.geometry import PAD_MODES
from convcli.layers.activations import activation
from convcli.layers.dtypes import is_whole, real_array, result_word
from convcli.layers.initializers import initializer
from convcli.layers.training import constraint, regularizer
from convcli.layout import is_flat
from convcli.notation import Sizes


class Description(NamedTuple):
    """Every field is a setting: a flag of the commands and a keyword in Python. Each kind of layer reads its own."""

    kind: str
    from_: int | None = None
    with_: tuple[int, ...] = ()
    activation: str | None = None
    dtype: DTypeLike | None = None
    rounding: str | None = None
    overflow: str | None = None

    size: Sizes | None = None
    stride: Sizes | None = None
    pad: Sizes = 0
    pad_mode: str = "zeros"
    pad_value: float | None = None
    dilation: Sizes = 1

    mode: str = "max"
    global_: bool = False
    ceil: bool = False
    count_pad: bool | None = None

    kernel: ArrayLike | None = None
    kernel_layout: str | None = None
    filters: int | None = None
    units: int | None = None
    groups: int = 1
    depthwise: bool = False
    transposed: bool = False
    output_padding: Sizes = 0
    flip: bool = False
    flip_axis: str = "none"
    transpose_kernel: bool = False
    reflatten: str | None = None
    normalize_kernel: bool = False
    algorithm: str = "auto"

    bias: ArrayLike | None = None
    use_bias: bool = True
    kernel_initializer: str = "glorot_uniform"
    bias_initializer: str = "zeros"
    seed: int | None = 0
    kernel_regularizer: str | None = None
    bias_regularizer: str | None = None
    activity_regularizer: str | None = None
    kernel_constraint: str | None = None
    bias_constraint: str | None = None

    input_zero: ArrayLike | None = None
    kernel_zero: ArrayLike | None = None
    output_zero: int | None = None
    input_scale: ArrayLike | None = None
    kernel_scale: ArrayLike | None = None
    output_scale: float | None = None
    multiplier: ArrayLike | None = None
    shift: ArrayLike | None = None
    right_shift: ArrayLike | None = None

    weights: Mapping[str, ArrayLike] | None = None
    epsilon: float | None = None

    operator: str = ""
    """What an `edges` layer was given as its kernel."""

    # Only the readers of models set these. The layers that take them say what they mean.
    name: str = ""
    arrangement: tuple[int, ...] = ()
    flattens: bool = False
    constant: ArrayLike | None = None
    broadcasts: bool = False
    gains: tuple[int, ...] = ()
    in_floats: str = ""
    may_use_floats: bool = False

    @property
    def given(self) -> list[str]:
        """The settings that are not at their default."""
        return [
            name
            for name, value, default in zip(self._fields[1:], self[1:], self._field_defaults.values(), strict=True)
            if value is not default and not _is_default(value, default)
        ]

    def parsed(self, name: str) -> Any:
        """A setting in the form that the layers use."""
        value = getattr(self, name)
        return None if value is None and name != "activation" else _PARSERS[name](value)

    def check(self) -> None:
        """Refuse what is wrong whatever the input is."""
        for name in _PARSERS.keys() & self.given:
            self.parsed(name)
        notation.check_border(self.pad_mode, self.pad_value, self.transposed)


def _is_default(value: object, default: object) -> bool:
    """A number may also come as NumPy's, as text, or once for each axis."""
    if isinstance(default, int):
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if isinstance(value, str):
            return set(value.split(",")) == {str(default)}
        if isinstance(value, list | tuple) and value:
            return all(_is_default(each, default) for each in value)
    return isinstance(value, int | str | tuple) and value == default


def _number(value: Any, name: str) -> float:
    if isinstance(value, str) or (not isinstance(value, int) and real_array(value, setting(name)).ndim):
        raise ConvError(f"{setting(name)} must be one number, not {value!r}")
    return float(value)


def _epsilon(value: Any) -> float:
    if not 0 <= (epsilon := _number(value, "epsilon")) < inf:
        raise ConvError(f"{setting('epsilon')} must be finite and at least 0, not {epsilon:g}", "1e-5 is usual.")
    return epsilon


def _listed(name: str, value: Any) -> Array:
    values = real_array(value, setting(name))
    if not is_flat(values.shape):
        raise ConvError(f"{setting(name)} has shape {values.shape}", "Give one value, or a list.")
    if name.startswith("output") and values.size > 1:
        raise ConvError(f"{setting(name)} has {values.size} values", "Give one.")
    return values.ravel()


def _whole_numbers(name: str, value: Any, least: int = -(2**63) + 1, most: int = 2**63 - 1) -> Array:
    values = _listed(name, value)
    for each in values.tolist():
        if not is_whole(each):
            raise ConvError(f"{setting(name)} must be a whole number, not {each:g}")
        if not least <= each <= most:
            raise ConvError(f"{setting(name)} must be from {least} to {most}, not {int(each)}")
    return values.astype(np.int64)


def _scales(name: str, value: Any) -> Array:
    """As float32, which is how model files hold them."""
    given = _listed(name, value)
    with np.errstate(over="ignore"):
        scales = given.astype(np.float32)
    if (misfits := ~((scales > 0) & np.isfinite(scales))).any():
        raise ConvError(f"{setting(name)} must be positive and fit float32, not {given[misfits][0]:g}")
    return scales


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "activation": activation,
    "dtype": lambda name: result_word(name).dtype,
    "rounding": lambda name: one_of("rounding", "half-up" if name == "single" else name, RULES),
    "overflow": lambda name: one_of("overflow", name, OVERFLOWS),
    **{name: partial(_whole_numbers, name) for name in ("input_zero", "kernel_zero", "output_zero")},
    **{name: partial(_scales, name) for name in ("input_scale", "kernel_scale", "output_scale")},
    "multiplier": partial(_whole_numbers, "multiplier", least=0, most=2**31 - 1),
    "shift": partial(_whole_numbers, "shift", least=-128, most=31),
    "right_shift": partial(_whole_numbers, "right_shift", least=0, most=128),
    "size": lambda value: notation.sizes(value, "size"),
    "stride": lambda value: notation.sizes(value, "stride"),
    "dilation": lambda value: notation.sizes(value, "dilation"),
    "output_padding": lambda value: notation.sizes(value, "output padding", least=0),
    "pad": notation.padding,
    "pad_value": lambda value: _number(value, "pad_value"),
    "epsilon": _epsilon,
    "pad_mode": lambda name: one_of("pad mode", name, PAD_MODES),
    "mode": lambda name: one_of("mode", name, ("max", "avg", "average")),
    "filters": lambda value: notation.count(value, "filters"),
    "units": lambda value: notation.count(value, "units"),
    "groups": lambda value: notation.count(value, "groups"),
    "seed": lambda value: notation.count(value, "seed", least=0),
    "kernel_layout": notation.weight_axes,
    "reflatten": notation.two_weight_orders,
    "flip_axis": lambda name: one_of("axis", name, ("d", "h", "w", "none")),
    "algorithm": lambda name: one_of("algorithm", name, ("auto", "im2col")),
    **dict.fromkeys(("kernel_initializer", "bias_initializer"), initializer),
    **dict.fromkeys(("kernel_regularizer", "bias_regularizer", "activity_regularizer"), regularizer),
    **dict.fromkeys(("kernel_constraint", "bias_constraint"), constraint),
}

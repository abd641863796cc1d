"""A layer as its user describes it, before anything is known of its input."""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convcli import notation
from convcli.errors import ConvError, one_of, setting
from convcli.geometry import PAD_MODES
from convcli.layers.activations import activation
from convcli.layers.constraints import constraint
from convcli.layers.initializers import initializer
from convcli.layers.numbers import real_array, result_type
from convcli.layers.regularizers import regularizer
from convcli.notation import Sizes


class Description(NamedTuple):
    """Every field is a setting: a flag of the commands and a keyword in Python. Each kind of layer reads its own."""

    kind: str
    from_: int | None = None
    with_: tuple[int, ...] = ()
    activation: str | None = None
    dtype: DTypeLike | None = None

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

    weights: Mapping[str, ArrayLike] | None = None
    epsilon: float | None = None

    @property
    def given(self) -> list[str]:
        """The settings that are not at their default."""
        return [
            name
            for name, value, default in zip(self._fields[1:], self[1:], self._field_defaults.values(), strict=True)
            if not _is_default(value, default)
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
    return value is default or (isinstance(value, int | str | tuple) and value == default)


def _number(value: Any, name: str) -> float:
    if isinstance(value, str) or (not isinstance(value, int) and real_array(value, setting(name)).ndim):
        raise ConvError(f"{setting(name)} must be one number, not {value!r}")
    return float(value)


def _epsilon(value: Any) -> float:
    if not 0 <= (epsilon := _number(value, "epsilon")) < inf:
        raise ConvError(f"{setting('epsilon')} must be finite and at least 0, not {epsilon:g}", "1e-5 is usual.")
    return epsilon


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "activation": activation,
    "dtype": result_type,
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

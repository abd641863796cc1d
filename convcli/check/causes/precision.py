"""Floats with fewer bits."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from convcli.check.change import Change
from convcli.check.slips import patched, with_inputs
from convcli.engine.arrays import Array
from convcli.layers.activations import Function
from convcli.layers.conv import Conv
from convcli.layers.layer import Layer

HALF_TOOLS = "PyTorch's autocast, most GPU and NPU inference"
_TF32_TOOLS = "cuDNN on recent GPUs, unless torch.backends.cudnn.allow_tf32 is False"


def _cut(dropped: int, ties: str, values: Array) -> Array:
    """float32 values without their last bits."""
    bits, half = values.astype(np.float32).view(np.uint32), 1 << dropped - 1
    nudge = half - 1 + (bits >> dropped & 1) if ties == "even" else half if ties == "away" else 0
    cut = ((bits + nudge) >> dropped << dropped).view(np.float32)
    return np.where(np.isfinite(values), cut, values)


def as_float16(values: Array) -> Array:
    return values.astype(np.float16).astype(values.dtype)


as_bfloat16 = partial(_cut, 16, "even")


def operands(layer: Conv) -> Iterator[Change]:
    def narrowed(narrow: Function, with_bias: bool, layer: Conv) -> Layer:
        bias = narrow(layer.bias.astype(np.float64)) if with_bias and layer.bias is not None else layer.bias
        twin = patched(layer, kernels=narrow(layer.kernels.astype(layer.types.work)), bias=bias)
        return with_inputs(lambda cells: narrow(cells.astype(np.result_type(cells, np.float32))), layer.types.work)(
            twin
        )

    if layer.types.exact:
        return
    words = "the input and the weights are rounded to {}"
    for ties in ("away", "even", "none"):
        slip = partial(narrowed, partial(_cut, 13, ties), False)
        yield Change(words.format("TF32, which keeps 10 bits"), tools=_TF32_TOOLS, cost=1.1, slip=slip)
    for name, narrow in (("float16", as_float16), ("bfloat16", as_bfloat16)):
        for with_bias in (False, True)[: 1 + layer.biased]:
            yield Change(words.format(name), tools=HALF_TOOLS, cost=1.2, slip=partial(narrowed, narrow, with_bias))

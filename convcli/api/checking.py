"""`check=`: the commands' verdict, as an exception that a test runner understands."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from convcli.errors import ConvError, Mismatch, setting
from convcli.layers.dtypes import real_array
from convcli.network.network import Network

if TYPE_CHECKING:
    from convcli.display.verdict import Settings

Theirs = ArrayLike | Mapping[str, ArrayLike]
"""One array, or several under the names of their stages."""
_BFLOAT16_EPSILON = 2**-7


def require_match(
    network: Network | None,
    theirs: Theirs | None,
    dout: ArrayLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """A single array is the output or, after a backward pass from `dout`, dx."""
    if theirs is None or network is None:
        if rtol is not None or atol is not None:
            raise ConvError("rtol and atol belong to check", "Add check=theirs.")
        return
    from convcli.check.comparison import Rules
    from convcli.check.verdict import check
    from convcli.display.terminal import show
    from convcli.display.verdict import verdict_sections
    from convcli.explain.stages import find_stage
    from convcli.files.tensor import Tensor
    from convcli.network.run import Run

    __tracebackhide__ = True  # for pytest
    run = Run(network, None if dout is None else network.upstream(dout))
    arrays = theirs if isinstance(theirs, Mapping) else {"out" if dout is None else "dx": theirs}
    for name, values in arrays.items():
        rules = Rules(rtol, atol, stored_epsilon=_BFLOAT16_EPSILON if _works_in_bfloat16(network, values) else 0)
        verdict = check(run, Tensor(real_array(values, "check"), "npy"), rules, find_stage(run, name).name)
        if not verdict.match:
            text = io.StringIO()
            show(verdict_sections("the array", verdict, _as_keywords), text)
            raise Mismatch(text.getvalue().replace("the file", "the array").rstrip(), verdict)


def _works_in_bfloat16(network: Network, theirs: ArrayLike) -> bool:
    """Whether their result is bfloat16 and the input was too. We hold such an input as float32 whose low half is 0."""
    x = network.input.array
    if not str(getattr(theirs, "dtype", "")).endswith("bfloat16") or x.dtype != np.float32:
        return False
    return not (x.view(np.uint32) & 0xFFFF).any()


def _as_keywords(settings: Settings) -> str:
    return ", ".join(setting(name, value) for own in settings.values() for name, value in own.items())

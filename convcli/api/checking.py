"""The `check=` keyword. It gives the verdict of `--check` as an exception, which a test runner understands."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from convcli.api.running import backward_run
from convcli.errors import ConvError, Mismatch, setting
from convcli.layers.dtypes import real_array
from convcli.network.network import Network
from convcli.network.run import Run

if TYPE_CHECKING:
    from convcli.display.verdict import Settings

ActualValues = ArrayLike | Mapping[str, ArrayLike]
"""What the user's code computed: one array, or several under the names of their stages."""

_BFLOAT16_EPSILON = 2**-7


def require_match(run: Run, actual: ActualValues | None, rtol: float | None = None, atol: float | None = None) -> None:
    """Raise `Mismatch` unless `actual` agrees with the run. A single array is the output, or dx if there is a dout."""
    if actual is None:
        _refuse_tolerances(rtol, atol)
        return
    from convcli.check.comparison import Rules
    from convcli.check.verdict import check
    from convcli.display.terminal import show
    from convcli.display.verdict import verdict_sections
    from convcli.explain.stages import find_stage
    from convcli.files.tensor import Tensor

    __tracebackhide__ = True  # pytest leaves this frame out of its report.
    default_stage = "out" if run.dout is None else "dx"
    arrays = actual if isinstance(actual, Mapping) else {default_stage: actual}
    for name, values in arrays.items():
        epsilon = _BFLOAT16_EPSILON if _works_in_bfloat16(run.network, values) else 0
        tensor = Tensor(real_array(values, "check"), "npy")
        verdict = check(run, tensor, Rules(rtol, atol, stored_epsilon=epsilon), find_stage(run, name).name)
        if not verdict.match:
            text = io.StringIO()
            show(verdict_sections("the array", verdict, _as_keywords), text)
            raise Mismatch(text.getvalue().replace("the file", "the array").rstrip(), verdict)


def require_gradient_match(
    network: Network | None,
    dout: ArrayLike,
    actual: ActualValues | None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Do as `require_match` after a backward pass.

    The check gets a new run, because the user's gradients may come from Winograd's method, which a reference avoids.
    """
    __tracebackhide__ = True
    if actual is None:
        _refuse_tolerances(rtol, atol)
    else:
        require_match(backward_run(network, dout), actual, rtol, atol)


def _refuse_tolerances(rtol: float | None, atol: float | None) -> None:
    if rtol is not None or atol is not None:
        raise ConvError("rtol and atol only work with check", "Add check=your_result, or remove rtol and atol.")


def _works_in_bfloat16(network: Network, actual: ArrayLike) -> bool:
    """Tell whether the user's result and input are bfloat16. We hold such an input as float32 whose low half is 0."""
    x = network.input.array
    if not str(getattr(actual, "dtype", "")).endswith("bfloat16") or x.dtype != np.float32:
        return False
    return not (x.view(np.uint32) & 0xFFFF).any()


def _as_keywords(settings: Settings) -> str:
    """Spell the settings of all layers as Python keywords."""
    return ", ".join(
        setting(name, value) for layer_settings in settings.values() for name, value in layer_settings.items()
    )

"""`check=`: the commands' verdict, as an exception that a test runner understands."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from convcli.errors import ConvError, Mismatch, setting
from convcli.layers.numbers import real_array
from convcli.network import Network

if TYPE_CHECKING:
    from convcli.display.verdict import Settings

Theirs = ArrayLike | Mapping[str, ArrayLike]
"""One array, or several under the names of their stages."""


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
    from convcli.formats.tensor import Tensor
    from convcli.trace.stages import find_stage

    __tracebackhide__ = True  # for pytest
    upstream = None if dout is None else network.upstream(dout)
    for name, values in (theirs if isinstance(theirs, Mapping) else {"out" if dout is None else "dx": theirs}).items():
        tensor, stage = Tensor(real_array(values, "check"), "npy"), find_stage(network, upstream, name).name
        if not (verdict := check(network, tensor, Rules(rtol, atol), stage, upstream)).match:
            show(verdict_sections("the array", verdict, _as_keywords), text := io.StringIO())
            raise Mismatch(text.getvalue().replace("the file", "the array").rstrip(), verdict)


def _as_keywords(settings: "Settings") -> str:
    return ", ".join(setting(name, value) for own in settings.values() for name, value in own.items())

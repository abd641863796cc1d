"""Telling a tensor's layout from evidence, and never by a guess."""

from collections.abc import Callable

from convcli.errors import ConvError, MisfitError
from convcli.geometry import Shape
from convcli.layers.frames import Frame

_LAYOUTS = ("nchw", "nhwc")


def infer(shape: Shape, attempt: Callable[[str], object]) -> tuple[str, str]:
    """The layout of a 3-D or 4-D `shape`, and the reason. `attempt` raises a `MisfitError` if the work cannot fit."""
    misfits = {}
    for layout in _LAYOUTS:
        try:
            attempt(layout)
        except MisfitError as error:
            misfits[layout] = error
        except ConvError:
            pass  # It says nothing about the layout, and will be raised again.
    as_nchw = {layout: Frame(layout, len(shape)).to_nchw(shape) for layout in _LAYOUTS}
    pictures = [layout for layout in _LAYOUTS if _looks_like_pictures(as_nchw[layout])]
    if len(misfits) == 1:
        return next(layout for layout in _LAYOUTS if layout not in misfits), "the only one that fits"
    if len(pictures) == 1:
        return pictures[0], "the only one that looks like pictures"
    if misfits:
        reasons = "; ".join(f"as {layout}, {error.message}" for layout, error in misfits.items())
        raise ConvError(f"shape {shape} fits in neither --layout: {reasons}", misfits["nchw"].remedy)
    if shape[-3:] == (1, 1, 1):
        return "nchw", "both are the same"
    both = " or ".join(f"{layout} ({c} channels of {h}x{w})" for layout, (_, c, h, w) in as_nchw.items())
    raise ConvError(
        f"shape {shape} can be read as {both}", "Say which with --layout nchw (PyTorch) or --layout nhwc (Keras)."
    )


def _looks_like_pictures(nchw: Shape) -> bool:
    return nchw[1] in (1, 3) and min(nchw[2:]) >= 4

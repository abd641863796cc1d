"""Convolution and pooling, forward and backward, on a tiled im2col engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from convcli import forks
from convcli.errors import ConvError, Mismatch

if TYPE_CHECKING:
    from convcli.api.functions import (
        avg_pool,
        avg_pool2d,
        col2im,
        conv,
        conv2d,
        conv_transpose,
        im2col,
        max_pool,
        max_pool2d,
    )
    from convcli.api.keras import Conv2D
    from convcli.api.model import Model
    from convcli.api.steps import conv_steps, pool_steps
    from convcli.api.textbook import Convolution, Pooling

__version__ = "0.2.0"
__all__ = [
    "Conv2D",
    "ConvError",
    "Convolution",
    "Mismatch",
    "Model",
    "Pooling",
    "avg_pool",
    "avg_pool2d",
    "col2im",
    "conv",
    "conv2d",
    "conv_steps",
    "conv_transpose",
    "im2col",
    "max_pool",
    "max_pool2d",
    "pool_steps",
]
_MODULES = {
    "Conv2D": "keras",
    "Model": "model",
    "Convolution": "textbook",
    "Pooling": "textbook",
    "conv_steps": "steps",
    "pool_steps": "steps",
}


def __getattr__(name: str) -> Any:
    """Load the API, and numpy with it, on first use: the command starts without it."""
    if name not in __all__:
        raise AttributeError(f"module 'convcli' has no attribute '{name}'")
    module = _MODULES.get(name, "functions")
    with forks.held_off():
        globals()[name] = getattr(import_module(f"convcli.api.{module}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

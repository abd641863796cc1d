"""Convolution and pooling, forward and backward, on a tiled im2col engine."""

import sys
from importlib import import_module
from types import ModuleType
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
    from convcli.api.layers import Conv2D, Convolution, Pooling
    from convcli.api.model import Model
    from convcli.api.steps import conv_steps, pool_steps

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
# The module in convcli/api/ of each name that is not in functions.py.
_API_MODULES = {
    "Conv2D": "layers",
    "Model": "model",
    "Convolution": "layers",
    "Pooling": "layers",
    "conv_steps": "steps",
    "pool_steps": "steps",
}


def __getattr__(name: str) -> Any:
    """Load the API, and NumPy with it, on first use, so that the command line can start without them."""
    if name not in __all__:
        raise AttributeError(f"module 'convcli' has no attribute '{name}'")
    module = _API_MODULES.get(name, "functions")
    with forks.held_off():
        globals()[name] = getattr(import_module(f"convcli.api.{module}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


class _Package(ModuleType):
    """Keeps `convcli.im2col` a function. Importing im2col.py would otherwise bind that name to the module."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (name == "im2col" and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package

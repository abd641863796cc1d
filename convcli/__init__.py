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
_MODULES = {
    "Conv2D": "layers",
    "Model": "model",
    "Convolution": "layers",
    "Pooling": "layers",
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


class _Package(ModuleType):
    """`convcli.im2col` is a function. Importing the module im2col.py would bind that name to the module instead."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (name == "im2col" and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package

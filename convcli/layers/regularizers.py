"""Keras's regularizers: l1 * sum |w| + l2 * sum w^2."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.layers.named import resolve


class Regularizer(NamedTuple):
    l1: float = 0.0
    l2: float = 0.0

    def penalty(self, values: Array) -> float:
        chunks = np.nditer(values, ["external_loop", "buffered"], op_dtypes=[np.float64], buffersize=2**16)
        terms = [(factor, power) for factor, power in ((self.l1, 1), (self.l2, 2)) if factor]
        return float(sum(factor * (np.abs(chunk) ** power).sum() for chunk in chunks for factor, power in terms))

    def gradient(self, values: Array) -> Array:
        return self.l1 * np.sign(values) + 2 * self.l2 * values


def _l1(l1: float = 0.01) -> Regularizer:
    return _l1_l2(l1, 0)


def _l2(l2: float = 0.01) -> Regularizer:
    return _l1_l2(0, l2)


def _l1_l2(l1: float = 0.0, l2: float = 0.0) -> Regularizer:
    if min(l1, l2) < 0:
        raise ConvError(f"a regularizer's factor cannot be negative, but it is {min(l1, l2)}")
    return Regularizer(l1, l2)


REGULARIZERS: dict[str, Callable[..., Regularizer]] = {"l1": _l1, "l2": _l2, "l1_l2": _l1_l2}


def regularizer(text: str | None) -> Regularizer | None:
    return None if text is None or str(text).lower() == "none" else resolve("regularizer", REGULARIZERS, text)

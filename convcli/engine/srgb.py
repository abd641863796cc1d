"""The sRGB curve, which relates a picture's levels to the amount of light. Both run from 0 to 1."""

import numpy as np

from convcli.engine.arrays import Array


def to_linear(levels: Array) -> Array:
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)


def from_linear(light: Array) -> Array:
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)

"""Kernels that are sampled from a formula. Each is the one that SciPy, scikit-image or OpenCV uses."""

import math

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError

_REACH = 4  # in sigmas, as in scipy.ndimage
_GABOR_SIGMA = 3 * math.sqrt(math.log(2) / 2) / math.pi  # per wavelength, for a band of one octave


def gaussian(sigma: float, size: int | None = None) -> Array:
    _require_positive(sigma=sigma)
    bell = _bell(_side(sigma) if size is None else checked(size, size)[0], sigma)
    return np.outer(bell, bell)


def unsharp(sigma: float, amount: float = 1) -> Array:
    if not math.isfinite(amount):
        raise ConvError("a kernel's amount must be finite")
    kernel = -amount * gaussian(sigma)
    kernel[len(kernel) // 2, len(kernel) // 2] += 1 + amount
    return kernel


def log(sigma: float) -> Array:
    _require_positive(sigma=sigma)
    bell = _bell(side := _side(sigma), sigma)
    second_derivative = bell * ((_offsets(side) / sigma) ** 2 - 1) / sigma**2
    return np.outer(second_derivative, bell) + np.outer(bell, second_derivative)


def dog(s1: float, s2: float | None = None) -> Array:
    first, second = gaussian(s1), gaussian(1.6 * s1 if s2 is None else s2)
    side = max(len(first), len(second))
    return np.pad(first, (side - len(first)) // 2) - np.pad(second, (side - len(second)) // 2)


def gabor(wavelength: float, degrees: float = 0) -> Array:
    _require_positive(wavelength=wavelength)
    sigma, (cosine, sine) = _GABOR_SIGMA * wavelength, _direction(degrees)
    down, across = _grid(math.ceil(max(3 * sigma * abs(cosine), 3 * sigma * abs(sine), 1)))
    envelope = np.exp(-(down**2 + across**2) / (2 * sigma**2)) / (2 * math.pi * sigma**2)
    return envelope * np.cos(2 * math.pi * (across * cosine + down * sine) / wavelength)


def motion(length: float, degrees: float = 0) -> Array:
    """A line one cell thick, turned anticlockwise with bilinear weights."""
    _require_positive(length=length)
    (cosine, sine), (down, across) = _direction(degrees), _grid(math.ceil(length / 2) + 1)
    along, beside = across * cosine - down * sine, across * sine + down * cosine
    line = (((length + 1) / 2 - np.abs(along)).clip(0, 1) * (1 - np.abs(beside)).clip(0, 1)).round(12)
    line = line[line.any(1)][:, line.any(0)]
    return line / line.sum()


def disk(radius: float) -> Array:
    _require_positive(radius=radius)
    down, across = _grid(int(radius))
    inside = down**2 + across**2 <= radius**2
    return inside / inside.sum()


def sized_gaussian(high: int, wide: int) -> Array:
    return np.outer(_sized_bell(high), _sized_bell(wide))


def checked(high: int, wide: int) -> tuple[int, int]:
    if min(high, wide) < 1:
        raise ConvError(f"a kernel cannot be {high}x{wide}", "Each side must be at least 1.")
    limits.enforce(high * wide, limits.KERNEL_CELLS, "kernel cells")
    return high, wide


def _require_positive(**sizes: float) -> None:
    for name, size in sizes.items():
        if not 1e-9 <= size < math.inf:
            raise ConvError(f"a kernel's {name} must be above 0, not {size:g}")


def _side(sigma: float) -> int:
    side = 2 * int(_REACH * sigma + 0.5) + 1
    return checked(side, side)[0]


def _offsets(side: int) -> Array:
    return np.arange(side) - (side - 1) / 2


def _grid(reach: int) -> tuple[Array, Array]:
    """Each cell's row and column, counted from the centre."""
    offsets = _offsets(checked(2 * reach + 1, 2 * reach + 1)[0])
    return offsets[:, None], offsets


def _direction(degrees: float) -> tuple[float, float]:
    return math.cos(math.radians(degrees)), math.sin(math.radians(degrees))


def _sized_bell(size: int) -> Array:
    """Up to 5, the binomial weights that textbooks print. Above, OpenCV's sigma for this size."""
    if size <= 5:
        return np.array([math.comb(size - 1, index) for index in range(size)]) / 2 ** (size - 1)
    return _bell(size, 0.15 * size + 0.35)


def _bell(size: int, sigma: float) -> Array:
    squares = (_offsets(size) / sigma) ** 2
    weights = np.exp(-0.5 * (squares - squares.min()))
    return weights / weights.sum()

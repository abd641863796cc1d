"""The named kernels."""

import math
import re

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError, unknown_name

_BINOMIAL5 = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256

FIXED: dict[str, tuple[str, Array]] = {
    "identity": ("changes nothing", np.pad([[1]], 1)),
    "sharpen": ("adds the difference from the four neighbours", np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]])),
    "unsharp": ("gentler sharpening: twice the pixel, less gaussian5", np.pad([[2]], 2) - _BINOMIAL5),
    "emboss": ("a relief along the diagonal", np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])),
    "laplacian": ("second derivative: edges in any direction", np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])),
}
for _name, _smoothing in {"sobel": [1, 2, 1], "prewitt": [1, 1, 1], "scharr": [3, 10, 3]}.items():
    FIXED[f"{_name}-x"] = ("change from left to right: vertical edges", np.outer(_smoothing, [-1, 0, 1]))
    FIXED[f"{_name}-y"] = ("change from top to bottom: horizontal edges", np.outer([-1, 0, 1], _smoothing))

SIZED = {
    "onesHxW": "adds up each window: ones2x2, ones3",
    "boxHxW": "averages each window: box5, box1x9",
    "gaussianN": "a smooth N by N blur: gaussian5",
    "gaussian(SIGMA)": "a smooth blur that reaches 4 SIGMA each way",
    "gaussian(SIGMA, SIZE)": "the same, cut to a window of SIZE by SIZE",
}


def named(name: str) -> Array | None:
    name = name.strip().lower().replace("_", "-")
    if name in FIXED:
        return FIXED[name][1]
    if found := re.fullmatch(r"(ones|box|gaussian)(\d{1,18})(?:x(\d{1,18}))?", name):
        high, wide = _checked(int(found[2]), int(found[3] or found[2]))
        if found[1] == "gaussian":
            return np.outer(_sized_bell(high), _sized_bell(wide))
        return np.ones((high, wide), int) if found[1] == "ones" else np.full((high, wide), 1 / (high * wide))
    sigma_word, size_word = r"(?:sigma=)?(\d{0,18}\.?\d{0,18}(?:(?<=\d)e-?\d)?)", r"(?:,(?:size=)?(\d{1,18}))?"
    if found := re.fullmatch(rf"gaussian\({sigma_word}{size_word}\)", re.sub(r"\s*([(,=)])\s*", r"\1", name)):
        if not (sigma := float(f"0{found[1]}")):
            raise ConvError("a Gaussian's sigma must be above 0")
        size = int(found[2]) if found[2] else 2 * int(4 * sigma + 0.5) + 1  # as in scipy.ndimage.gaussian_filter
        bell = _bell(_checked(size, size)[0], sigma)
        return np.outer(bell, bell)
    return None


def unknown_kernel(name: str) -> ConvError:
    size = "".join(re.findall(r"\d+(?:x\d+)?$", name)[:1])
    return unknown_name("kernel", name, [*FIXED, *(f"{kind}{size or 3}" for kind in ("ones", "box", "gaussian"))])


def _checked(high: int, wide: int) -> tuple[int, int]:
    if min(high, wide) < 1:
        raise ConvError(f"a kernel cannot be {high}x{wide}", "Each side must be at least 1.")
    limits.enforce(high * wide, limits.KERNEL_CELLS, "kernel cells")
    return high, wide


def _sized_bell(size: int) -> Array:
    """Up to 5, the binomial weights that textbooks print. Above, OpenCV's sigma for this size."""
    if size <= 5:
        return np.array([math.comb(size - 1, index) for index in range(size)]) / 2 ** (size - 1)
    return _bell(size, 0.15 * size + 0.35)


def _bell(size: int, sigma: float) -> Array:
    squares = ((np.arange(size) - (size - 1) / 2) / sigma) ** 2
    weights = np.exp(-0.5 * (squares - squares.min()))
    return weights / weights.sum()

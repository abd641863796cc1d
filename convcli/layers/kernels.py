"""The kernels that have names: fixed ones such as `sharpen`, and formulas such as `gaussian(2)`.

Each formula is sampled as SciPy, scikit-image or OpenCV samples it.
"""

import math
import re
from collections.abc import Callable

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.layers.named import resolve

_GAUSSIAN_RADIUS_IN_SIGMAS = 4  # as in scipy.ndimage
_GABOR_SIGMA_PER_WAVELENGTH = 3 * math.sqrt(math.log(2) / 2) / math.pi  # for a bandwidth of one octave
_BINOMIAL5 = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256

# Each fixed kernel's purpose and its weights.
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

EDGES = ("sobel", "prewitt", "scharr")
PURPOSES = {
    "onesHxW": "adds up each window: ones2x2, ones3",
    "boxHxW": "averages each window: box5, box1x9",
    "gaussianN": "a smooth N by N blur: gaussian5",
    "gaussian(SIGMA)": "a smooth blur that reaches 4 SIGMA each way",
    "gaussian(SIGMA, SIZE)": "the same, cut to a window of SIZE by SIZE",
    "disk(RADIUS)": "averages a disk, as a lens out of focus does",
    "motion(LENGTH, DEGREES)": "blurs along a line, turned anticlockwise",
    "unsharp(SIGMA, AMOUNT)": "adds AMOUNT times what gaussian(SIGMA) takes away",
    "log(SIGMA)": "the Laplacian of a Gaussian: blobs and edges",
    "dog(S1, S2)": "gaussian(S1) less gaussian(S2)",
    "gabor(WAVELENGTH, DEGREES)": "stripes: upright at 0, turned clockwise",
    **{name: f"edge strength: hypot({name}-x, {name}-y)" for name in EDGES},
    **{name: purpose for name, (purpose, _) in FIXED.items()},
}
_EXAMPLES = {
    "ones": "ones3 or ones2x2",
    "box": "box3 or box1x9",
    "gaussian": "'gaussian(2)' or gaussian5",
    "unsharp": "'unsharp(2, 0.7)'",
    "log": "'log(2)'",
    "dog": "'dog(1, 1.6)'",
    "gabor": "'gabor(8, 45)'",
    "motion": "'motion(9, 45)'",
    "disk": "'disk(3)'",
}
# Names that users may try and that are not kernels, each with its remedy.
_NOT_KERNELS = {
    **dict.fromkeys(("grey", "gray", "greyscale", "grayscale"), "That is {grey}."),
    **dict.fromkeys(("median", "bilateral", "canny"), "That is no convolution, so convcli does not have it."),
}
_SYNONYMS = {
    **dict.fromkeys(("blur", "smooth"), "gaussian"),
    **dict.fromkeys(("mean", "average"), "box"),
    **dict.fromkeys(("edge", "edges"), "sobel"),
    **dict.fromkeys(("disc", "lens", "defocus"), "disk"),
    "sharp": "sharpen",
}


def named(name: str) -> Array | None:
    """Return the kernel with this name, or None. One of `EDGES` gives its x and y kernels, with shape (1, 2, 3, 3)."""
    name = _normalized(name)
    name = re.sub(r"^(ones|box)\((\w+)\)$", r"\1\2", name)  # box(3) means box3.
    if name in FIXED:
        return FIXED[name][1]
    if name in EDGES:
        return np.array([[FIXED[f"{name}-{axis}"][1] for axis in "xy"]])
    if match := re.fullmatch(r"(ones|box|gaussian)(\d{1,18})(?:x(\d{1,18}))?", name):
        return _kernel_of_size(match[1], height=int(match[2]), width=int(match[3] or match[2]))
    is_from_imagemagick = "0x" in name  # Its 0x10 is a sigma of 10, and Python's is 16.
    if name.endswith(")") and name.partition("(")[0].strip() in FORMULAS and not is_from_imagemagick:
        return resolve("kernel", FORMULAS, name)
    return None


def edge_operator(name: object) -> str | None:
    """Return `name` in its standard spelling if it is one of `EDGES`. It then makes an `edges` layer, not a `conv`."""
    if isinstance(name, str) and _normalized(name) in EDGES:
        return _normalized(name)
    return None


def unknown_kernel(name: str) -> ConvError:
    """Return the error for a name that `named` does not know, with a guess at what was meant."""
    from difflib import get_close_matches

    text = _normalized(name)
    stem_match = re.search(r"^[a-z]*(-[xy]\b)?", text)
    size_match = re.search(r"(\d+(x\d+)?)?$", text)
    assert stem_match and size_match  # Both patterns can match nothing.
    stem = stem_match[0]
    size = size_match[0]

    if re.search(r"[a-z)]\s*[,+;]\s*[a-z]+\b(?!\s*=)", text):
        return ConvError(
            f"'{name}' names several kernels", "Give them one at a time. filter and run apply them in turn."
        )
    if stem in _NOT_KERNELS:
        return ConvError(f"unknown kernel '{name}'", _NOT_KERNELS[stem].format(grey=setting("grey")))
    if stem in _EXAMPLES:
        problem = f"the kernel {name} needs a size" if stem == text else f"cannot read the kernel '{name}'"
        return ConvError(problem, f"Write it like {_EXAMPLES[stem]}.")
    if stem in (*FIXED, *EDGES) and re.search(r"\d|\(", name):
        alternative = f", or {_EXAMPLES['unsharp']}" if stem == "sharpen" else ""
        return ConvError(f"the kernel {stem} takes no size", f"Write just {stem}{alternative}.")
    guess = ""
    if close_names := get_close_matches(stem, [*FIXED, *EDGES, *_EXAMPLES, *_SYNONYMS], n=1, cutoff=0.7):
        meant = _SYNONYMS.get(close_names[0], close_names[0])
        is_sized = size and meant in ("ones", "box", "gaussian")
        suggestion = meant + size if is_sized else _EXAMPLES.get(meant, meant)
        guess = f"; did you mean {suggestion}?"
    return ConvError(f"unknown kernel '{name}'{guess}", f"Choose from: {', '.join(PURPOSES)}.")


def _kernel_of_size(family: str, height: int, width: int) -> Array:
    """Make a kernel such as ones3, box1x9 or gaussian5."""
    _check_size(height, width)
    if family == "gaussian":
        return np.outer(_gaussian_1d_of_size(height), _gaussian_1d_of_size(width))
    if family == "ones":
        return np.ones((height, width), int)
    return np.full((height, width), 1 / (height * width))


def _normalized(name: str) -> str:
    return name.strip().lower().replace("_", "-")


# Kernels that are sampled from a formula. Users write these functions' names and the names of their parameters.


def gaussian(sigma: float, size: int | None = None) -> Array:
    _require_positive(sigma=sigma)
    if size is None:
        size = _gaussian_size(sigma)
    else:
        _check_size(size, size)
    bell = _gaussian_1d(size, sigma)
    return np.outer(bell, bell)


def unsharp(sigma: float, amount: float = 1) -> Array:
    if not math.isfinite(amount):
        raise ConvError("a kernel's amount must be finite")
    kernel = -amount * gaussian(sigma)
    centre = len(kernel) // 2
    kernel[centre, centre] += 1 + amount
    return kernel


def log(sigma: float) -> Array:
    """Sample the Laplacian of a Gaussian."""
    _require_positive(sigma=sigma)
    side = _gaussian_size(sigma)
    bell = _gaussian_1d(side, sigma)
    second_derivative = bell * ((_offsets(side) / sigma) ** 2 - 1) / sigma**2
    return np.outer(second_derivative, bell) + np.outer(bell, second_derivative)


def dog(s1: float, s2: float | None = None) -> Array:
    """Sample the difference of two Gaussians, whose sigmas are `s1` and `s2`."""
    first = gaussian(s1)
    second = gaussian(1.6 * s1 if s2 is None else s2)
    side = max(len(first), len(second))
    return np.pad(first, (side - len(first)) // 2) - np.pad(second, (side - len(second)) // 2)


def gabor(wavelength: float, degrees: float = 0) -> Array:
    _require_positive(wavelength=wavelength)
    sigma = _GABOR_SIGMA_PER_WAVELENGTH * wavelength
    cosine, sine = _direction(degrees)
    down, across = _grid(math.ceil(max(3 * sigma * abs(cosine), 3 * sigma * abs(sine), 1)))
    envelope = np.exp(-(down**2 + across**2) / (2 * sigma**2)) / (2 * math.pi * sigma**2)
    return envelope * np.cos(2 * math.pi * (across * cosine + down * sine) / wavelength)


def motion(length: float, degrees: float = 0) -> Array:
    """Sample a line one cell thick, turned anticlockwise, with bilinear weights."""
    _require_positive(length=length)
    cosine, sine = _direction(degrees)
    down, across = _grid(math.ceil(length / 2) + 1)
    along = across * cosine - down * sine
    beside = across * sine + down * cosine
    weight_along = ((length + 1) / 2 - np.abs(along)).clip(0, 1)
    weight_beside = (1 - np.abs(beside)).clip(0, 1)
    line = (weight_along * weight_beside).round(12)
    line = line[line.any(1)][:, line.any(0)]  # Rows and columns of zeros are dropped.
    return line / line.sum()


def disk(radius: float) -> Array:
    _require_positive(radius=radius)
    down, across = _grid(int(radius))
    inside = down**2 + across**2 <= radius**2
    return inside / inside.sum()


def _check_size(height: int, width: int) -> None:
    if min(height, width) < 1:
        raise ConvError(f"a kernel cannot be {height}x{width}", "Each side must be at least 1.")
    limits.enforce(height * width, limits.KERNEL_CELLS, "kernel cells")


def _require_positive(**sizes: float) -> None:
    for name, size in sizes.items():
        if not 1e-9 <= size < math.inf:
            raise ConvError(f"a kernel's {name} must be above 0, not {size:g}")


def _gaussian_size(sigma: float) -> int:
    """Return the side of the window that holds a Gaussian."""
    side = 2 * int(_GAUSSIAN_RADIUS_IN_SIGMAS * sigma + 0.5) + 1
    _check_size(side, side)
    return side


def _offsets(side: int) -> Array:
    """Return each cell's distance from the centre of a line of `side` cells."""
    return np.arange(side) - (side - 1) / 2


def _grid(radius: int) -> tuple[Array, Array]:
    """Return the row and the column of each cell of a square window, counted from its centre."""
    side = 2 * radius + 1
    _check_size(side, side)
    offsets = _offsets(side)
    return offsets[:, None], offsets


def _direction(degrees: float) -> tuple[float, float]:
    return math.cos(math.radians(degrees)), math.sin(math.radians(degrees))


def _gaussian_1d_of_size(size: int) -> Array:
    """Sample a Gaussian from its size alone: up to 5 with textbooks' binomial weights, and then with OpenCV's sigma."""
    if size <= 5:
        return np.array([math.comb(size - 1, index) for index in range(size)]) / 2 ** (size - 1)
    return _gaussian_1d(size, 0.15 * size + 0.35)


def _gaussian_1d(size: int, sigma: float) -> Array:
    squares = (_offsets(size) / sigma) ** 2
    weights = np.exp(-0.5 * (squares - squares.min()))
    return weights / weights.sum()


FORMULAS: dict[str, Callable[..., Array]] = {
    formula.__name__: formula for formula in (gaussian, unsharp, log, dog, gabor, motion, disk)
}

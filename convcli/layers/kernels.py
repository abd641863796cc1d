"""The named kernels."""

import math
import re
from collections.abc import Callable

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.layers.named import resolve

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
_ELSEWHERE = {
    **dict.fromkeys(("grey", "gray", "greyscale", "grayscale"), "That is {grey}."),
    **dict.fromkeys(("median", "bilateral", "canny"), "That is no convolution, so convcli does not have it."),
}
_ALSO_CALLED = {"blur": "gaussian", "smooth": "gaussian", "mean": "box", "average": "box", "edge": "sobel"}
_ALSO_CALLED |= {"edges": "sobel", "disc": "disk", "lens": "disk", "defocus": "disk", "sharp": "sharpen"}


def named(name: str) -> Array | None:
    """One of `EDGES` is its two kernels, as (1, 2, 3, 3)."""
    name = _plain(name)
    name = re.sub(r"^(ones|box)\((\w+)\)$", r"\1\2", name)
    if name in FIXED:
        return FIXED[name][1]
    if name in EDGES:
        return np.array([[FIXED[f"{name}-{axis}"][1] for axis in "xy"]])
    if found := re.fullmatch(r"(ones|box|gaussian)(\d{1,18})(?:x(\d{1,18}))?", name):
        high, wide = checked(int(found[2]), int(found[3] or found[2]))
        if found[1] == "gaussian":
            return sized_gaussian(high, wide)
        return np.ones((high, wide), int) if found[1] == "ones" else np.full((high, wide), 1 / (high * wide))
    is_from_imagemagick = "0x" in name  # Its 0x10 is a sigma of 10, and Python's is 16.
    if name.endswith(")") and name.partition("(")[0].strip() in FORMULAS and not is_from_imagemagick:
        return resolve("kernel", FORMULAS, name)
    return None


def edge_operator(name: object) -> str | None:
    """Such a name is no single kernel: it makes a layer of the kind `edges`."""
    return _plain(name) if isinstance(name, str) and _plain(name) in EDGES else None


def unknown_kernel(name: str) -> ConvError:
    from difflib import get_close_matches

    stem, size = (re.search(part, _plain(name)) for part in (r"^[a-z]*(-[xy]\b)?", r"(\d+(x\d+)?)?$"))
    assert stem and size
    if re.search(r"[a-z)]\s*[,+;]\s*[a-z]+\b(?!\s*=)", _plain(name)):
        return ConvError(
            f"'{name}' names several kernels", "Give them one at a time. filter and run apply them in turn."
        )
    if stem[0] in _ELSEWHERE:
        return ConvError(f"unknown kernel '{name}'", _ELSEWHERE[stem[0]].format(grey=setting("grey")))
    if stem[0] in _EXAMPLES:
        problem = f"the kernel {name} needs a size" if stem[0] == _plain(name) else f"cannot read the kernel '{name}'"
        return ConvError(problem, f"Write it like {_EXAMPLES[stem[0]]}.")
    if stem[0] in (*FIXED, *EDGES) and re.search(r"\d|\(", name):
        other = f", or {_EXAMPLES['unsharp']}" * (stem[0] == "sharpen")
        return ConvError(f"the kernel {stem[0]} takes no size", f"Write just {stem[0]}{other}.")
    guess = ""
    for close in get_close_matches(stem[0], [*FIXED, *EDGES, *_EXAMPLES, *_ALSO_CALLED], n=1, cutoff=0.7):
        meant = _ALSO_CALLED.get(close, close)
        is_sized = size[0] and meant in ("ones", "box", "gaussian")
        guess = f"; did you mean {meant + size[0] if is_sized else _EXAMPLES.get(meant, meant)}?"
    return ConvError(f"unknown kernel '{name}'{guess}", f"Choose from: {', '.join(PURPOSES)}.")


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "-")


# Kernels that are sampled from a formula. Each is the one that SciPy, scikit-image or OpenCV uses.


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


FORMULAS: dict[str, Callable[..., Array]] = {
    formula.__name__: formula for formula in (gaussian, unsharp, log, dog, gabor, motion, disk)
}

"""The named kernels."""

import re
from collections.abc import Callable

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.layers import kernel_shapes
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
FORMULAS: dict[str, Callable[..., Array]] = {
    name: getattr(kernel_shapes, name) for name in ("gaussian", "unsharp", "log", "dog", "gabor", "motion", "disk")
}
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
        high, wide = kernel_shapes.checked(int(found[2]), int(found[3] or found[2]))
        if found[1] == "gaussian":
            return kernel_shapes.sized_gaussian(high, wide)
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

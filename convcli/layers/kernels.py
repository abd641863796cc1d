"""The kernels that have names: fixed ones such as `sharpen`, and formulas such as `gaussian(2)`.

Each formula is sampled as SciPy, scikit-image or OpenCV samples it. Blurs, and the kernels that are built from them,
take as many axes as the data has, so a name becomes weights only once the layer's input is known.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError, MisfitError, setting
from convcli.layers.named import PerAxis, resolve
from convcli.layers.records import ArrayInfo
from convcli.layers.settings import Description
from convcli.notation import counted, times

_GAUSSIAN_RADIUS_IN_SIGMAS = 4  # as in scipy.ndimage
_GABOR_SIGMA_PER_WAVELENGTH = 3 * math.sqrt(math.log(2) / 2) / math.pi  # for a bandwidth of one octave
_SMALLEST_SIZE = 1e-9
_SIZES = r"\d{1,18}(?:x\d{1,18}){0,2}"
_BINOMIAL5 = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256

# Each fixed kernel's purpose and its weights.
FIXED: dict[str, tuple[str, Array]] = {
    "identity": ("changes nothing", np.pad([[1]], 1)),
    "sharpen": ("sharpens by comparing with the four neighbours", np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]])),
    "unsharp": ("sharpens gently: twice the pixel minus gaussian5", np.pad([[2]], 2) - _BINOMIAL5),
    "emboss": ("makes shapes look raised, as if lit from a corner", np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])),
    "laplacian": ("finds edges in any direction (second derivative)", np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])),
}
for _name, _smoothing in {"sobel": [1, 2, 1], "prewitt": [1, 1, 1], "scharr": [3, 10, 3]}.items():
    FIXED[f"{_name}-x"] = ("finds vertical edges (changes from left to right)", np.outer(_smoothing, [-1, 0, 1]))
    FIXED[f"{_name}-y"] = ("finds horizontal edges (changes from top to bottom)", np.outer([-1, 0, 1], _smoothing))

EDGES = ("sobel", "prewitt", "scharr")
PURPOSES = {
    "onesN": "adds up each window, as in ones3 or ones2x2",
    "boxN": "averages each window, as in box5 or box1x9",
    "gaussianN": "blurs smoothly in a window of N, as in gaussian5",
    "gaussian(SIGMA)": "blurs smoothly; a larger SIGMA blurs more",
    "gaussian(SIGMA, SIZE)": "blurs smoothly, in a window of this SIZE",
    "median(SIZE)": "takes the middle value, which removes small spots",
    "disk(RADIUS)": "blurs like a lens that is out of focus",
    "motion(LENGTH, DEGREES)": "blurs along a line; 0 degrees is horizontal",
    "unsharp(SIGMA, AMOUNT)": "sharpens; a larger AMOUNT sharpens more",
    "log(SIGMA)": "finds spots and edges (Laplacian of Gaussian)",
    "dog(S1, S2)": "finds details: gaussian(S1) minus gaussian(S2)",
    "gabor(WAVELENGTH, DEGREES)": "finds stripes; 0 degrees is vertical",
    **{name: f"finds all edges, using {name}-x and {name}-y" for name in EDGES},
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
    "median": "'median(3)'",
}
# Names that users may try and that are not kernels, each with its remedy.
_NOT_KERNELS = {
    **dict.fromkeys(("grey", "gray", "greyscale", "grayscale"), "To make a picture grey, use {grey}."),
    **dict.fromkeys(("bilateral", "canny"), "That filter is not a convolution, so convcli does not have it."),
}
_SYNONYMS = {
    **dict.fromkeys(("blur", "smooth"), "gaussian"),
    **dict.fromkeys(("mean", "average"), "box"),
    **dict.fromkeys(("edge", "edges"), "sobel"),
    **dict.fromkeys(("disc", "lens", "defocus"), "disk"),
    "sharp": "sharpen",
}


class NamedKernel(NamedTuple):
    """A kernel whose name has been read, and whose weights are not made yet."""

    make: Callable[[int], Array]
    """It makes the weights for a number of axes."""
    axes: int | None = 2
    """The number of axes that the name states, or None if the kernel takes those of the data."""
    picture_weight: float | None = None
    """For an unsharp mask, which is the picture times this weight minus a blur."""

    def weights(self, rank: int = 2) -> Array:
        return self.make(self.axes or rank)


def named(name: str) -> Array | None:
    """Return the kernel with this name, or None. It has two axes unless the name states them.

    One of `EDGES` gives its x and y kernels, with shape (1, 2, 3, 3).
    """
    if _median_size(name):
        raise ConvError("a median picks one cell of each window, so it has no weights")
    kernel = parse(name)
    return kernel.weights() if kernel else None


def parse(name: str) -> NamedKernel | None:
    """Read the name of a kernel that has weights. Return None if it is not such a name."""
    name = _normalized(name)
    name = re.sub(r"^(ones|box)\((\w+)\)$", r"\1\2", name)  # box(3) means box3.
    if name in FIXED:
        return _fixed(FIXED[name][1])._replace(picture_weight=2 if name == "unsharp" else None)
    if name in EDGES:
        return _fixed(np.array([[FIXED[f"{name}-{axis}"][1] for axis in "xy"]]))
    if match := re.fullmatch(rf"(ones|box|gaussian)({_SIZES})", name):
        return _kernel_of_size(match[1], _numbers(match[2]))
    is_from_imagemagick = re.search(r"\(\s*0x[\d.]+\s*[,)]", name)  # There, 0x2 is a radius of 0 and a sigma of 2.
    if name.endswith(")") and name.partition("(")[0].strip() in FORMULAS and not is_from_imagemagick:
        return resolve("kernel", FORMULAS, name)
    return None


def is_name(text: str) -> bool:
    """Whether `text` names a kernel. It is an error if it does, and its parameters are wrong."""
    return bool(_median_size(text) or parse(text))


def with_kernel_name(description: Description, name: str) -> Description:
    """Describe the layer that applies the kernel with this name. Edge strength and a median are not convolutions."""
    if not is_name(name):
        raise unknown_kernel(name)
    description = description.replace(kernel=None)
    if size := _median_size(name):
        if description.size:
            raise ConvError(f"the kernel {name} already has a size", f"Remove {setting('size')}.")
        return description.replace(kind="pool", mode="median", size=size, stride=description.stride or 1)
    if description.kind == "conv" and _normalized(name) in EDGES:
        return description.replace(kind="edges", operator=_normalized(name))
    return description.replace(kernel_name=name)


def states_three_axes(description: Description) -> bool:
    """Whether the layer's kernel name or its size is that of a 3-D window."""
    kernel = parse(description.kernel_name) if description.kernel_name else None
    return (kernel is not None and kernel.axes == 3) or len(description.size or ()) == 3


def fitted_to_input(description: Description, x: ArrayInfo) -> Description:
    """Turn a kernel's name into weights that have the axes of the input. A median's window follows the same rules."""
    if description.mode == "median" and not description.global_:
        return _median_fitted_to_input(description, x)
    kernel = parse(description.kernel_name) if description.kernel_name else None
    if kernel is None:
        return description
    if kernel.axes is None:
        description = _along_signal(description, x)
    if "kernel" in description.given:  # A check tries other weights in place of the named ones.
        return description
    if description.kind != "conv" or not x.rank:
        return description.replace(kernel=kernel.weights())
    if kernel.axes is None and x.signal_axis is not None:
        return description.replace(kernel=np.expand_dims(kernel.weights(1), 1 - x.signal_axis))
    weights = kernel.weights(x.rank)
    is_one_row = weights.ndim == 2 and len(weights) == 1
    if weights.ndim > x.rank and not is_one_row:
        message = (
            f"the kernel {description.kernel_name} has {weights.ndim} axes, "
            f"but the window has {counted(x.rank, 'axis')}"
        )
        if weights.ndim == 2:
            raise MisfitError(message, "For a signal, use a kernel such as box5 or 'gaussian(2)', or type one: 1,2,1.")
        layouts = f"{setting('layout', 'dhw')}, dhwc or cdhw"
        raise MisfitError(message, f"This kernel needs a stack of pictures, or a 3-D array with {layouts}.")
    return description.replace(kernel=weights)


def _median_fitted_to_input(description: Description, x: ArrayInfo) -> Description:
    """One size takes the axes of the input. Two sizes on a volume filter each slice on its own."""
    size = description.size or (2,)
    if len(size) == 1:
        return _along_signal(description.replace(size=size), x)
    if len(size) == 2 and x.rank == 3:
        return description.replace(size=(1, *size))
    return description


def _along_signal(description: Description, x: ArrayInfo) -> Description:
    """On a single row or column, make each setting that is one number act along it only."""
    if x.signal_axis is None:
        return description
    changes = {}
    for name, across in {"size": 1, "stride": 1, "dilation": 1, "pad": 0, "output_padding": 0}.items():
        value = getattr(description, name)
        if isinstance(value, tuple) and len(value) == 1:
            changes[name] = (across, *value) if x.signal_axis else (*value, across)
    return description.replace(**changes)


def _median_size(name: str) -> str | None:
    """Return the size in a name such as median(3) or median3x3x3, or None for any other name."""
    match = re.fullmatch(rf"median\s*(?:\(\s*({_SIZES})\s*\)|({_SIZES}))", _normalized(name))
    return match and (match[1] or match[2])


def unknown_kernel(name: str) -> ConvError:
    """Return the error for a name that `named` does not know, with a guess at what was meant."""
    from difflib import get_close_matches

    text = _normalized(name)
    stem_match = re.search(r"^[a-z]*(-[xy]\b)?", text)
    size_match = re.search(r"(\d+(x\d+)*)?$", text)
    assert stem_match and size_match  # Both patterns can match nothing.
    stem = stem_match[0]
    size = size_match[0]

    if re.search(r"[a-z)]\s*[,+;]\s*[a-z]+\b(?!\s*=)", text):
        return ConvError(
            f"'{name}' names several kernels",
            "Give one kernel at a time. The commands filter and run can apply several, one after another.",
        )
    if stem in _NOT_KERNELS:
        return ConvError(f"unknown kernel '{name}'", _NOT_KERNELS[stem].format(grey=setting("grey")))
    if stem in _EXAMPLES:
        problem = f"the kernel {name} needs a size" if stem == text else f"cannot read the kernel '{name}'"
        return ConvError(problem, f"Write it like {_EXAMPLES[stem]}.")
    if stem in (*FIXED, *EDGES) and re.search(r"\d|\(", name):
        alternative = f", or {_EXAMPLES['unsharp']}" if stem == "sharpen" else ""
        return ConvError(f"the kernel {stem} has a fixed size", f"Write only {stem}{alternative}.")
    guess = ""
    if close_names := get_close_matches(stem, [*FIXED, *EDGES, *_EXAMPLES, *_SYNONYMS], n=1, cutoff=0.7):
        meant = _SYNONYMS.get(close_names[0], close_names[0])
        is_sized = size and meant in ("ones", "box", "gaussian")
        suggestion = meant + size if is_sized else _EXAMPLES.get(meant, meant)
        guess = f"; did you mean {suggestion}?"
    return ConvError(f"unknown kernel '{name}'{guess}", f"Choose from: {', '.join(PURPOSES)}.")


def _kernel_of_size(family: str, sizes: Sequence[float]) -> NamedKernel:
    """Read a kernel such as ones3, box1x9 or gaussian5."""

    def make(rank: int) -> Array:
        sides = _checked_sides(_per_axis(sizes, rank))
        if family == "gaussian":
            return _outer([_gaussian_1d_of_size(side) for side in sides])
        if family == "ones":
            return np.ones(sides, int)
        return np.full(sides, 1 / math.prod(sides))

    _checked_sides(sizes)
    return NamedKernel(make, _stated_axes(sizes))


def _fixed(weights: Array) -> NamedKernel:
    return NamedKernel(lambda rank: weights)


def _normalized(name: str) -> str:
    return name.strip().lower().replace("_", "-")


# Kernels that are sampled from a formula. Users write these functions' names and the names of their parameters.
# A parameter that may be `PerAxis` is one number for all axes, or one for each, as in 1x2x2.


def gaussian(sigma: float | PerAxis, size: int | PerAxis | None = None) -> NamedKernel:
    sigmas = _sigmas(sigma)
    sizes = [_gaussian_size(sigma) for sigma in sigmas] if size is None else _checked_sides(_as_tuple(size))

    def make(rank: int) -> Array:
        sides = _checked_sides(_per_axis(sizes, rank))
        return _outer(list(map(_gaussian_1d, sides, _per_axis(sigmas, rank), strict=True)))

    return NamedKernel(make, _stated_axes(sigmas, sizes))


def unsharp(sigma: float | PerAxis, amount: float = 1) -> NamedKernel:
    if not math.isfinite(amount):
        raise ConvError(f"the amount of a kernel must be a finite number, not {amount}")
    blur = gaussian(sigma)

    def make(rank: int) -> Array:
        kernel = -amount * blur.make(rank)
        kernel[tuple(side // 2 for side in kernel.shape)] += 1 + amount
        return kernel

    return NamedKernel(make, blur.axes, picture_weight=1 + amount)


def log(sigma: float | PerAxis) -> NamedKernel:
    """Sample the Laplacian of a Gaussian, which is the sum of its second derivatives along each axis."""
    blur = gaussian(sigma)

    def make(rank: int) -> Array:
        bell = blur.make(rank)
        factor = np.zeros(bell.shape)
        for axis, (side, width) in enumerate(zip(bell.shape, _per_axis(_sigmas(sigma), rank), strict=True)):
            if width:
                along_axis = factor.swapaxes(axis, -1)
                along_axis += ((_offsets(side) / width) ** 2 - 1) / width**2
        return bell * factor

    return NamedKernel(make, blur.axes)


def dog(s1: float | PerAxis, s2: float | PerAxis | None = None) -> NamedKernel:
    """Sample the difference of two Gaussians, whose sigmas are `s1` and `s2`."""
    if s2 is None:
        s2 = PerAxis(1.6 * sigma for sigma in _sigmas(s1))
    blurs = gaussian(s1), gaussian(s2)

    def make(rank: int) -> Array:
        first, second = (blur.make(rank) for blur in blurs)
        sides = _checked_sides(list(map(max, first.shape, second.shape, strict=True)))
        return _centred(first, sides) - _centred(second, sides)

    return NamedKernel(make, _stated_axes(_sigmas(s1), _sigmas(s2)))


def gabor(wavelength: float, degrees: float = 0) -> NamedKernel:
    _require_positive(wavelength=wavelength)
    sigma = _GABOR_SIGMA_PER_WAVELENGTH * wavelength
    cosine, sine = _direction(degrees)
    down, across = _grid(math.ceil(max(3 * sigma * abs(cosine), 3 * sigma * abs(sine), 1)))
    envelope = np.exp(-(down**2 + across**2) / (2 * sigma**2)) / (2 * math.pi * sigma**2)
    return _fixed(envelope * np.cos(2 * math.pi * (across * cosine + down * sine) / wavelength))


def motion(length: float, degrees: float = 0) -> NamedKernel:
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
    return _fixed(line / line.sum())


def disk(radius: float) -> NamedKernel:
    _require_positive(radius=radius)
    down, across = _grid(int(radius))
    inside = down**2 + across**2 <= radius**2
    return _fixed(inside / inside.sum())


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split("x")]


def _as_tuple(value: float | PerAxis) -> tuple[float, ...]:
    return value if isinstance(value, PerAxis) else (value,)


def _sigmas(sigma: float | PerAxis) -> tuple[float, ...]:
    """Check one sigma, or one for each axis. Among several, a sigma of 0 leaves that axis alone."""
    sigmas = _as_tuple(sigma)
    for value in sigmas:
        if value or not any(sigmas):
            _require_positive(sigma=value)
    return sigmas


def _stated_axes(*parameters: Sequence[float]) -> int | None:
    """Return how many axes these parameters state, or None if each is a single number."""
    counts = {len(numbers) for numbers in parameters} - {1}
    if len(counts) > 1:
        raise ConvError(
            "the numbers in the kernel's name are for different numbers of axes",
            "Write each one with the same axes, as in 'dog(1x1, 2x2)'.",
        )
    return max(counts, default=None)


def _per_axis(numbers: Sequence[float], rank: int) -> list[float]:
    return list(numbers) * rank if len(numbers) == 1 else list(numbers)


def _outer(lines: Sequence[Array]) -> Array:
    """Return the separable kernel that has one of these lines along each axis."""
    return reduce(np.multiply.outer, lines)


def _centred(kernel: Array, sides: Sequence[int]) -> Array:
    """Surround a kernel with zeros until it has these sides."""
    return np.pad(kernel, [[(side - present) // 2] * 2 for side, present in zip(sides, kernel.shape, strict=True)])


def _checked_sides(sizes: Sequence[Any]) -> list[int]:
    sides = [int(size) for size in sizes]
    if min(sides) < 1 or sides != list(sizes):
        raise ConvError(f"a kernel cannot have the size {times(sizes)}", "Each side must be an integer, at least 1.")
    limits.enforce(math.prod(sides), limits.KERNEL_CELLS, "kernel cells")
    return sides


def _require_positive(**sizes: float) -> None:
    for name, size in sizes.items():
        if not _SMALLEST_SIZE <= size < math.inf:
            raise ConvError(f"a kernel's {name} must be above 0, not {size:g}")


def _gaussian_size(sigma: float) -> int:
    """Return the side of the window that holds a Gaussian."""
    (side,) = _checked_sides([2 * int(_GAUSSIAN_RADIUS_IN_SIGMAS * sigma + 0.5) + 1])
    return side


def _offsets(side: int) -> Array:
    """Return each cell's distance from the centre of a line of `side` cells."""
    return np.arange(side) - (side - 1) / 2


def _grid(radius: int) -> tuple[Array, Array]:
    """Return the row and the column of each cell of a square window, counted from its centre."""
    side = 2 * radius + 1
    _checked_sides([side, side])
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
    squares = (_offsets(size) / max(sigma, _SMALLEST_SIZE)) ** 2
    weights = np.exp(-0.5 * (squares - squares.min()))
    return weights / weights.sum()


FORMULAS: dict[str, Callable[..., NamedKernel]] = {
    formula.__name__: formula for formula in (gaussian, unsharp, log, dog, gabor, motion, disk)
}

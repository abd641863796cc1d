"""The named kernels against the libraries that define them, and the manual's tables of other tools' calls."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from convcli import conv
from convcli.layers.kernels import named

pytestmark = pytest.mark.peers

CALLS = re.findall(
    r"^\| (\w+) `(.*)` \| `((?:conv|pool) .*)` \|$",
    (Path(__file__).parents[2] / "docs/conventions.md").read_text("utf-8"),
    re.M,
)


def calls_of(*tools):
    rows = [row for row in CALLS if row[0] in tools]
    assert {tool for tool, *_ in rows} == set(tools)
    return pytest.mark.parametrize("tool, call, command", rows)


def with_input(command, arguments):
    return command.replace(" ", f" {arguments} ", 1)


@pytest.mark.parametrize("sigma", [0.4, 1, 2.3])
def test_kernels_of_a_sigma(random, sigma):
    import cv2
    from scipy import ndimage
    from skimage import filters

    x = random.random((40, 37))
    expected = {
        f"gaussian({sigma})": ndimage.gaussian_filter(x, sigma),
        f"gaussian({sigma}, 7)": cv2.GaussianBlur(x, (7, 7), sigma, borderType=cv2.BORDER_REFLECT),
        "gaussian11": cv2.GaussianBlur(x, (11, 11), 0, borderType=cv2.BORDER_REFLECT),
        f"log({sigma})": ndimage.gaussian_laplace(x, sigma),
        f"dog({sigma}, 3)": filters.difference_of_gaussians(x, sigma, 3, mode="reflect"),
        f"dog({sigma})": filters.difference_of_gaussians(x, sigma, mode="reflect"),
        f"unsharp({sigma}, 0.7)": filters.unsharp_mask(x, sigma, 0.7, preserve_range=True),
    }
    for name, theirs in expected.items():
        assert_allclose(conv(x, name, pad="same", pad_mode="symmetric"), theirs, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(("shape", "layout"), [((50,), "w"), ((20, 23), "hw"), ((22, 25, 28), "dhw")])
def test_kernels_of_any_rank(random, shape, layout):
    from scipy import ndimage

    x = random.random(shape)
    expected = {
        "gaussian(1.3)": ndimage.gaussian_filter(x, 1.3),
        "log(1.3)": ndimage.gaussian_laplace(x, 1.3),
        "box4": ndimage.uniform_filter(x, 4),
        "median(4)": ndimage.median_filter(x, 4),
        "median(5)": ndimage.median_filter(x, 5),
    }
    for name, theirs in expected.items():
        ours = conv(x, name, layout=layout, pad="same-lower", pad_mode="symmetric")
        assert_allclose(ours, theirs, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("size", [3, 7, 13])
@pytest.mark.parametrize("degrees", [0, 30, 45, 90, -110])
def test_kernels_of_a_size_and_an_angle(size, degrees):
    from scipy import ndimage
    from skimage import filters, morphology

    assert_allclose(
        named(f"gabor({size}, {degrees})"), filters.gabor_kernel(1 / size, np.radians(degrees)).real, atol=1e-14
    )
    assert_allclose(named(f"disk({size})"), morphology.disk(size) / morphology.disk(size).sum())
    line = np.pad(np.ones((1, size)), [(10, 10), (10 - size // 2,) * 2])
    turned, ours = ndimage.rotate(line, degrees, reshape=False, order=1), named(f"motion({size}, {degrees})")
    assert_allclose(np.pad(ours, [(10 - side // 2,) * 2 for side in ours.shape]), turned / turned.sum(), atol=1e-11)


def test_edge_strength(random):
    import cv2
    from scipy import ndimage

    x = random.integers(0, 256, (300, 280)).astype(np.uint8)
    parts = {
        "sobel": [ndimage.sobel(x.astype(float), axis) for axis in (0, 1)],
        "prewitt": [ndimage.prewitt(x.astype(float), axis) for axis in (0, 1)],
        "scharr": [cv2.Scharr(x, cv2.CV_64F, *order, borderType=cv2.BORDER_REFLECT) for order in ((0, 1), (1, 0))],
    }
    for name, (down, across) in parts.items():
        assert_allclose(conv(x, name, pad="same", pad_mode="symmetric"), np.hypot(down, across), rtol=3e-7)


@calls_of("SciPy")
def test_calls_on_arrays(cli, random, tool, call, command):
    from scipy import ndimage, signal

    np.save("x", x := random.normal(size=(9, 8)))
    np.save("k", k := random.normal(size=(4, 2)))
    theirs = eval(call, {"signal": signal, "ndimage": ndimage, "x": x, "k": k})
    assert_allclose(cli.array(with_input(command, "x.npy -k k.npy")), theirs, atol=1e-12)


@calls_of("PyTorch")
def test_calls_of_pytorch(cli, torch, random, tool, call, command):
    rank = int(re.search(r"(\d)d", call)[1])
    shapes = {"x": (2, 4, *(8, 7, 6)[:rank]), "w": (4, 4, *[3] * rank), "b": (4,)}
    arrays = {name: random.normal(size=shape) for name, shape in shapes.items()}
    for name, array in arrays.items():
        np.save(name, array)
    theirs = eval(call, vars(torch.nn.functional) | {name: torch.tensor(array) for name, array in arrays.items()})
    assert_allclose(cli.array(with_input(command, "x.npy")), theirs.numpy(), atol=1e-12)


@calls_of("Keras")
def test_calls_of_keras(cli, keras, random, tool, call, command):
    np.save("x", x := random.normal(size=(2, 8, 4) if "1D" in call else (2, 8, 7, 4)).astype("f4"))
    layer = eval(call, dict(vars(keras.layers)))
    theirs = keras.ops.convert_to_numpy(layer(x))
    for weights in layer.get_weights()[:1]:
        np.save("w", weights)
        command += " --kernel w.npy"
    assert_allclose(cli.array(with_input(command, "x.npy")), theirs, atol=1e-5)


@calls_of("OpenCV", "vips", "ImageMagick")
@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("kernel", [[[1, 2], [3, 2], [1, 0], [5, 2]], [[-4, 2], [30, -2], [-6, 0], [-5, 1]]])
def test_calls_on_pictures(cli, random, tool, call, command, channels, kernel):
    import cv2

    x, k = random.integers(1, 256, (12, 11, channels), np.uint8), np.divide(kernel, 16)
    Image.fromarray(x).save("x.png")
    np.savetxt("k.mat", k, header="2 4", comments="")
    if tool == "OpenCV":
        Image.fromarray(eval(call, {"filter2D": cv2.filter2D, "x": x, "k": k})).save("theirs.png")
    else:
        typed = "2x4: " + ",".join(map(str, k.ravel()))
        words = (
            ["vips", call, "x.png", "theirs.png", "k.mat"]
            if tool == "vips"
            else ["convert", "x.png", *call.split(), typed, "theirs.png"]
        )
        if not shutil.which(words[0]):
            pytest.skip(f"{words[0]} is not installed")
        subprocess.run(words, check=True)
    cli.ok(with_input(command, "x.png -k k.mat -o ours.png"))
    ours, theirs = (np.asarray(Image.open(f"{name}.png").convert("RGBA"), int) for name in ("ours", "theirs"))
    assert np.abs(ours - theirs).max() <= 1

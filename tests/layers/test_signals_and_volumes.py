"""Named kernels take the axes of the data, and a stack's time points and channels stay apart."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import convcli
from convcli.layers.kernels import named

SAME = "--pad same --pad-mode edge"


def bell(sigma):
    offsets = np.arange(-int(4 * sigma + 0.5), int(4 * sigma + 0.5) + 1)
    weights = np.exp(-(offsets**2) / (2 * sigma**2))
    return weights / weights.sum()


def along(x, line, axis):
    """Filter one axis, with copied edges."""
    return np.apply_along_axis(lambda row: np.correlate(np.pad(row, len(line) // 2, "edge"), line), axis, x)


def blurred(x, sigmas):
    for axis, sigma in enumerate(sigmas):
        x = along(x, bell(sigma), axis) if sigma else x
    return x


def second_derivative(sigma):
    offsets = np.arange(len(bell(sigma))) - len(bell(sigma)) // 2
    return bell(sigma) * (offsets**2 - sigma**2) / sigma**4


def laplacian_of_gaussian(x, sigma):
    others = (np.where(np.arange(x.ndim) == axis, 0, sigma) for axis in range(x.ndim))
    return sum(along(blurred(x, sigmas), second_derivative(sigma), axis) for axis, sigmas in enumerate(others))


FILTERS = {
    "box3": lambda x: sliding_window_view(np.pad(x, 1, "edge"), (3,) * x.ndim).mean(tuple(range(-x.ndim, 0))),
    "ones3": lambda x: sliding_window_view(np.pad(x, 1, "edge"), (3,) * x.ndim).sum(tuple(range(-x.ndim, 0))),
    "gaussian3": lambda x: blurred_by(x, [0.25, 0.5, 0.25]),
    "gaussian(1.2)": lambda x: blurred(x, [1.2] * x.ndim),
    "unsharp(1,0.5)": lambda x: x + 0.5 * (x - blurred(x, [1] * x.ndim)),
    "log(1)": lambda x: laplacian_of_gaussian(x, 1),
    "dog(0.5,1)": lambda x: blurred(x, [0.5] * x.ndim) - blurred(x, [1] * x.ndim),
    "median(3)": lambda x: np.median(
        sliding_window_view(np.pad(x, 1, "edge"), (3,) * x.ndim), tuple(range(-x.ndim, 0))
    ),
}


def blurred_by(x, line):
    for axis in range(x.ndim):
        x = along(x, line, axis)
    return x


@pytest.mark.parametrize("kernel", FILTERS)
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((20,), ""), ((1, 20), ""), ((20, 1), ""), ((20,), "w"), ((7, 9), ""), ((6, 7, 8), "dhw"), ((26, 28, 30), "dhw")],
)
def test_a_named_kernel_has_the_axes_of_the_data(cli, random, kernel, shape, layout):
    np.save("x", x := random.random(shape))
    out = cli.array(f"conv x.npy -k '{kernel}' {SAME} {layout and '--layout'} {layout}")
    assert_allclose(out, FILTERS[kernel](x.squeeze()).reshape(shape), atol=1e-12)


@pytest.mark.parametrize("separator", ["\n", ","])
def test_single_settings_act_along_a_signal_and_through_a_network(cli, separator):
    x = np.arange(12) ** 2
    Path("signal.csv").write_text(separator.join(map(str, x)))
    padded = np.pad(x, 2)
    out = cli.array("conv signal.csv -k ones3 --pad 2 --stride 3 --dilation 2")
    assert_array_equal(out.ravel(), (padded[:-4] + padded[2:-2] + padded[4:])[::3])
    out = cli.array("run signal.csv --layer 'conv -k ones3' --layer 'conv -k ones2 --pad 1'")
    assert_array_equal(out.ravel(), np.convolve(np.convolve(x, [1, 1, 1], "valid"), [1, 1]))


def test_only_a_signal_is_1d(cli):
    Image.fromarray(np.full((1, 9), 90, np.uint8)).save("row.png")
    np.save("row", np.full((1, 1, 1, 9), 90))
    assert cli.array("conv row.png -k box3 --pad same").flat[4] == pytest.approx(30)
    assert cli.array("conv row.npy --layout nchw -k box3 --pad same").flat[4] == pytest.approx(30)
    assert cli.array("conv 90,90,90 -k box3x3 --pad same").flat[1] == pytest.approx(30)
    one_row_left = "run '90,90,90;90,90,90' --layer 'pool --size 2,1' --layer 'conv -k box3 --pad same'"
    assert cli.array(one_row_left).flat[1] == pytest.approx(30)


def test_a_2d_window_on_a_signal_is_not_told_to_pad(cli):
    assert "'1;2;1'" in cli.error("conv '1;2;3;4' -k sharpen")
    assert "--size 2,1" in cli.error("pool '1;2;3;4'")
    np.save("x", np.ones((9, 3)))
    assert "has 2 axes" in cli.error("conv x.npy --layout wc -k sharpen")


def test_sizes_joined_by_x_state_the_axes(cli, random):
    np.save("x", x := random.random((6, 7, 8)))
    assert_allclose(cli.array(f"conv x.npy -k 'gaussian(0.5x0x1)' {SAME}"), blurred(x, (0.5, 0, 1)))
    assert_allclose(cli.array(f"conv x.npy --layout dhw -k 'gaussian(1x1)' {SAME}"), blurred(x, (0, 1, 1)))
    assert named("gaussian(1, 3x5x7)").shape == (3, 5, 7)
    assert cli.json("kernels box2x3x4")["shape"] == [2, 3, 4]
    Image.new("RGB", (8, 8)).save("a.png")
    assert "3 axes" in cli.error("conv a.png -k box3x3x3")  # It must not be one filter that sums the colours.


@pytest.mark.parametrize("name", ["gaussian(0x2)", "gaussian(0x0x0)", "gaussian(1x2, 3x3x3)", "box3x0", "disk(1x2)"])
def test_sizes_that_make_no_sense(cli, name):
    assert "kernel" in cli.error(f"conv '1,2;3,4' -k '{name}' --pad same")


def test_a_long_kernel_on_a_signal_is_not_limited_by_its_square(random):
    x = random.random(30000)
    assert_allclose(convcli.conv(x, "box10000")[::5000], np.convolve(x, np.full(10000, 1e-4), "valid")[::5000])


@pytest.mark.parametrize("kernel", ["gaussian(1)", "unsharp(1)", "ones5"])
@pytest.mark.parametrize(
    "window",
    [{"pad": "same", "pad_value": 3}, {"pad": 5, "pad_mode": "wrap", "stride": (2, 1, 3)}, {"dilation": (2, 1, 1)}],
)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_a_separated_volume_equals_the_plain_product(monkeypatch, random, kernel, window, dtype):
    monkeypatch.setattr("convcli.engine.separable._PATCH_CELLS", 2**13)
    monkeypatch.setattr("convcli.backends._MIN_SEPARATED_MACS", 0)
    x = random.integers(0, 200, (2, 20, 18, 30, 2)).astype(dtype)
    if dtype is np.float32:
        x[0, 9, 9, 9] = np.inf, np.nan
    expected = convcli.conv(x, kernel, layout="ndhwc", algorithm="im2col", **window)
    assert_allclose(convcli.conv(x, kernel, layout="ndhwc", **window), expected, rtol=1e-5, atol=1e-3)


def test_a_3d_gaussian_is_separated_and_passes_its_own_check(cli, random):
    np.save("x", random.random((20, 30, 40), np.float32))
    for kernel in ("gaussian(1)", "log(1)", "unsharp(1)"):
        command = f"conv x.npy --layout dhw -k '{kernel}' {SAME}"
        assert cli.json(f"{command} -o y.npy")["path"] == "separable"
        cli.ok(f"{command} --check y.npy")


@pytest.mark.parametrize(
    ("kind", "axes"), [("imagej", "TZC"), ("ome", "TZC"), ("ome", "ZCT"), ("ome", "CTZ"), ("shaped", "CZT")]
)
def test_a_3d_window_moves_along_z(cli, random, kind, axes):
    shape = [{"T": 2, "Z": 6, "C": 3}[axis] for axis in axes]
    x = random.random((*shape, 8, 10), np.float32)
    metadata = {"axes": f"{axes}YX", "spacing" if kind == "imagej" else "PhysicalSizeZ": 1.5}
    tifffile.imwrite("a.tif", x, metadata=metadata, photometric="minisblack", **{kind: True})
    z = axes.index("Z")
    sigmas = np.where(np.isin(np.arange(5), [z, 3, 4]), 0.5, 0)
    for command in ("filter a.tif -k 'gaussian(0.5x0.5x0.5)'", f"conv a.tif --layout dhwc -k 'gaussian(0.5)' {SAME}"):
        cli.ok(f"{command} -o b.tif")
        assert_allclose(tifffile.imread("b.tif"), blurred(x, sigmas), atol=1e-6)
    cli.ok(f"{command} --check b.tif")
    assert cli.run(f"{command} --check a.tif")[0] == 1
    assert cli.array(command).shape == (6, 6, 8, 10, 1)

    cli.ok("pool a.tif --size 2,1,1 -o c.tif")
    assert_array_equal(tifffile.imread("c.tif"), np.maximum(x.take([0, 2, 4], z), x.take([1, 3, 5], z)))
    with tifffile.TiffFile("c.tif") as file:
        assert file.series[0].axes == f"{axes}YX"
        assert kind != "imagej" or file.imagej_metadata["spacing"] == 3
        assert kind != "ome" or 'PhysicalSizeZ="3.0"' in file.ome_metadata


def test_a_stack_without_z(cli, random):
    x = random.random((5, 8, 10), np.float32)
    tifffile.imwrite("time.tif", x, imagej=True, metadata={"axes": "TYX"})
    tifffile.imwrite("pages.tif", x, metadata=None)
    tifffile.imwrite("two.tif", np.stack([x, x], 1), imagej=True, metadata={"axes": "TCYX"})
    assert "T (5)" in cli.error("filter time.tif -k box3x3x3 -o b.tif")
    assert "T (5) and C (2)" in cli.error("conv two.tif --layout dhwc -k box3 -o b.tif")
    for command in (f"conv time.tif --layout dhwc -k box3 {SAME}", "filter pages.tif -k box3x3x3"):
        cli.ok(f"{command} -o b.tif")
        assert_allclose(tifffile.imread("b.tif"), FILTERS["box3"](x), atol=1e-6)


def test_edge_strength_and_a_flat_median_filter_each_slice_of_a_volume(cli, random):
    x = random.random((3, 6, 7))
    np.save("x", x)
    windows = sliding_window_view(x, (3, 3), axis=(1, 2))
    across, down = ((windows * named(name)).sum((3, 4)) for name in ("sobel-x", "sobel-y"))
    command = "conv x.npy --layout dhw -k"
    assert_allclose(cli.array(f"{command} sobel"), np.hypot(across, down))
    assert_array_equal(cli.array(f"{command} 'median(3x3)'"), np.median(windows, (3, 4)))
    explained = cli.json(f"{command} sobel --explain 1,2,3")["explain"]
    assert explained["value"] == pytest.approx(np.hypot(across, down)[1, 2, 3])
    assert "hypot" in cli.ok(f"{command} sobel -v")


def test_a_window_with_three_axes_needs_no_layout_in_python(random):
    x = random.random((4, 5, 6))
    windows = sliding_window_view(x, (2, 2, 2))
    assert_allclose(convcli.conv(x, "box2x2x2"), windows.mean((3, 4, 5)))
    assert_array_equal(convcli.max_pool(x, (2, 2, 2), stride=1), windows.max((3, 4, 5)))


def test_a_named_median_refuses_a_second_size(cli):
    assert "--size" in cli.error("conv 1,2,3,4,5 -k 'median(3)' --size 5")


@pytest.mark.parametrize(
    ("signal", "across", "along", "name"),
    [("'1;2;4'", "1,2,1", "'1;2;1'", "column"), ("1,2,4", "'1;2;1'", "1,2,1", "row")],
)
def test_the_summary_says_when_a_kernel_lies_across_a_signal(cli, signal, across, along, name):
    line = f"conv {signal} --pad same -k"
    summary = " ".join(cli.ok(f"{line} {across}").split())
    assert f"lies across the {name}" in summary and f"such as {along}." in summary
    assert cli.array(f"{line} {across}").ravel().tolist() == [2, 4, 8]
    assert cli.array(f"{line} {along}").ravel().tolist() == [4, 9, 10]
    for kernel in (along, "box3", "2"):
        assert "across" not in cli.ok(f"{line} {kernel}")

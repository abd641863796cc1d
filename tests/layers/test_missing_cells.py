"""NaN and declared no-data values, and the colours under transparent pixels."""

from functools import partial

import numpy as np
import pytest
import tifffile
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import convcli
from convcli.layers.kernels import named

SAME = "--pad same --pad-mode edge"
NO_DATA_TAG = 42113
UPPER_MEDIAN = partial(np.nanquantile, q=0.5, method="higher")


@pytest.fixture
def terrain(random):
    x = random.uniform(100, 200, (24, 30)).astype(np.float32)
    x[random.random(x.shape) < 0.05] = np.nan
    x[5:12, 5:12] = np.nan
    return x


def write(name, x, no_data=None):
    tags = [] if no_data is None else [(NO_DATA_TAG, "s", 0, str(no_data), True)]
    tifffile.imwrite(name, x, extratags=tags)


def read(name):
    with tifffile.TiffFile(name) as file:
        return file.asarray(), file.pages[0].tags.valueof(NO_DATA_TAG)


def windows_of(x, size, mode="edge"):
    return sliding_window_view(np.pad(x.astype(float), size // 2, mode), (size, size))


def average_of_known(x, kernel, mode="edge"):
    cells = windows_of(x, len(kernel), mode)
    used = (~np.isnan(cells) * kernel).sum((2, 3))
    return np.nansum(cells * kernel, (2, 3)) / np.where(used > 0, used, np.nan)


@pytest.mark.parametrize("name", ["box3", "gaussian(1)", "disk(2)", "ones3"])
@pytest.mark.parametrize(("pad_mode", "numpy_mode"), [("zeros", "constant"), ("reflect", "reflect")])
def test_a_blur_is_divided_by_the_weights_that_were_used(terrain, name, pad_mode, numpy_mode):
    kernel = named(name)
    expected = kernel.sum() * average_of_known(terrain, kernel, numpy_mode)
    settings = {"pad": "same", "pad_mode": pad_mode}
    assert_allclose(convcli.conv2d(terrain, name, missing="fill", **settings), expected, rtol=1e-5)
    expected[np.isnan(terrain)] = np.nan
    assert_allclose(convcli.conv2d(terrain, name, missing="ignore", **settings), expected, rtol=1e-5)
    spread = (windows_of(terrain, len(kernel), numpy_mode) * kernel).sum((2, 3))
    for rule in (None, "spread", "none"):
        assert_allclose(convcli.conv2d(terrain, name, missing=rule, **settings), spread, rtol=1e-5)


def test_a_large_kernel_fills_nothing_that_it_cannot_reach():
    x = np.full((300, 300), np.nan, np.float32)
    x[:, :40] = 7
    out = convcli.conv2d(x, "disk(40)", missing="fill", pad="same", pad_mode="edge")
    assert_allclose(out[:, :80], 7, rtol=1e-4)
    assert np.isnan(out[:, 80:]).all()


@pytest.mark.parametrize("rule", ["ignore", "fill"])
@pytest.mark.parametrize(
    ("name", "blur", "amount"), [("unsharp(1, 0.7)", "gaussian(1)", 0.7), ("unsharp", "gaussian5", 1)]
)
def test_unsharp_is_the_picture_minus_a_normalised_blur(terrain, rule, name, blur, amount):
    blurred = average_of_known(terrain, named(blur))
    expected = terrain + amount * (terrain - blurred)
    if rule == "fill":
        expected = np.where(np.isnan(terrain), blurred, expected)
    assert_allclose(convcli.conv2d(terrain, name, missing=rule, pad="same", pad_mode="edge"), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["sobel-x", "sobel", "laplacian", "sharpen", "log(1)"])
def test_a_hole_in_a_slope_does_no_harm_to_its_neighbours(name):
    rows, columns = np.mgrid[:30, :30]
    slope = 1000 + 3.0 * rows + 7.0 * columns
    holed = slope.copy()
    holed[14, 15] = np.nan
    expected = convcli.conv2d(slope, name)
    assert_allclose(convcli.conv2d(holed, name, missing="fill"), expected, atol=1e-9)
    out = convcli.conv2d(holed, name, missing="ignore")
    assert np.isnan(out).sum() == 1
    assert_allclose(out[~np.isnan(out)], expected[~np.isnan(out)], atol=1e-9)


def test_a_layer_is_missing_where_a_channel_that_it_reads_is(random):
    x, w = np.ones((1, 4, 6, 6)), random.random((6, 2, 3, 3))
    x[0, 3, 2, 2] = np.nan
    expected = np.broadcast_to(w.sum((1, 2, 3))[:, None, None], (6, 4, 4)).copy()
    expected[3:, 1, 1] = np.nan
    assert_allclose(convcli.conv(x, w, groups=2, missing="ignore")[0], expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy warns of windows that hold only NaN.
@pytest.mark.parametrize(("mode", "function"), [("avg", np.nanmean), ("max", np.nanmax), ("median", UPPER_MEDIAN)])
def test_pooling_takes_the_known_cells(cli, terrain, mode, function):
    np.save("x", terrain)
    cells = windows_of(terrain, 3)
    expected = function(cells, axis=(2, 3))
    command = f"pool x.npy --mode {mode} --size 3 --missing ignore"
    assert_allclose(cli.array(command), expected[1::3, 1::3], rtol=1e-6)
    assert_allclose(cli.array(f"{command} --stride 1 {SAME}"), np.where(np.isnan(terrain), np.nan, expected), rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "stored", "declared"),
    [("f4", -9999, -9999), ("i2", -32768, -32768), ("u1", 0, 0), ("u2", 65535, 65535), ("i4", 2**31 - 1, 2**31 - 1)]
    + [("f4", np.finfo("f4").min, "-3.40282e+38")],
)
def test_a_declared_value_is_left_out_and_kept(cli, terrain, dtype, stored, declared):
    terrain = terrain.round()
    is_missing = np.isnan(terrain)
    write("a.tif", np.where(is_missing, stored, terrain.astype(float)).astype(dtype), declared)
    expected = np.where(is_missing, np.nan, average_of_known(terrain, named("box3")))
    assert cli.json("filter a.tif -k box3 -o b.tif")["missing_cells"] == is_missing.sum()
    out, no_data = read("b.tif")
    assert out.dtype == dtype and float(no_data) == float(declared)
    assert_array_equal(out == out.dtype.type(float(no_data)), is_missing)
    assert_allclose(out[~is_missing], expected[~is_missing], atol=0.501)

    command = f"conv a.tif -k box3 {SAME}"
    assert "--missing" in cli.error(f"{command} -o c.npy")
    assert_allclose(cli.array(f"{command} --missing ignore"), expected, rtol=1e-6)
    np.save("theirs", np.where(is_missing, stored, expected).astype("f4" if dtype == "f4" else "f8"))
    for right in ("b.tif", "result.npy", "theirs.npy"):
        cli.ok(f"{command} --missing ignore --check {right}")
    assert cli.run(f"{command} --missing fill --check b.tif")[0] == 1
    assert_array_equal(np.isnan(cli.array(f"{command} --missing spread")), windows_of(is_missing, 3).any((2, 3)))


def test_a_no_data_value_as_a_plain_number(cli):
    write("a.tif", np.array([[9, -9999, 18]], "i2"), -9999)
    cli.ok("conv a.tif -k 1,1,1 --missing none -o b.tif")
    assert read("b.tif")[0].tolist() == [[-9972]] and read("b.tif")[1] is None
    assert cli.array("show a.tif").tolist() == [[9, -9999, 18]]
    cli.ok("show a.tif -o c.tif")
    assert read("c.tif")[0].tolist() == [[9, -9999, 18]] and float(read("c.tif")[1]) == -9999
    cli.ok("show a.tif -o c.png")
    assert np.asarray(Image.open("c.png")).tolist() == [[0, 0, 255]]


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_a_computed_value_is_never_taken_for_missing(cli, dtype):
    write("a.tif", np.array([[-5, 5, -5, 5]], dtype), 0)
    cli.ok("filter a.tif -k 0.5,0.5 -o b.tif")
    out, no_data = read("b.tif")
    assert float(no_data) == 0 and out.tolist() == [[1 if dtype == "i2" else 2.0**-149] * 3 + [5]]
    cli.ok(f"conv a.tif -k 0.5,0.5 {SAME} --check b.tif")


def test_a_type_that_cannot_hold_the_no_data_value_gets_another(cli):
    write("a.tif", np.array([[1, 2, -9999, 3]], "f4"), -9999)
    cli.ok("filter a.tif -k identity --bits 8 -o b.tif")
    out, no_data = read("b.tif")
    assert float(no_data) == 0 and out.tolist() == [[1, 128, 0, 255]]


@pytest.mark.parametrize("kernel", ["gaussian(1)", "unsharp(1)", "sobel-x", "median(3)"])
def test_missing_cells_are_explained_and_checked(cli, terrain, kernel):
    np.save("x", terrain)
    command = f"conv x.npy -k '{kernel}' {SAME} --missing ignore"
    out = cli.array(command)
    assert f"{np.isnan(terrain).sum()} of 720 cells" in cli.ok(command)
    assert cli.json(f"{command} --explain 4,6")["explain"]["value"] == pytest.approx(out[4, 6], rel=1e-5)
    cli.ok(f"{command} --explain 6,6 --figure a.svg")
    cli.ok(f"{command} --check result.npy")
    out[4, 6] += 0.01
    np.save("wrong", out)
    assert cli.run(f"{command} --check wrong.npy")[0] == 1
    assert "gradient" in cli.error(f"{command} --dout ones")


@pytest.mark.parametrize("kernel", ["unsharp(2)", "unsharp", "sharpen", "emboss", "median(5)", "gaussian(1)"])
def test_hidden_colours_never_tint_a_logo(cli, kernel):
    logo = np.full((24, 24, 4), (0, 255, 0, 0), np.uint8)
    logo[6:18, 6:18] = 200, 100, 50, 255
    Image.fromarray(logo).save("a.png")
    cli.ok(f"filter a.png -k '{kernel}' -o b.png")
    out = np.asarray(Image.open("b.png"))
    assert (out[6:18, 6:18, :3] == (200, 100, 50)).all()
    assert kernel == "gaussian(1)" or (out[..., 3] == logo[..., 3]).all()


def test_unsharp_weights_its_blur_by_alpha(cli, random):
    pixels = random.integers(1, 256, (12, 14, 4), np.uint8)
    Image.fromarray(pixels).save("a.png")
    out = cli.array(f"conv a.png -k 'unsharp(1, 0.5)' {SAME}")
    weights = windows_of(pixels[..., 3], 9) * named("gaussian(1)")
    for channel in range(3):
        colour = pixels[..., channel]
        blurred = (windows_of(colour, 9) * weights).sum((2, 3)) / weights.sum((2, 3))
        assert_allclose(out[..., channel], colour + 0.5 * (colour - blurred), atol=1e-3)
    assert_array_equal(out[..., 3], pixels[..., 3])
    cli.ok(f"conv a.png -k 'unsharp(1, 0.5)' {SAME} --check result.npy")


def test_alpha_and_missing_cells_together(cli):
    pixels = np.array([[[8, 8, 8, 1], [np.nan, 2, 2, 1], [2, 5, 5, 0.5]]], np.float32)
    tifffile.imwrite("a.tif", pixels, photometric="rgb", extrasamples=["unassalpha"])
    assert_allclose(cli.array("conv a.tif -k box1x3 --missing fill"), [[[6, 5, 5, 2.5 / 3]]], rtol=1e-6)


def test_a_window_that_wraps_around_loses_no_known_cell():
    x = np.full((6, 10), 7.0)
    x[:, 5:] = np.nan
    out = convcli.conv(x, "sobel-x", pad="same", pad_mode="wrap", missing="ignore")
    assert_allclose(out, x * 0, atol=1e-12)


@pytest.mark.parametrize("dtype", ["u8", "i8"])
def test_a_no_data_value_that_no_float_can_hold(cli, dtype):
    no_data = np.iinfo(dtype).max
    write("a.tif", np.array([[4, no_data, 4, 4]], dtype), no_data)
    cli.ok("filter a.tif -k box3 -o b.tif")
    out, declared = read("b.tif")
    assert int(declared) == no_data and out.tolist() == [[4, no_data, 4, 4]]


def test_a_check_does_not_take_a_real_zero_for_a_no_data_value_of_zero(cli):
    write("a.tif", np.array([[7, 7, 7, 0, 7, 7]], "u1"), 0)
    command = "conv a.tif -k 1,-1 --missing"
    np.save("nan", [[0, 0, 0, np.nan, 0]])
    np.save("zeros", np.zeros((1, 5)))
    np.save("too_many", [[np.nan, 0, 0, np.nan, 0]])
    cli.ok(f"{command} ignore --check nan.npy")
    cli.ok(f"{command} ignore --check zeros.npy")
    cli.ok(f"{command} fill --check zeros.npy")
    assert cli.run(f"{command} ignore --check too_many.npy")[0] == 1


def test_an_integer_type_cannot_hold_missing_cells(cli):
    write("a.tif", np.array([[1, 2, -9999, 4]], "i2"), -9999)
    command = "conv a.tif -k box1x3 --dtype int16 --missing"
    error = cli.error(f"{command} ignore -o b.tif")
    assert "missing cells" in error and "--missing fill" in error
    assert cli.array(f"{command} fill").tolist() == [[2, 3]]

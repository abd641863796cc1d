import io
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageDraw

from convcli.files.tensor import PictureInfo
from convcli.pictures.codecs import png as png
from tests.cases import pairs, randoms

BAR = np.array([[200, 200, 200, 0, 0, 0, 100, 100]], np.uint8).repeat(3, axis=0)


def pixels(path):
    return np.asarray(Image.open(path))


@pytest.mark.parametrize(
    ("flags", "row", "words"),
    [
        ("--kernel box1x3", [200, 133, 67, 0, 33, 67], "clamped"),
        ("--kernel -1,3,-1", [200, 255, 0, 0, 0, 200], "clamped"),
        ("--kernel 0.25,0,0.25", [100, 50, 50, 0, 25, 25], "clamped"),
        ("--kernel -1,0,1 --bias 150", [150, 0, 0, 150, 250, 250], "clamped"),
        ("--kernel -1,0,1", [128, 28, 28, 128, 178, 178], "possible range -255..255"),
        ("--kernel 1,1,1", [200, 133, 67, 0, 33, 67], "possible range 0..765"),
        ("--kernel -1,0,1 --activation relu", [0, 0, 0, 0, 100, 100], "possible range 0..255"),
        ("--kernel -1,0,1 --filters 1", [170, 0, 0, 170, 255, 255], "stretched"),
        ("--kernel 0,1,0 --scale 1/255", [255, 255, 0, 0, 0, 128], "stretched"),
        ("--kernel -1,0,1 --range abs", [0, 200, 200, 0, 100, 100], "absolute"),
        ("--kernel -1,0,1 --range clip", [0, 0, 0, 0, 100, 100], "clamped"),
    ],
)
def test_range_rules(cli, flags, row, words):
    Image.fromarray(BAR).save("x.png")
    summary = " ".join(cli.ok(f"conv x.png {flags} -o y.png").split())
    assert_allclose(pixels("y.png")[0], row, atol=0.5 + ("--scale" in flags))
    assert words in summary and "--range" in summary


def test_tiff_holds_exact_values_unless_brightness_is_kept(cli):
    Image.fromarray(BAR).save("x.png")
    tifffile.imwrite("float.tif", np.array([[-5, 900]], np.float32))
    tifffile.imwrite("signed.tif", np.array([[-30000, 30000, -3]], np.int16))
    cases = {
        "x.png --kernel -1,0,1": ("int32", [0, -200, -200, 0, 100, 100]),
        "x.png --kernel box1x3": ("uint8", [200, 133, 67, 0, 33, 67]),
        "float.tif --kernel box1x2": ("float32", [447.5]),
        "signed.tif --kernel -1,2": ("int16", [32767, -30006]),
    }
    for line, expected in cases.items():
        cli.ok(f"conv {line} -o y.tif")
        assert (tifffile.imread("y.tif").dtype, tifffile.imread("y.tif")[0].tolist()) == expected


@pytest.mark.parametrize("ending", ["png", "tif", "ppm"])
def test_sixteen_bits_are_kept(cli, random, ending):
    np.save("x.npy", x := random.integers(0, 65536, (6, 7, 3), np.uint16))
    cli.ok(f"conv x.npy --kernel ones1x1 -o y.{ending}")
    assert_array_equal(cli.array(f"show y.{ending}"), x, strict=True)


@pytest.mark.parametrize("ending", ["jpg", "webp", "avif", "bmp", "gif"])
def test_sixteen_bits_are_scaled_where_they_cannot_be_kept(cli, ending):
    np.save("x.npy", np.full((16, 16), 257 * 100, np.uint16))
    assert "scaled to 0..255" in " ".join(cli.ok(f"show x.npy -o y.{ending}").split())
    assert_allclose(np.asarray(Image.open(f"y.{ending}").convert("L")), 100, atol=1)


def test_alpha(cli):
    Image.fromarray(np.array([[[200, 0, 0, 255], [0, 100, 0, 0], [0, 0, 90, 51]]], np.uint8)).save("x.png")
    np.save("four.npy", np.ones((1, 4, 1, 1), int))
    cases = {
        "conv x.png --kernel box1x3": [500 / 3, 0, 15, 102],
        "pool x.png --mode avg --size 1,3": [500 / 3, 0, 15, 102],
        "conv x.png --kernel box1x3 --alpha channel": [200 / 3, 100 / 3, 30, 102],
        "conv x.png --kernel 1,1,-1 --bias 1,2,3": [201, 102, -87, 0],
        "pool x.png --size 1,3": [200, 100, 90, 0],
        "conv x.png --kernel 0,0,1": [0, 0, 90, 51],
        "conv x.png --kernel ones1x3 --filters 1": [390],
        "conv x.png --kernel four.npy": [455],
    }
    for line, expected in cases.items():
        assert_allclose(cli.array(line)[0, 0], expected, rtol=1e-6, err_msg=line)
    assert "white background" in cli.ok("show x.png -o y.bmp")
    assert pixels("y.bmp").tolist() == [[[200, 0, 0], [255, 255, 255], [204, 204, 222]]]
    assert "--alpha channel" in cli.error("conv x.png --kernel box1x3 --dout ones")


@pytest.mark.parametrize("kernel", ["gaussian5", "box3", "sharpen", "sobel-x"])
def test_an_opaque_picture_gives_the_same_colours_as_one_without_alpha(cli, samples, kernel):
    Image.open(samples / "photo.jpg").convert("RGBA").save("rgba.png")
    for source, target in ((samples / "photo.jpg", "a.png"), ("rgba.png", "b.png")):
        cli.ok(f"conv {source} --kernel {kernel} --pad same --pad-mode edge -o {target}")
    assert_allclose(pixels("b.png")[..., :3], pixels("a.png"), atol=1)
    assert (pixels("b.png")[..., 3] == 255).all()


@pytest.mark.parametrize("ending", ["png", "jpg", "tif", "webp", "avif"])
def test_profile_and_pixel_size_are_kept_and_camera_data_is_not(cli, ending):
    profile, exif = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(70000), Image.Exif()
    exif[272], exif[34853] = "SecretCam", {1: "N"}
    Image.new("RGB", (20, 20), "teal").save("x.jpg", icc_profile=profile, dpi=(300, 150), exif=exif)
    cli.ok(f"conv x.jpg --kernel box3 -o y.{ending}")
    with Image.open(f"y.{ending}") as written:
        assert written.info["icc_profile"] == profile and 34853 not in written.getexif()
        assert ending in ("webp", "avif") or written.info["dpi"] == pytest.approx((300, 150), abs=0.1)
    assert b"SecretCam" not in Path(f"y.{ending}").read_bytes()


def test_feature_maps_become_a_grid_except_in_a_tiff(cli):
    np.save("x.npy", x := np.arange(5, dtype=np.float32).repeat(20 * 30).reshape(5, 20, 30))
    assert "5 feature maps, shown as a grid" in cli.ok("show x.npy --layout nchw --range stretch -o y.png")
    assert all((pixels("y.png") == level).sum() >= 600 for level in (0, 64, 128, 191, 255))
    cli.ok("show x.npy --layout nchw -o y.tif")
    assert_array_equal(cli.array("show y.tif --layout nchw"), x)


def test_what_a_format_cannot_hold_is_refused(cli):
    np.save("stack.npy", np.ones((2, 5, 5, 3), np.uint8))
    np.save("long.npy", np.ones((1, 20000), np.uint8))
    assert "stack of 2" in cli.error("show stack.npy -o y.jpg")
    assert "16,383" in cli.error("show long.npy -o y.webp")


def test_jpeg_quality_is_pillows(cli, samples):
    for flags, quality in (("", 92), ("--quality 40", 40)):
        cli.ok(f"show {samples}/image.png -o y.jpg {flags}")
        Image.open(samples / "image.png").save("z.jpg", quality=quality)
        assert_array_equal(pixels("y.jpg"), pixels("z.jpg"))


def encoded(array):
    png.write(file := io.BytesIO(), np.atleast_3d(array)[None], PictureInfo(), 100)
    return file.getvalue()


@settings(max_examples=80)
@given(
    randoms,
    pairs(1, 40),
    st.integers(1, 4),
    st.sampled_from(["u1", "u2"]),
    st.sampled_from(png._FILTERS),
    st.booleans(),
)
def test_libpng_reads_every_recipe(random, size, channels, dtype, kind, repeats):
    array = random.choice(random.integers(0, 65536, 5).astype(dtype), (*size, channels))
    assert_array_equal(np.atleast_3d(imagecodecs.png_decode(encoded(array))), array)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(png, "_STRIP_BYTES", 300)
        patch.setattr(png, "_choose_recipe", lambda frame: png._Recipe(kind, repeats))
        assert_array_equal(np.atleast_3d(imagecodecs.png_decode(encoded(array))), array)


def test_pngs_are_about_as_small_as_pillows(samples, random):
    page = Image.new("RGB", (900, 600), "white")
    for line in range(40):
        ImageDraw.Draw(page).text(
            (5, 15 * line), " ".join(random.choice(["conv", "pool", "kernel", "stride"], 40)), fill="black"
        )
    tiles = np.tile(random.integers(0, 255, (12, 40, 3), np.uint8), (50, 20, 1))
    for array in (
        np.asarray(page),
        np.asarray(page.convert("L")),
        tiles,
        pixels(samples / "photo.jpg"),
        pixels(samples / "image.png"),
    ):
        Image.fromarray(array).save(default := io.BytesIO(), "PNG")
        assert len(encoded(array)) <= 1.15 * default.tell()


@pytest.mark.parametrize("channels, quality, subsampling", [(3, 92, "420"), (3, 97, "444"), (1, 80, None)])
def test_a_jpeg_in_bands_has_the_pixels_of_one_in_one_piece(cli, random, monkeypatch, channels, quality, subsampling):
    monkeypatch.setattr("convcli.pictures.codecs.jpeg._BAND_PIXELS", 1000)
    np.save("x", x := random.integers(0, 256, (205, 51, channels), np.uint8))
    cli.ok(f"show x.npy --layout hwc --quality {quality} -o y.jpg")
    whole = imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(x, quality, subsampling=subsampling))
    assert b"\xff\xd7" in Path("y.jpg").read_bytes()
    assert_array_equal(pixels("y.jpg"), whole)
    assert_array_equal(cli.array("show y.jpg"), whole)

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageSequence

from tests.pictures.picture_files import ink_profile, png


def frames_in(path):
    with Image.open(path) as image:
        return np.stack([np.asarray(frame.convert("RGBA")) for frame in ImageSequence.Iterator(image)])


def tagged_png(*chunks):
    Path("x.png").write_bytes(png(16, 16, 8, 2, [bytes([200, 100, 50]) * 16] * 16, *chunks))


def code_points(path):
    data = Path(path).read_bytes()
    return struct.unpack_from(">HH", data, data.index(b"nclx") + 4)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_inks_follow_their_profile(cli, dtype):
    top = np.iinfo(dtype).max
    inks = np.array([[[0, 0, 0, 0], [top, 0, 0, 0]]], dtype)
    tifffile.imwrite("x.tif", inks, photometric="separated", iccprofile=ink_profile())
    assert_allclose(cli.array("show x.tif")[0] * (255 / top), [[255] * 3, [119] * 3], atol=1.5)
    tifffile.imwrite("x.tif", inks, photometric="separated", iccprofile=b"rubbish")
    assert cli.array("show x.tif").tolist() == [[[top] * 3, [0, top, top]]]


def test_a_jpegs_inks_follow_their_profile(cli):
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save("x.jpg", icc_profile=ink_profile())
    assert_allclose(cli.array("show x.jpg"), 119, atol=2)


@pytest.mark.parametrize("ending", ["jpg", "tif", "webp"])
def test_display_p3_becomes_a_profile(cli, ending):
    tagged_png((b"cICP", bytes([12, 13, 0, 1])))
    cli.ok(f"show x.png --quality 100 -o y.{ending}")
    with Image.open(f"y.{ending}") as written:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(written.info["icc_profile"]))
        as_srgb = ImageCms.profileToProfile(written, profile, ImageCms.createProfile("sRGB"))
    light = ((np.array([200, 100, 50]) / 255 + 0.055) / 1.055) ** 2.4
    p3_to_srgb = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
    assert_allclose(as_srgb.getpixel((0, 0)), 255 * (1.055 * (p3_to_srgb @ light) ** (1 / 2.4) - 0.055), atol=2.5)


def test_code_points_pass_between_png_and_avif(cli):
    pixels = np.full((16, 16, 3), 500, np.uint16)
    Path("x.avif").write_bytes(imagecodecs.avif_encode(pixels, 90, bitspersample=10, primaries=9, transfer=16))
    cli.ok("show x.avif -o y.png")
    assert b"cICP\x09\x10\0\1" in Path("y.png").read_bytes()
    cli.ok("show y.png -o z.avif")
    assert code_points("z.avif") == (9, 16)
    assert "(BT.2020, PQ)" in " ".join(cli.ok("show x.avif -o y.jpg").split())
    assert "icc_profile" not in Image.open("y.jpg").info


def test_another_gamma_is_not_called_srgb(cli):
    tagged_png((b"gAMA", struct.pack(">I", 100000)))
    assert "cannot record the colour space" in cli.ok("show x.png -o y.avif")
    assert code_points("y.avif") == (2, 2)
    tagged_png((b"gAMA", struct.pack(">I", 45455)))
    assert "colour space" not in cli.ok("show x.png -o y.avif")


@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("colours", [2, 255, 256])
def test_a_gif_keeps_up_to_256_colours(cli, random, frames, colours):
    palette = (np.argwhere(np.ones((7, 7, 7)))[:colours] + 100).astype(np.uint8)
    np.save("x.npy", x := palette[random.integers(0, colours, (frames, 50, 50))])
    cli.ok("show x.npy --layout nhwc -o y.gif")
    assert_array_equal(frames_in("y.gif")[..., :3], x)
    assert_array_equal(cli.array("show y.gif").reshape(x.shape), x)


@pytest.mark.parametrize("channels", [2, 4])
@pytest.mark.parametrize("levels", [5, 256])
def test_a_gif_keeps_transparency(cli, random, channels, levels):
    x = random.integers(0, levels, (4, 30, 30, channels), np.uint8)
    x[..., -1] = random.choice([0, 100, 200, 255], x.shape[:3])
    x[0, ..., -1], x[2, ..., -1], x[3, :5] = 255, 0, [0] * (channels - 1) + [255]
    Path("x.png").write_bytes(imagecodecs.apng_encode(x))
    cli.ok("show x.png -o y.gif")
    found, visible = cli.array("show y.gif"), x[..., -1] >= 128
    assert_array_equal(found[..., 3], 255 * visible)
    assert np.abs(found[visible][:, :3] - x[visible][:, :-1].astype(int)).mean() <= (0 if levels == 5 else 12)
    if levels == 5:
        assert_array_equal(frames_in("y.gif")[..., 3], 255 * visible)


def test_an_animated_webp_keeps_the_colours_under_transparent_pixels(cli, random):
    x = random.integers(0, 256, (3, 9, 7, 4), np.uint8)
    x[:, :4, :, 3] = 0
    Path("x.png").write_bytes(imagecodecs.apng_encode(x))
    cli.ok("show x.png --quality 100 -o y.webp")
    assert_array_equal(frames_in("y.webp"), x)

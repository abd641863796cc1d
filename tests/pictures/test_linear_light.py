"""Filtering in linear light."""

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin


@pytest.mark.parametrize(("dtype", "expected"), [("u1", [0, 156, 213, 255]), ("u2", [0, 40140, 54788, 65535])])
@pytest.mark.parametrize("kernel", ["1,1,1", "box3"])
def test_an_edge_is_blurred_in_linear_light(cli, dtype, expected, kernel):
    x = np.zeros((4, 8), dtype)
    x[:, 4:] = expected[-1]
    Image.fromarray(x).save("a.png")
    cli.ok(f"filter a.png -k {kernel} --linear -o b.png")
    assert np.asarray(Image.open("b.png"))[0, 2:6].tolist() == expected
    cli.ok("conv a.png -k box3 --pad same --pad-mode edge --linear --check b.png")


@pytest.mark.parametrize("extension", ["png", "tif"])
@pytest.mark.parametrize("command", ["filter a.png -k identity", "pool a.png --size 1", "show a.png"])
def test_every_level_and_alpha_survive_the_round_trip(cli, command, extension):
    pixels = np.dstack([np.arange(256, dtype=np.uint8).reshape(16, 16)] * 4)
    Image.fromarray(pixels).save(
        "a.png", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    )
    cli.ok(f"{command} --linear -o b.{extension}")
    assert (np.asarray(Image.open(f"b.{extension}")) == pixels).all()


def test_a_checkerboard_shrinks_to_half_the_light(cli):
    Image.fromarray(np.array([[0, 255], [255, 0]], np.uint8)).save("a.png")
    cli.ok("pool a.png --mode avg --linear -o b.png")
    assert np.asarray(Image.open("b.png")).item() == 188


def test_what_is_not_srgb_is_refused(cli):
    info = PngImagePlugin.PngInfo()
    info.add(b"gAMA", (100000).to_bytes(4))
    Image.new("L", (4, 4)).save("linear.png", pnginfo=info)
    Image.new("F", (4, 4)).save("floats.tif")
    assert "another" in cli.error("filter linear.png -k box3 --linear -o b.png")
    assert "float32" in cli.error("filter floats.tif -k box3 --linear -o b.tif")

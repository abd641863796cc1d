import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from tests.pictures.picture_files import png


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (png(2, 1, 1, 0, [b"\x80"]), [[255, 0]]),
        (png(2, 1, 4, 0, [b"\x3f"], (b"tRNS", b"\0\3")), [[[51, 0], [255, 255]]]),
        (png(2, 1, 16, 0, [b"\1\2\3\4"], (b"tRNS", b"\1\2")), [[[258, 0], [772, 65535]]]),
        (png(1, 1, 16, 2, [b"\1\2\3\4\5\6"]), [[[258, 772, 1286]]]),
        (png(1, 1, 16, 4, [b"\1\2\3\4"]), [[[258, 772]]]),
        (png(2, 1, 2, 3, [b"\x40"], (b"PLTE", b"\1\2\3\4\5\6"), (b"tRNS", b"\x07")), [[[4, 5, 6, 255], [1, 2, 3, 7]]]),
        (png(1, 1, 8, 0, [b"\x64"], (b"gAMA", struct.pack(">I", 100000))), [[100]]),
        (b"P1\n# note\n2 1\n1 0\n", [[0, 255]]),
        (b"P4 2 1\n\x80", [[0, 255]]),
        (b"P2\n2 1\n15\n3 15\n", [[51, 255]]),
        (b"P5 2 1 255\n\n ", [[10, 32]]),
        (b"P6 1 1 65535\n\1\2\3\4\5\6", [[[258, 772, 1286]]]),
        (b"P5 1 1 255\n\1P5 1 1 255\n\2", [[[[1]]], [[[2]]]]),
        (b"P7\nWIDTH 1\nHEIGHT 1\nDEPTH 2\nMAXVAL 255\nTUPLTYPE GRAYSCALE_ALPHA\nENDHDR\n\1\2", [[[1, 2]]]),
        (b"Pf\n1 2\n-1.0\n" + struct.pack("<2f", 0.5, 1.5), [[1.5], [0.5]]),
    ],
    ids=range(15),
)
def test_files_made_byte_by_byte(cli, content, expected):
    Path("picture").write_bytes(content)
    assert cli.array("show picture").tolist() == expected


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("byteorder", "planar", "compression"), [("<", False, None), (">", True, None), (">", False, "lzw")]
)
def test_tiff_samples(cli, random, dtype, byteorder, planar, compression):
    x = (
        random.integers(-(2**31), 2**31, (5, 7, 3)).astype(dtype)
        if dtype[0] != "f"
        else random.normal(size=(5, 7, 3)).astype(dtype)
    )
    stored, config = (x.transpose(2, 0, 1), "separate") if planar else (x, "contig")
    tifffile.imwrite(
        "x.tif", stored, photometric="rgb", planarconfig=config, byteorder=byteorder, compression=compression
    )
    assert_array_equal(cli.array("show x.tif"), x, strict=True)


def test_tiff_depths_and_alpha_scales(cli):
    tifffile.imwrite("twelve.tif", np.array([[0, 1365, 4095]], "u2"), bitspersample=12)
    assert cli.array("show twelve.tif").tolist() == [[0, 21845, 65535]]
    palette = Image.new("PA", (1, 1), (0, 77))
    palette.putpalette([10, 20, 30])
    palette.save("palette.tif")
    assert cli.array("show palette.tif").tolist() == [[[10, 20, 30, 77]]]
    for dtype, alpha in (("f4", 0.2), ("f4", 51), ("i4", 51), ("i4", 13107)):
        tifffile.imwrite("x.tif", np.array([[[5, 6, 7, alpha]]], dtype), photometric="rgb", extrasamples=["unassalpha"])
        cli.ok("show x.tif -o y.png")
        assert Image.open("y.png").getpixel((0, 0))[3] == 51


def test_an_imagej_stack_on_one_page(cli):
    tifffile.imwrite(path := Path("x.tif"), np.ones((6, 20, 30), "u2"), imagej=True, truncate=True)
    assert cli.array("show x.tif").shape == (6, 20, 30, 1)
    path.write_bytes(path.read_bytes()[:5000])
    cli.error("show x.tif")


def test_tiff_colour_models(cli):
    tifffile.imwrite("white.tif", np.array([[0, 1000]], "u2"), photometric="miniswhite")
    tifffile.imwrite(
        "premultiplied.tif", np.array([[[51, 0, 17, 51]]], "u1"), photometric="rgb", extrasamples=["assocalpha"]
    )
    Image.new("1", (2, 1), 1).save("bits.tif", compression="group4")
    Image.new("RGB", (1, 1), (10, 20, 30)).quantize().save("palette.tif")
    Image.new("CMYK", (1, 1), (255, 0, 0, 0)).save("cyan.tif")
    found = [cli.array(f"show {name}.tif").tolist() for name in ("white", "premultiplied", "bits", "palette", "cyan")]
    assert found == [[[65535, 64535]], [[[255, 0, 85, 51]]], [[255, 255]], [[[10, 20, 30]]], [[[0, 255, 255]]]]


@pytest.mark.parametrize("ending", ["jpg", "png", "webp", "tif", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied(cli, samples, ending, orientation):
    image, exif = Image.open(samples / "image.png"), Image.Exif()
    exif[274] = orientation
    image.save(f"x.{ending}", exif=exif, quality=95) if ending != "tif" else image.save("x.tif", exif=exif)
    image.getexif()[274] = orientation
    assert np.abs(cli.array(f"show x.{ending}") - np.asarray(ImageOps.exif_transpose(image), int)).mean() < 6


@pytest.mark.parametrize("ending", ["tif", "png", "gif", "webp"])
def test_frames_are_the_batch_axis_and_are_written_back(cli, ending):
    frames = [Image.new("RGB", (5, 4), (level, 0, 9)) for level in (10, 90, 200)]
    frames[0].save(f"x.{ending}", save_all=True, append_images=frames[1:], lossless=True, duration=[20, 50, 80], loop=2)
    assert cli.array(f"show x.{ending}")[:, 0, 0, :3].tolist() == [[10, 0, 9], [90, 0, 9], [200, 0, 9]]
    cli.ok(f"conv x.{ending} --kernel box2 --quality 100 -o y.{ending}")
    with Image.open(f"y.{ending}") as written:
        written.seek(2)
        assert (written.n_frames, written.size, written.convert("RGB").getpixel((0, 0))) == (3, (4, 3), (200, 0, 9))
        assert ending == "tif" or (written.info["duration"], written.info["loop"]) == (80, 2)


def test_a_thumbnail_is_not_a_page_and_other_sizes_are_refused(cli):
    for name, kind in (("thumbnail", 1), ("mixed", 0)):
        with tifffile.TiffWriter(f"{name}.tif") as tiff:
            tiff.write(np.ones((8, 8), "u1"), metadata=None)
            tiff.write(np.ones((3, 2), "u1"), subfiletype=kind, metadata=None)
    assert cli.array("show thumbnail.tif").shape == (8, 8)
    assert "differ in size" in cli.error("show mixed.tif")


def test_pages_stay_in_order_however_each_is_stored(cli):
    with tifffile.TiffWriter("x.tif") as tiff:
        for level in range(5):
            tiff.write(np.full((4, 4), level, "u1"), compression="zlib" if level % 2 else None, metadata=None)
    assert cli.array("show x.tif")[:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4]


def test_jpeg_kinds(cli):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save("red.jpg")
    Image.new("RGB", (16, 8), "blue").save("phone.jpg", "MPO", save_all=True, append_images=[Image.new("RGB", (4, 4))])
    assert_allclose(cli.array("show red.jpg"), np.broadcast_to([255, 0, 0], (8, 8, 3)), atol=2)
    assert_allclose(cli.array("show phone.jpg"), np.broadcast_to([0, 0, 255], (8, 16, 3)), atol=2)


def test_deep_avif_and_animated_png(cli, random):
    x = random.integers(0, 1024, (2, 8, 8, 3), np.uint16)
    Path("x.avif").write_bytes(imagecodecs.avif_encode(x[0], level=100, bitspersample=10, pixelformat="yuv444"))
    Path("x.png").write_bytes(imagecodecs.apng_encode(x * 61))
    assert_allclose(cli.array("show x.avif"), x[0] * (65535 / 1023), atol=130)
    assert_array_equal(cli.array("show x.png"), x * 61)


@pytest.mark.parametrize("ending", ["png", "jpg", "tif", "webp", "gif", "bmp", "ppm", "avif"])
@pytest.mark.parametrize("kept", [0.02, 0.6])
def test_a_file_that_is_cut_short_is_refused(cli, samples, ending, kept):
    Image.open(samples / "photo.jpg").save(path := Path(f"x.{ending}"))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    assert f"x.{ending}" in cli.error(f"show x.{ending} -o y.npy")


@pytest.mark.parametrize("ending", ["tif", "gif", "png"])
def test_a_stack_that_is_cut_short_is_refused(cli, random, ending):
    frames = [Image.fromarray(frame) for frame in random.integers(0, 255, (4, 30, 30), np.uint8)]
    frames[0].save(path := Path(f"x.{ending}"), save_all=True, append_images=frames[1:])
    whole = path.read_bytes()
    for kept in (0.3, 0.5, 0.7):
        path.write_bytes(whole[: int(len(whole) * kept)])
        cli.error(f"show x.{ending}")


def test_a_picture_past_the_limit_is_refused_from_its_header(cli):
    Path("bomb.png").write_bytes(png(10**6, 10**6, 8, 0, [b""]))
    assert "but the limit is" in cli.error("show bomb.png")

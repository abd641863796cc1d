"""An output stores its pixels as well as its input did, and no picture or frame goes missing."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageSequence


@pytest.fixture
def rgb(random):
    return random.integers(0, 256, (40, 48, 3), np.uint8)


def frames_of(name):
    with Image.open(name) as image:
        return [(np.asarray(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(image)]


@pytest.mark.parametrize("command", ["filter x.webp -k identity", "show x.webp"])
@pytest.mark.parametrize("frames", [1, 3])
def test_a_lossless_webp_stays_lossless_unless_a_quality_is_given(cli, rgb, command, frames):
    first, *rest = (Image.fromarray(np.roll(rgb, shift, 0)) for shift in range(frames))
    first.save("x.webp", lossless=True, save_all=True, append_images=rest)
    assert "lossless" in cli.ok(f"{command} -o y.webp")
    assert_array_equal(np.asarray(Image.open("y.webp").convert("RGB")), rgb)
    cli.ok(f"{command} -o y.webp --quality 92")
    assert b"VP8L" not in Path("y.webp").read_bytes()


def test_a_lossy_webp_stays_small(cli, rgb):
    Image.fromarray(rgb).save("x.webp")
    assert "quality 92" in cli.ok("filter x.webp -k identity -o y.webp")
    assert b"VP8L" not in Path("y.webp").read_bytes()


@pytest.mark.parametrize("tile", [None, (16, 32)])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (None, "NONE"),
        ("lzw", "LZW"),
        ("zlib", "ADOBE_DEFLATE"),
        ("zstd", "ZSTD"),
        ("packbits", "PACKBITS"),
        ("lzma", "LZMA"),
        ("jpeg", "ADOBE_DEFLATE"),
    ],
)
def test_a_tiff_keeps_its_tiles_and_a_lossless_compression(cli, rgb, stored, expected, tile):
    tifffile.imwrite("x.tif", rgb, compression=stored, tile=tile)
    cli.ok("filter x.tif -k identity -o y.tif")
    with tifffile.TiffFile("y.tif") as tiff:
        assert (tiff.pages[0].compression.name, tiff.pages[0].tile) == (expected, tile)
        assert_array_equal(tiff.asarray(), tifffile.imread("x.tif"))


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("kind", [{}, {"ome": True}, {"imagej": True}])
def test_a_compressed_stack_takes_results_of_any_type(cli, random, dtype, kind):
    x = random.integers(0, 999, (2, 3, 20, 24), np.uint16)
    options = {"compression": "lzw", "predictor": True, "metadata": {"axes": "ZCYX"}, "photometric": "minisblack"}
    tifffile.imwrite("x.tif", x, **options, **kind)
    cli.ok(f"conv x.tif -k 1,-1 --dtype {dtype} -o y.tif" if dtype != "uint16" else "filter x.tif -k identity -o y.tif")
    with tifffile.TiffFile("y.tif") as tiff:
        expected = x if dtype == "uint16" else x[..., :-1].astype(int) - x[..., 1:]
        assert_array_equal(tiff.asarray().reshape(expected.shape), expected)
        assert tiff.pages[0].compression.name == "LZW"


@pytest.mark.parametrize("name", ["none", "deflate", "lzw", "zstd"])
def test_the_compression_can_be_chosen(cli, rgb, name):
    tifffile.imwrite("x.tif", rgb, compression="packbits")
    Image.fromarray(rgb).save("x.png")
    for command in ("filter x.tif", "show x.png"):
        cli.ok(f"{command} --compression {name} -o y.tif")
        with tifffile.TiffFile("y.tif") as tiff:
            assert tiff.pages[0].compression.name.lower().endswith(name)
            assert_array_equal(tiff.asarray(), rgb)
    assert "Choose from" in cli.error("filter x.tif --compression jpeg -o y.tif")


def test_a_bmp_keeps_its_alpha(cli, random):
    Path("x.bmp").write_bytes(imagecodecs.bmp_encode(x := random.integers(1, 256, (5, 7, 4), np.uint8), ppm=3937))
    cli.ok("filter x.bmp -k identity -o x.bmp --force")
    with Image.open("x.bmp") as image:
        assert_array_equal(image, x)
        assert image.info["dpi"] == pytest.approx((100, 100), abs=0.01)


@pytest.mark.parametrize("ending", ["gif", "webp", "png", "avif"])
def test_repeated_frames_are_kept(cli, ending):
    """The last two frames differ too little for a lossy encoder to tell."""
    levels, durations = [10, 10, 10, 200, 201], [30, 40, 50, 60, 70]
    np.save("x.npy", np.uint8(levels).reshape(-1, 1, 1, 1).repeat(16, 1).repeat(16, 2).repeat(3, 3))
    cli.ok(f"show x.npy --layout nhwc -o y.{ending}")
    assert [frame.mean() for frame, _ in frames_of(f"y.{ending}")] == pytest.approx(levels, abs=2)
    first, *rest = (Image.new("RGB", (16, 16), (level, 0, 0)) for level in range(0, 250, 50))
    first.save("x.png", save_all=True, append_images=rest, duration=durations)
    cli.ok(f"filter x.png -k 0 --range clip -o y.{ending}")
    assert [duration for _, duration in frames_of(f"y.{ending}")] == durations


def encoded(pixels, name, **options):
    file = io.BytesIO()
    if name == "heic":
        pillow_heif.from_pillow(Image.fromarray(pixels)).save(file)
    elif name == "tifffile":
        tifffile.imwrite(file, pixels, **options)
    else:
        Image.fromarray(pixels).save(file, name, **options)
    return file.getvalue()


def piped(cli, data):
    return cli.process("filter - -k box3 -o y.png", data)


def with_gain_map(pixels):
    return encoded(pixels, "mpo", save_all=True, append_images=[Image.fromarray(pixels[::2, ::2])])


ENCODERS = {
    **{name: lambda pixels, name=name: encoded(pixels, name) for name in ("png", "jpeg", "gif", "webp", "bmp")},
    **{name: lambda pixels, name=name: encoded(pixels, name) for name in ("avif", "heic", "tifffile")},
    "libtiff": lambda pixels: encoded(pixels, "tiff", compression="tiff_lzw"),
    "tiles that are JPEGs": lambda pixels: encoded(pixels, "tifffile", compression="jpeg", tile=(16, 16)),
    "a JPEG with a gain map": with_gain_map,
}


@pytest.mark.parametrize("name", ENCODERS)
def test_several_pictures_in_a_pipe_are_refused(cli, rgb, name):
    one = ENCODERS[name](rgb)
    assert piped(cli, one + b"\n").returncode == 0
    Path("y.png").unlink()
    done = piped(cli, one + b"\n" + ENCODERS[name](rgb[:24]))
    assert done.returncode == 2 and b"several pictures" in done.stderr and not Path("y.png").exists()


def test_several_arrays_in_one_npy_are_refused(cli):
    with open("x.npy", "wb") as file:
        np.save(file, np.ones((3, 3)))
        np.save(file, np.zeros((3, 3)))
    assert "several arrays" in cli.error("conv x.npy -k 1")

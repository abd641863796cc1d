"""Files that one library or another misreads or refuses."""

import io
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, PngImagePlugin

from tests.pictures.picture_files import apng, png

RAMP = np.dstack([*np.mgrid[0:240:5, 0:256:4], np.full((48, 64), 90)]).astype(np.uint8)


def saved(pixels, name, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), name, **options)
    return file.getvalue()


def shown(cli, content):
    Path("picture").write_bytes(content)
    return cli.array("show picture")


def refusal(cli, content):
    Path("picture").write_bytes(content)
    return cli.error("show picture")


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("damage", [bytes(8), b"MM\0*\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff"])
def test_damaged_exif_does_not_block_the_pixels(cli, name, damage):
    exif = Image.Exif()
    exif[272] = "Model"
    whole = saved(RAMP, name, exif=exif)
    expected, start = np.asarray(Image.open(io.BytesIO(whole))), whole.index(b"MM\0*")
    assert_array_equal(shown(cli, whole[:start] + damage + whole[start + len(damage) :]), expected)
    cli.ok("show picture --metadata all -o y.jpg")


@pytest.mark.parametrize(
    "chunk",
    [
        (b"zTXt", b"Big\0\0" + zlib.compress(bytes(2**26))),
        (b"iCCP", b"name\0\0rubbish"),
        (b"iCCP", b"name\0\0" + zlib.compress(b"rubbish")),
        (b"pHYs", b"\1"),
        (b"pHYs", bytes(8) + b"\1"),
        (b"iTXt", b"cut"),
        (b"gAMA", b""),
        (b"cICP", b"\1"),
    ],
    ids=range(8),
)
def test_bad_png_chunks_do_not_block_the_pixels(cli, chunk):
    assert shown(cli, png(2, 1, 8, 0, [b"\1\2"], chunk)).tolist() == [[1, 2]]
    for ending in ("png", "jpg", "tif", "avif"):
        cli.ok(f"show picture --metadata all -o y.{ending}")


def test_a_long_text_chunk(cli):
    (text := PngImagePlugin.PngInfo()).add_text("Story", "a" * 3_000_000, zip=True)
    assert_array_equal(shown(cli, saved(RAMP, "PNG", pnginfo=text)), RAMP)


@pytest.mark.parametrize("depth", [8, 16])
def test_animated_png_blending_disposal_and_delays(cli, depth):
    scale = 257 if depth == 16 else 1
    red, half_blue, clear = [255, 0, 0, 255], [0, 0, 255, 51], [0, 0, 0, 0]
    keep, wipe, restore = 0, 1, 2
    frames = [  # pixels, left, disposal, blends, milliseconds
        ([red, clear], 0, keep, 0, 20),
        ([half_blue, half_blue], 0, restore, 1, 50),
        ([clear], 0, wipe, 1, 70),
        ([red], 1, keep, 0, 90),
    ]
    frames = [(np.array([row]) * scale, *rest) for row, *rest in frames]
    expected = [[red, clear], [[204, 0, 51, 255], half_blue], [red, clear], [clear, red]]
    found = shown(cli, apng(2, 1, depth, frames, stand_in=np.full((1, 2, 4), 99)))
    assert_array_equal(found[:, 0], np.array(expected) * scale)
    cli.ok("show picture --quality 100 -o y.webp")
    assert delays("y.webp") == [20, 50, 70, 90]


def delays(path):
    found = []
    with Image.open(path) as image:
        for index in range(image.n_frames):
            image.seek(index)
            image.load()
            found.append(image.info["duration"])
    return found


@pytest.mark.parametrize(("channels", "dtype"), [(1, "u1"), (3, "u1"), (1, "u2"), (2, "u2"), (3, "u2"), (4, "u2")])
@pytest.mark.parametrize("size", [(2, 1_000_001), (1_000_001, 1)])
def test_a_very_long_png(cli, random, channels, dtype, size):
    x = np.resize(random.integers(0, 65536, 1009).astype(dtype), (*size, channels))
    rows = [row.tobytes() for row in x.astype(f">{dtype}").reshape(size[0], -1)]
    found = shown(cli, png(size[1], size[0], 8 * x.itemsize, (0, 4, 2, 6)[channels - 1], rows))
    assert np.array_equal(found.reshape(x.shape), x)


def test_a_gif_needs_whole_frames_but_no_end_mark(cli):
    whole = saved(RAMP, "GIF")
    assert_array_equal(shown(cli, whole[:-1]), Image.open(io.BytesIO(whole)).convert("RGB"))
    assert "no end mark" in cli.ok("show picture --no-steps")
    assert "incomplete" in refusal(cli, whole[:-40])


def test_a_gif_that_turns_transparent_later(cli):
    def frame(flags, codes):
        return b"!\xf9\4" + bytes([flags, 0, 0, 1, 0]) + b"," + struct.pack("<4HB", 0, 0, 1, 1, 0) + b"\2\2" + codes

    header = b"GIF89a" + struct.pack("<HHBBB", 1, 1, 0x80, 0, 0) + b"\5\6\7\0\0\0"
    found = shown(cli, header + frame(8, b"\x44\1\0") + frame(1, b"\x4c\1\0") + b";")
    assert found.reshape(2, 4).tolist() == [[5, 6, 7, 255], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("bits", "palette", "row", "expected"),
    [(8, [0, 255], b"\1\0\1\1", [255, 0, 255, 255]), (4, [0, 255], b"\x10\x11\0\0", [255, 0, 255, 255])]
    + [(4, range(16), b"\x12\x3f\0\0", [1, 2, 3, 15])],
)
def test_a_grey_bmp_keeps_its_depth(cli, bits, palette, row, expected):
    colours = b"".join(bytes([level] * 3 + [0]) for level in palette)
    header = struct.pack("<IiiHHIIiiII", 40, 4, 1, 1, bits, 0, 4, 0, 0, len(palette), 0)
    start = 54 + len(colours)
    assert shown(cli, b"BM" + struct.pack("<I4xI", start + 4, start) + header + colours + row).tolist() == [expected]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"P5\n# a\n\n# b\n2 1\n255\n\1\2", [[1, 2]]),
        (b"P5\r\n2 1\r\n255\r\n\1\2", [[1, 2]]),
        (b"P2 2 1 255 1 # one\n2\nP2 2 1 255 3 4", [[[[1], [2]]], [[[3], [4]]]]),
        (b"P1 3 1 101", [[0, 255, 0]]),
        (b"Pf\n1 1\n-1\n\n\0\x80?", [[1 + 10 / 2**23]]),
        (b"PF\n1 1\n1.0\n" + struct.pack(">3f", 1, 2, 3), [[[1, 2, 3]]]),
    ],
    ids=range(6),
)
def test_netpbm_headers(cli, content, expected):
    assert shown(cli, content).tolist() == expected


@pytest.mark.parametrize("content", [b"P2 2 1 255 1", b"P2 2 1 15 1 16", b"P2 2 1 255 1 x", b"P5 2 1 15\n\1\x20"])
def test_netpbm_samples_that_are_missing_or_too_large(cli, content):
    assert "damaged" in refusal(cli, content)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_cut_jpeg_with_an_end_mark_is_refused(cli, random, options):
    whole = saved(random.integers(0, 255, (64, 64, 3), np.uint8), "JPEG", **options)
    assert_array_equal(shown(cli, whole + b"\xff\xda a video"), Image.open(io.BytesIO(whole)))
    assert_array_equal(shown(cli, whole[:20] + b"stray" + whole[20:]), Image.open(io.BytesIO(whole)))
    cut = whole[: len(whole) * 3 // 4] + b"\xff\xd9"
    assert "incomplete" in refusal(cli, cut)
    assert "incomplete" in refusal(cli, cut[:20] + b"stray" + cut[20:])


def test_a_twelve_bit_jpeg(cli):
    found = shown(cli, imagecodecs.jpeg8_encode(RAMP.astype("u2") * 16, 100, bitspersample=12, subsampling="444"))
    assert_allclose(found, RAMP * (16 * 65535 / 4095), atol=80)


def test_a_deep_avif_animation_keeps_its_delays(cli):
    frames = np.stack([RAMP, RAMP[::-1]]).astype("u2") * 4
    found = shown(cli, imagecodecs.avif_encode(frames, level=100, bitspersample=10, pixelformat="yuv444"))
    assert_allclose(found, frames * (65535 / 1023), atol=130)
    cli.ok("show picture -o y.png")
    assert delays("y.png") == delays("picture") != [100, 100]


def test_tiffs_that_hide_or_lack_their_pixels(cli):
    with tifffile.TiffWriter("sub.tif") as tiff:
        tiff.write(RAMP[::8, ::8], subfiletype=1, subifds=1, metadata=None)
        tiff.write(RAMP, metadata=None)
    assert_array_equal(cli.array("show sub.tif"), RAMP)
    with tifffile.TiffWriter("scan.tif") as tiff:
        for level in range(12):
            tiff.write(np.full((8, 8), level, "i2"), description="state.configPath=x", metadata=None)
    assert cli.array("show scan.tif")[:, 0, 0, 0].tolist() == list(range(12))
    tifffile.imwrite("whole.tif", RAMP, compression="jpeg")
    assert "incomplete" in refusal(cli, Path("whole.tif").read_bytes()[:-200])
    tifffile.imwrite("slide.tif", RAMP, compression=33003)
    assert "JPEG 2000" in cli.error("show slide.tif")


def test_alpha_before_another_extra_sample(cli):
    x = np.array([[[51, 0, 17, 51, 7]]], "u1")
    tifffile.imwrite("x.tif", x, photometric="rgb", planarconfig="contig", extrasamples=["assocalpha", "unspecified"])
    assert cli.array("show x.tif").tolist() == [[[255, 0, 85, 7, 51]]]
    assert "with alpha" in cli.ok("show x.tif")


@pytest.mark.parametrize("shape", [(40, 40), (40, 40, 3)])
def test_a_progressive_jpeg_that_is_cut_between_scans_is_refused(cli, random, shape):
    Image.fromarray(random.integers(0, 256, shape, np.uint8)).save("whole.jpg", progressive=True)
    whole = Path("whole.jpg").read_bytes()
    assert cli.array("show whole.jpg").shape == shape
    assert "incomplete" in refusal(cli, whole[: whole.rindex(b"\xff\xc4")] + b"\xff\xd9")


def test_a_cut_12_bit_jpeg_is_refused(cli, random):
    whole = bytes(imagecodecs.jpeg8_encode(random.integers(0, 4096, (40, 40), np.uint16), 90, bitspersample=12))
    assert "incomplete" in refusal(cli, whole[: len(whole) * 3 // 4] + b"\xff\xd9")

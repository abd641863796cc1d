"""A picture that replaces its own input loses nothing unasked."""

import struct
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.pictures.picture_files import png
from tests.pictures.test_picture_metadata import xmp

PIXELS = np.ones((4, 4), "u1")
CITY = b"\x1c\2\x5a\0\4Oslo"
CAMERA = b"II*\0\x08\0\0\0" + struct.pack("<HHHI4sI", 1, 272, 2, 4, b"Cam", 0)


def in_place(name):
    return f"conv {name} -k sharpen --pad same -o {name} --force"


def with_chunks(*chunks):
    Path("x.png").write_bytes(png(4, 4, 8, 0, [bytes(4)] * 4, *chunks))


def raw_profile(kind, contents):
    return b"tEXt", f"Raw profile type {kind}\0\ngeneric profile\n{len(contents):8}\n{contents.hex()}\n".encode()


def resource(kind, contents):
    return b"8BIM" + struct.pack(">H2xI", kind, len(contents)) + contents + bytes(len(contents) % 2)


def with_segment(marker, contents):
    Image.fromarray(PIXELS).save("x.jpg", extra=struct.pack(">BBH", 255, marker, len(contents) + 2) + contents)


def with_extension(contents):
    Image.fromarray(PIXELS).save("x.gif")
    Path("x.gif").write_bytes(Path("x.gif").read_bytes()[:-1] + b"!" + contents + b"\0;")


def with_gif_xmp(packet):
    with_extension(b"\xff\x0bXMP DataXMP" + packet + b"\1" + bytes(range(255, -1, -1)))


def with_pages(*options):
    with tifffile.TiffWriter("x.tif") as tiff:
        for each in options:
            tiff.write(PIXELS, **each)


def with_pyramid(in_sub_pages):
    with tifffile.TiffWriter("x.tif") as tiff:
        tiff.write(np.ones((64, 64), "u1"), tile=(16, 16), subifds=1 if in_sub_pages else None)
        tiff.write(np.ones((32, 32), "u1"), tile=(16, 16), subfiletype=1)


def with_mask():
    with tifffile.TiffWriter("x.tif") as tiff:
        tiff.write(PIXELS, metadata=None)
        tiff.write(PIXELS > 0, subfiletype=4, photometric="mask", metadata=None)


def with_trailer(ending):
    Image.fromarray(PIXELS).save(path := Path(f"x.{ending}"))
    path.write_bytes(path.read_bytes() * 2)


def with_undeclared_alpha():
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + 64, 54, 40, 4, 4, 1, 32)
    Path("x.bmp").write_bytes(header + bytes(range(64)))


def with_webp_chunk():
    Image.fromarray(PIXELS).save("x.webp", xmp=xmp(""))
    Path("x.webp").write_bytes(Path("x.webp").read_bytes().replace(b"XMP ", b"C2PA"))


@pytest.mark.parametrize(
    ("make", "lost"),
    [
        (lambda: with_gif_xmp(xmp("")), "XMP"),
        (lambda: with_gif_xmp(xmp("<exif:GPSLatitude>1,2N</exif:GPSLatitude>")), "the location"),
        (lambda: with_extension(b"\xfe\4mine"), "comments"),
        (lambda: with_extension(b"\xff\x0bMGKIPTC0000\x09" + CITY), "extension"),
        (lambda: with_chunks(raw_profile("iptc", CITY)), "IPTC"),
        (lambda: with_chunks(raw_profile("8bim", resource(0x404, CITY))), "IPTC"),
        (lambda: with_chunks((b"tEXt", b"exif:Model\0Cam")), "EXIF"),
        (lambda: with_chunks((b"eXIf", CAMERA), (b"tEXt", b"exif:GPSLatitude\x001/1")), "the location"),
        (lambda: with_chunks((b"caBX", b"signed")), "caBX"),
        (lambda: with_pages({"description": "one"}, {"description": "two"}), "later pages"),
        (lambda: with_pages({}, {"datetime": "2020:01:02 03:04:05"}), "later pages"),
        (lambda: with_pages({"metadata": {"note": "x"}}), "notes"),
        (lambda: with_pages({"extratags": [(42113, "s", 0, "unknown", True)]}), "private tags"),
        (lambda: with_segment(0xED, b"Photoshop 3.0\0" + resource(0x7D0, b"a path")), "paths"),
        (lambda: with_segment(0xE3, b"a camera's own"), "APP3"),
        (lambda: Path("x.pgm").write_bytes(b"P5\n# dish 7\n4 4\n255\n" + bytes(16)), "comments"),
        (with_webp_chunk, "C2PA"),
        (lambda: with_pyramid(in_sub_pages=True), "pyramid"),
        (lambda: with_pyramid(in_sub_pages=False), "pyramid"),
        (with_mask, "mask"),
        (lambda: Image.new("CMYK", (4, 4)).save("x.jpg"), "CMYK"),
        (lambda: Image.new("CMYK", (4, 4)).save("x.tif"), "CMYK"),
        (with_undeclared_alpha, "fourth byte"),
        *((partial(with_trailer, ending), "what follows") for ending in ("png", "jpg", "gif", "webp", "bmp", "avif")),
    ],
)
def test_what_would_be_lost_is_named_and_the_file_is_left_alone(cli, make, lost):
    make()
    (path,) = Path().glob("x.*")
    before = path.read_bytes()
    assert lost in cli.error(in_place(path)) and path.read_bytes() == before
    assert lost in " ".join(cli.ok(f"{in_place(path)} --metadata all").split())


@pytest.mark.parametrize("exif", [(b"eXIf", CAMERA), raw_profile("exif", b"Exif\0\0" + CAMERA)])
def test_a_png_keeps_its_time_and_needs_no_copies(cli, exif):
    time = struct.pack(">H5B", 2020, 1, 2, 3, 4, 5)
    with_chunks((b"tEXt", b"exif:Model\0Cam"), exif, (b"tIME", time), (b"bKGD", bytes(2)))
    cli.ok(in_place("x.png"))
    assert b"tIME" + time in Path("x.png").read_bytes() and Image.open("x.png").getexif()[272] == "Cam"


def test_a_tiff_keeps_a_description_that_its_pages_share(cli):
    with_pages({"description": "dish 7"}, {"description": "dish 7"}, {})
    cli.ok(in_place("x.tif"))
    with tifffile.TiffFile("x.tif") as tiff:
        assert (tiff.pages[0].description, len(tiff.pages)) == ("dish 7", 3)


@pytest.mark.parametrize(
    ("name", "encoded", "lost"),
    [
        ("x.avif", lambda rgb: imagecodecs.avif_encode(rgb.astype("u2") * 4, 80, bitspersample=10), "more than 8 bits"),
        ("x.jpg", lambda rgb: imagecodecs.jpeg8_encode(rgb.astype("u2") * 16, bitspersample=12), "more than 8 bits"),
        ("x.avif", lambda rgb: imagecodecs.avif_encode(rgb, 100), "lossless"),
        ("x.jpg", lambda rgb: imagecodecs.jpeg8_encode(rgb[..., 0].copy(), lossless=True), "lossless"),
    ],
)
def test_pixels_are_not_stored_worse_until_the_hint_is_followed(cli, random, name, encoded, lost):
    Path(name).write_bytes(before := encoded(random.integers(0, 256, (16, 16, 3), np.uint8)))
    message = cli.error(f"{in_place(name)} --metadata all")
    assert lost in message and Path(name).read_bytes() == before
    cli.ok(f"{in_place(name)} {message.partition('or add ')[2].partition(' to accept')[0]}")


def test_a_tiff_s_thumbnail_is_no_loss(cli):
    with tifffile.TiffWriter("x.tif") as tiff:
        tiff.write(np.ones((64, 64), "u1"), metadata=None)
        tiff.write(PIXELS, subfiletype=1, metadata=None)
    cli.ok(in_place("x.tif"))
    assert tifffile.imread("x.tif").shape == (64, 64)

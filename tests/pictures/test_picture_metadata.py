import base64
import io
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, IptcImagePlugin, PngImagePlugin

EXTENSIONS = ["jpg", "png", "tif", "webp", "avif"]
PHOTO, GPS = 0x8769, 0x8825
COPYRIGHT = "© Zoë".encode()
Image.new("RGB", (4, 4), "red").save(_preview := io.BytesIO(), "JPEG")
PREVIEW = _preview.getvalue()


def xmp(properties):
    spaces = {
        "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
        "dc": "http://purl.org/dc/elements/1.1/",
        "xmp": "http://ns.adobe.com/xap/1.0/",
        "img": "http://ns.adobe.com/xap/1.0/g/img/",
        "tiff": "http://ns.adobe.com/tiff/1.0/",
        "exif": "http://ns.adobe.com/exif/1.0/",
        "own": "urn:own",
    }
    declared = " ".join(f'xmlns:{prefix}="{name}"' for prefix, name in spaces.items())
    description = f'<rdf:Description xmp:Rating="5" exif:PixelXDimension="30">{properties}</rdf:Description>'
    return f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF {declared}>{description}</rdf:RDF></x:xmpmeta>'.encode()


XMP = xmp(
    "<dc:creator><rdf:Seq><rdf:li>An Author</rdf:li></rdf:Seq></dc:creator><tiff:Orientation>6</tiff:Orientation>"
    "<exif:GPSLatitude>1,2N</exif:GPSLatitude><xmp:Thumbnails><img:image>AAAA</img:image></xmp:Thumbnails>"
    f"<own:Picture>{base64.b64encode(PREVIEW).decode()}</own:Picture>"
)


def photo(name, located=True, packet=XMP, note=None, order="<", **options):
    exif = Image.Exif()
    exif.endian = order
    exif.update({274: 6, 272: "Model 1", 305: "Editor", 33432: "c" * len(COPYRIGHT)})
    exif[PHOTO] = {36867: "2020:01:02 03:04:05", 33437: 2.8, 40962: 30, 42033: "serial"} | (
        {37500: note} if note else {}
    )
    exif[GPS] = {1: "N", 2: (1.0, 2.0, 3.0)} if located else {0: b"\2\2\0\0"}
    if name.endswith("png"):
        (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", packet.decode())
        options["pnginfo"], exif[33432] = text, COPYRIGHT
    if name.endswith("tif"):
        exif[700] = packet
    Image.new("RGB", (30, 20), "teal").save(name, exif=exif.tobytes(), xmp=packet, **options)
    if not name.endswith("png"):  # Pillow would write question marks.
        Path(name).write_bytes(Path(name).read_bytes().replace(b"c" * len(COPYRIGHT), COPYRIGHT))


def read(path):
    with Image.open(path) as image:
        exif = image.getexif()
        return dict(exif), exif.get_ifd(PHOTO), exif.get_ifd(GPS), image.info.get("xmp", b"")


def summary(cli, line):
    return " ".join(cli.ok(line).split())


@pytest.mark.parametrize("source", EXTENSIONS)
@pytest.mark.parametrize("target", EXTENSIONS)
@pytest.mark.parametrize("order", "<>")
def test_the_three_levels(cli, source, target, order):
    photo(f"x.{source}", order=order)
    line, out = f"conv x.{source} -k 1 -o y.{target}", Path(f"y.{target}")
    assert "dropped the location, EXIF, XMP (--metadata none)" in summary(cli, line)
    assert not any(word in out.read_bytes() for word in (b"Model", b"2020", b"Author", COPYRIGHT))

    assert "dropped the location, the rest of EXIF, the preview, the rest of XMP" in summary(
        cli, f"{line} --metadata basic"
    )
    main, details, gps, packet = read(out)
    assert (main[272], main[33432].encode("latin-1"), gps) == ("Model 1", COPYRIGHT, {})
    assert details == {36867: "2020:01:02 03:04:05", 33437: pytest.approx(2.8)}
    assert b"An Author" in packet and not any(word in out.read_bytes() for word in (b"GPS", b"Rating", b"Editor"))

    assert "dropped the preview (--metadata all)" in summary(cli, f"{line} --metadata all")
    main, details, gps, packet = read(out)
    assert (main[305], details[42033], gps) == ("Editor", "serial", {1: "N", 2: (1, 2, 3)})
    assert b"1,2N" in packet and b'Rating="5"' in packet
    assert 274 not in main and 40962 not in details and Image.open(out).size == (20, 30)
    assert not any(word in packet for word in (b"Orientation", b"PixelXDimension", b"AAAA", b"/9j/"))


def test_previews_are_never_carried(cli):
    main = struct.pack("<HHHI4sI", 1, 272, 2, 4, b"Cam", 26)
    thumbnail = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, 56, 514, 4, 1, len(PREVIEW), 0)
    Image.new("RGB", (9, 9)).save("a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + main + thumbnail + PREVIEW)
    photo("b.jpg", note=b"Maker\0" + PREVIEW)
    assert "dropped the preview" in summary(cli, "show a.jpg --metadata all -o y.png")
    assert read("y.png")[0] == {272: "Cam"} and b"JFIF" not in Path("y.png").read_bytes()
    assert "maker's note" in summary(cli, "show b.jpg --metadata all -o y.png")
    assert b"JFIF" not in Path("y.png").read_bytes()


def test_a_makers_note_stays_where_its_offsets_expect_it(cli):
    photo("x.jpg", note=b"Maker's own offsets")
    cli.ok("show x.jpg --metadata all -o y.jpg")
    before, after = (Image.open(name).info["exif"].index(b"Maker's") for name in ("x.jpg", "y.jpg"))
    assert before == after and read("y.jpg")[1][37500] == b"Maker's own offsets"


@pytest.mark.parametrize("ending", EXTENSIONS)
def test_a_file_that_replaces_itself_keeps_all_unless_it_has_a_location(cli, ending):
    line = f"conv x.{ending} -k box3 -o ./x.{ending} --force"
    photo(f"x.{ending}", located=False, packet=xmp(""))
    cli.ok(line)
    assert read(f"x.{ending}")[1][42033] == "serial" and b"Rating" in read(f"x.{ending}")[3]
    for options in ({"packet": xmp("")}, {"located": False}):
        photo(f"x.{ending}", **options)
        before = Path(f"x.{ending}").read_bytes()
        assert "--metadata all" in cli.error(line) and Path(f"x.{ending}").read_bytes() == before
    cli.ok(f"{line} --metadata none")
    assert b"Model" not in Path(f"x.{ending}").read_bytes()


def test_replacing_standard_input_counts_too(cli):
    photo("x.jpg")
    assert b"--metadata" in cli.process("conv - -k box3 -o x.jpg --force < x.jpg").stderr


def test_a_map_does_not_lose_its_position_unasked(cli):
    tifffile.imwrite("x.tif", np.ones((5, 5), "u1"), extratags=[(33922, "d", 6, (0, 0, 0, 5, 6, 0), True)])
    assert "GeoTIFF" in cli.error("conv x.tif -k box3 -o x.tif --force")


def test_iptc_comments_and_text(cli):
    iptc = b"\x1c\2\x74\0\4mine"
    resources = b"Photoshop 3.0\08BIM\4\4\0\0" + struct.pack(">I", len(iptc)) + iptc + b"\0"
    Image.new("RGB", (9, 9)).save(
        "x.jpg", comment="a remark", extra=b"\xff\xed" + struct.pack(">H", len(resources) + 2) + resources
    )
    assert "dropped comments and text, IPTC" in summary(cli, "show x.jpg --metadata basic -o y.jpg")
    cli.ok("show x.jpg -o x.jpg --force")
    cli.ok("show x.jpg --metadata all -o y.tif")
    assert Image.open("x.jpg").info["comment"] == b"a remark"
    assert [IptcImagePlugin.getiptcinfo(Image.open(name)) for name in ("x.jpg", "y.tif")] == [{(2, 116): b"mine"}] * 2

    texts, chunks = {"Author": "Zoë", "prompt": "a teal square"}, PngImagePlugin.PngInfo()
    for keyword, text in texts.items():
        chunks.add_text(keyword, text, zip=True)
    Image.new("RGB", (9, 9)).save("x.png", pnginfo=chunks)
    cli.ok("show x.png -o x.png --force")
    cli.ok("show x.png --metadata basic -o y.png")
    cli.ok("show x.png --metadata basic -o y.jpg")
    assert (Image.open("x.png").text, Image.open("y.png").text) == (texts, {"Author": "Zoë"})
    assert read("y.jpg")[0][315].encode("latin-1").decode() == "Zoë"


def test_what_is_too_long_for_a_jpeg_gives_way_to_the_rest(cli):
    photo("x.png", note=bytes(70000), packet=xmp(f"<dc:rights>mine</dc:rights><own:Log>{'a' * 70000}</own:Log>"))
    assert "the maker's note, the rest of XMP" in summary(cli, "show x.png --metadata all -o y.jpg")
    assert read("y.jpg")[0][272] == "Model 1" and b"mine" in read("y.jpg")[3]


def test_an_unknown_level(cli):
    assert "basic" in cli.error("show 1,2 --metadata some -o y.png")

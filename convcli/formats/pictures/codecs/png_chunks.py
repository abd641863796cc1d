"""The chunks that a PNG consists of, and what they say besides the pixels."""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from zlib_ng import zlib_ng

from convcli.formats.picture import Cicp, Metadata, Picture
from convcli.formats.pictures.metadata.choosing import COPIES
from convcli.formats.pictures.metadata.exif import with_exif
from convcli.formats.pictures.metadata.photoshop import with_resources

SIGNATURE = b"\x89PNG\r\n\x1a\n"
XMP_KEYWORD = "XML:com.adobe.xmp"

_COLOUR = (b"gAMA", b"cHRM", b"sRGB")
_FACTS = (*_COLOUR, b"cICP", b"iCCP", b"pHYs", b"eXIf", b"tIME")
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_OF_THE_PIXELS = b"IHDR PLTE IDAT IEND tRNS acTL fcTL fdAT bKGD sBIT hIST sPLT mDCV cLLI iDOT caNv vpAg orNT"
_KNOWN = {*_FACTS, *_TEXTS, *_OF_THE_PIXELS.split()}
_RAW_PROFILE = "Raw profile type "  # ImageMagick's way to store other formats' metadata
_MOST_TEXT_BYTES = 2**25


class Chunk(NamedTuple):
    name: bytes
    whole: memoryview

    @property
    def contents(self) -> memoryview:
        return self.whole[8:-4]

    @property
    def is_intact(self) -> bool:
        return zlib_ng.crc32(self.whole[4:-4]) == int.from_bytes(self.whole[-4:])


def chunk(name: bytes, contents: bytes) -> list[bytes]:
    checksum = zlib_ng.crc32(contents, zlib_ng.crc32(name))
    return [struct.pack(">I", len(contents)), name, contents, struct.pack(">I", checksum)]


def chunks_of(data: bytes) -> Iterator[Chunk]:
    position, name, view = len(SIGNATURE), b"", memoryview(data)
    while position + 12 <= len(data) and name != b"IEND":
        size, name = struct.unpack_from(">I4s", data, position)
        yield Chunk(name, view[position : position + size + 12])
        position += size + 12


def describe(chunks: list[Chunk]) -> Picture:
    """A damaged chunk is passed over."""
    found = {each.name: bytes(each.contents) for each in chunks if each.name in _FACTS and each.is_intact}
    picture = Picture(png_colour=tuple((name, found[name]) for name in _COLOUR if name in found))
    with suppress(KeyError, ValueError):
        primaries, transfer, _, full_range = found[b"cICP"]
        picture = picture._replace(cicp=Cicp(primaries, transfer, bool(full_range)))
    with suppress(KeyError, ValueError, zlib.error):
        picture = picture._replace(profile=_inflate(found[b"iCCP"].partition(b"\0")[2][1:], _MOST_TEXT_BYTES))
    with suppress(KeyError, struct.error):
        across, down, in_metres = struct.unpack(">IIB", found[b"pHYs"])
        picture = picture._replace(dpi=(across * 0.0254, down * 0.0254) if in_metres else None)
    unknown = {f"the chunk {each.name.decode()}": None for each in chunks if _is_unknown(each.name)}
    metadata = Metadata(others=tuple(unknown), png_time=found.get(b"tIME", b""))
    if b"eXIf" in found:
        metadata = with_exif(metadata, found[b"eXIf"])
    return picture._replace(metadata=_with_texts(metadata, chunks))


def _is_unknown(name: bytes) -> bool:
    return name not in _KNOWN and name.isalpha()


def _with_texts(metadata: Metadata, chunks: list[Chunk]) -> Metadata:
    texts, others, exif_keywords, room = [], [], [], _MOST_TEXT_BYTES
    for each in chunks:
        if each.name not in _TEXTS:
            continue
        try:
            keyword, text = _text(each, room)
            room -= len(text)
            if keyword.startswith(_RAW_PROFILE):
                _title, _length, digits = text.strip().split(b"\n", 2)
                text = bytes.fromhex(digits.decode())
        except ValueError, IndexError, zlib.error:
            others.append("damaged or oversized text")
            room //= 2  # Many such chunks must not each be inflated as far as the first.
            continue
        if keyword == XMP_KEYWORD or keyword.startswith(_RAW_PROFILE):
            metadata = _with_profile(metadata, "xmp" if keyword == XMP_KEYWORD else keyword.split(" ")[-1], text)
        elif keyword.startswith("exif:"):  # These may hide previews, places and old sizes.
            exif_keywords.append(keyword)
        else:
            texts.append((keyword, text))
    others += [_name_of_exif_text(keyword, metadata) for keyword in exif_keywords]
    return metadata._replace(texts=tuple(texts), others=tuple(dict.fromkeys([*metadata.others, *others])))


def _with_profile(metadata: Metadata, kind: str, contents: bytes) -> Metadata:
    if kind == "xmp" and metadata.xmp in (b"", contents):
        return metadata._replace(xmp=contents)
    if kind in ("exif", "APP1"):
        read = with_exif(metadata, contents)
        if metadata.exif in (None, read.exif):
            return read
    if kind == "iptc" and contents.startswith(b"\x1c"):
        return metadata._replace(iptc=contents)
    if kind in ("iptc", "8bim"):
        return with_resources(metadata, contents)
    return metadata._replace(others=(*metadata.others, f"a text chunk's {kind} profile"))


def _name_of_exif_text(keyword: str, metadata: Metadata) -> str:
    """ImageMagick repeats EXIF as text, which may outlive the block that it came from."""
    directories = metadata.exif.directories if metadata.exif else {}
    if re.match("exif:GPS(Dest)?L", keyword) and not directories.get("gps"):
        return "the location in ImageMagick's text"
    return COPIES if directories else "the EXIF in ImageMagick's text"


def _text(chunk: Chunk, room: int) -> tuple[str, bytes]:
    keyword, rest = bytes(chunk.contents).split(b"\0", 1)
    if chunk.name == b"iTXt":
        _language, _translation, text = rest[2:].split(b"\0", 2)
        return keyword.decode("latin-1"), _inflate(text, room) if rest[0] else text
    text = _inflate(rest[1:], room) if chunk.name == b"zTXt" else rest
    return keyword.decode("latin-1"), text.decode("latin-1").encode()


def _inflate(data: bytes, room: int) -> bytes:
    stream = zlib.decompressobj()
    inflated = stream.decompress(data, max(1, room))
    if not stream.eof:
        raise ValueError("it is cut short or too long")
    return inflated

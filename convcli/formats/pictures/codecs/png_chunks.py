"""The chunks that a PNG consists of, and what they say besides the pixels."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from zlib_ng import zlib_ng

from convcli.formats.picture import Cicp, Metadata, Picture
from convcli.formats.pictures.metadata.exif import with_exif

SIGNATURE = b"\x89PNG\r\n\x1a\n"
XMP_KEYWORD = "XML:com.adobe.xmp"

_COLOUR = (b"gAMA", b"cHRM", b"sRGB")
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
    wanted = (*_COLOUR, b"cICP", b"iCCP", b"pHYs", b"eXIf")
    found = {each.name: bytes(each.contents) for each in chunks if each.name in wanted and each.is_intact}
    picture = Picture(png_colour=tuple((name, found[name]) for name in _COLOUR if name in found))
    with suppress(KeyError, ValueError):
        primaries, transfer, _, full_range = found[b"cICP"]
        picture = picture._replace(cicp=Cicp(primaries, transfer, bool(full_range)))
    with suppress(KeyError, ValueError, zlib.error):
        picture = picture._replace(profile=_inflate(found[b"iCCP"].partition(b"\0")[2][1:], _MOST_TEXT_BYTES))
    with suppress(KeyError, struct.error):
        across, down, in_metres = struct.unpack(">IIB", found[b"pHYs"])
        picture = picture._replace(dpi=(across * 0.0254, down * 0.0254) if in_metres else None)
    metadata = _from_texts(chunks)
    return picture._replace(metadata=with_exif(metadata, found[b"eXIf"]) if b"eXIf" in found else metadata)


def _from_texts(chunks: list[Chunk]) -> Metadata:
    metadata, texts, others, room = Metadata(), [], [], _MOST_TEXT_BYTES
    for each in chunks:
        if each.name not in (b"tEXt", b"zTXt", b"iTXt"):
            continue
        try:
            keyword, text = _text(each, room)
            room -= len(text)
            if keyword.startswith(_RAW_PROFILE):
                text = bytes.fromhex(text.split(maxsplit=2)[2].decode())
        except (ValueError, IndexError, zlib.error):
            others.append("damaged or oversized text")
            room //= 2  # Many such chunks must not each be inflated as far as the first.
            continue
        if keyword in (XMP_KEYWORD, _RAW_PROFILE + "xmp"):
            metadata = metadata._replace(xmp=text)
        elif keyword in (_RAW_PROFILE + "exif", _RAW_PROFILE + "APP1"):
            metadata = with_exif(metadata, text)
        elif keyword.startswith((_RAW_PROFILE, "exif:")):  # These may hide previews, places and old sizes.
            others.append("ImageMagick's copies of metadata")
        else:
            texts.append((keyword, text))
    return metadata._replace(texts=tuple(texts), others=(*metadata.others, *dict.fromkeys(others)))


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

from itertools import combinations

import pytest

from convcli.files.tensor import Exif, ExifField, Metadata
from convcli.pictures.exif import ASCII
from convcli.pictures.metadata import choose_metadata


@pytest.mark.parametrize(("lower", "higher"), list(combinations([270, 271, 272, 315, 33432], 2)))
def test_a_jpeg_drops_the_lower_of_two_equally_large_tags(lower, higher):
    field = ExifField(ASCII, b"x" * 40_000)
    exif = Exif({"main": {higher: field, lower: field}, "photo": {}, "gps": {}, "interop": {}})
    metadata, dropped = choose_metadata(Metadata(exif), "all", "jpg")
    assert list(metadata.exif.directories["main"]) == [higher]
    assert dropped == [f"EXIF tag {lower}, which is too long for a JPEG"]

"""The no-data value that a TIFF declares is read exactly, and written to a TIFF that is made from it."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_equal

from convcli import loading

GDAL_NODATA = 42113


def save(text, dtype, **options):
    pages = np.ones((2, 6, 7), dtype)
    tifffile.imwrite("x.tif", pages, extratags=[(GDAL_NODATA, "s", 0, text, False)], **options)


@pytest.mark.parametrize("level", ["none", "basic", "all"])
@pytest.mark.parametrize(
    ("text", "dtype", "value"),
    [
        ("-9999", "i2", -9999),
        ("0", "u1", 0),
        ("nan", "f4", np.nan),
        ("-inf", "f4", -np.inf),
        ("-3.4028234663852886e+38", "f4", float(np.finfo("f4").min)),
        ("9223372036854775807", "i8", 2**63 - 1),
    ],
)
def test_the_value_is_read_and_written_on_every_page(cli, text, dtype, value, level):
    save(text, dtype)
    picture = loading.read("x.tif").picture
    assert_equal(picture.no_data, value)
    assert type(picture.no_data) is type(value) and not picture.metadata.unsupported
    cli.ok(f"filter x.tif -k identity -o y.tif --metadata {level}")
    with tifffile.TiffFile("y.tif") as tiff:
        assert [page.tags[GDAL_NODATA].value for page in tiff.pages] == [text, text]


@pytest.mark.parametrize(("text", "options"), [("unknown", {}), ("", {}), ("0", {"photometric": "miniswhite"})])
def test_text_that_names_no_level_of_the_picture_is_dropped(cli, text, options):
    save(text, "u1", **options)
    assert loading.read("x.tif").picture.no_data is None
    assert "private tags" in " ".join(cli.ok("filter x.tif -k identity -o y.tif").split())
    with tifffile.TiffFile("y.tif") as tiff:
        assert GDAL_NODATA not in tiff.pages.first.tags


def test_another_format_reports_the_value_as_dropped(cli):
    save("0", "u1")
    assert "a no-data value" in " ".join(cli.ok("filter x.tif -k identity -o y.png").split())

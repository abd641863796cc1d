"""A TIFF that is too large for memory goes through files, and gives the same pixels as a small one."""

import errno
import io
import os
import shutil
import sys
import tempfile
import tracemalloc
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from convcli import limits, loading
from convcli.files import outbox
from convcli.files.outbox import allocate_anywhere
from convcli.files.tensor import Exif, Metadata, PictureInfo, Storage
from convcli.pictures import tones
from convcli.pictures.codecs import tiff, tiff_pixels

TILES = {"tile": (16, 32), "compression": "zlib"}
STRIPS = {"rowsperstrip": 5, "compression": "lzw"}
LAYOUTS = [{}, {"byteorder": ">"}, {"tile": (16, 32)}, TILES, STRIPS]
SIDES = (300, 410)


@pytest.fixture
def temporary_folder(monkeypatch, tmp_path):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def little_memory(cli, monkeypatch, temporary_folder):
    """Make every picture here larger than memory, and check that no temporary file is left."""
    monkeypatch.setattr(limits, "memory_bytes", lambda: 2**15)
    monkeypatch.setattr(outbox, "_arrays_in_memory", WeakValueDictionary())  # Other tests may have left some.
    monkeypatch.setattr(tiff_pixels, "_BAND_SAMPLES", 3000)
    monkeypatch.setattr(tiff_pixels, "BUFFER_BYTES", 3000)
    yield
    assert not list(temporary_folder.iterdir())


pytestmark = pytest.mark.usefixtures("little_memory")


def assert_streams_as(expected):
    """Check the pixels of x.tif, and that NumPy does not hold them in memory."""
    tracemalloc.start()
    try:
        pixels = loading.read("x.tif").array
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    finally:
        tracemalloc.stop()
    assert_array_equal(pixels, expected, strict=True)
    assert sum(trace.size for trace in arrays.traces) < pixels.nbytes // 4


def overwrite_tags(**values):
    with tifffile.TiffFile("x.tif", mode="r+") as file:
        for name, value in values.items():
            file.pages.first.tags[name].overwrite(value)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [(SIDES, "u1"), (SIDES, "u2"), (SIDES, "f4"), ((*SIDES, 3), "u1"), ((2, 150, 110, 3), "u2")]
)
def test_pixels_pass_through_unchanged(cli, random, shape, dtype, layout):
    tifffile.imwrite("x.tif", random.uniform(0, 256, shape).astype(dtype), **layout)
    expected = tifffile.imread("x.tif")
    assert_streams_as(expected)
    cli.ok("filter x.tif -k identity -o y.tif")
    assert_array_equal(tifffile.imread("y.tif"), expected, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pages", [1, 2])
def test_separate_planes(random, layout, pages):
    planes = random.integers(0, 256, (pages, 3, 150, 110), np.uint8).squeeze()
    tifffile.imwrite("x.tif", planes, photometric="rgb", planarconfig="separate", **layout)
    assert_streams_as(np.moveaxis(planes, -3, -1))


@pytest.mark.parametrize("options", [{"imagej": True}, {"metadata": None}, {"photometric": "miniswhite"}, TILES])
def test_many_small_pages(random, options):
    pages = random.integers(0, 256, (101, 20, 30), np.uint8)
    tifffile.imwrite("x.tif", pages, **options)
    assert_streams_as((255 - pages if "photometric" in options else pages)[..., None])


@pytest.mark.parametrize("layout", [{}, TILES])
def test_colours_are_converted(random, layout):
    levels = random.integers(0, 256, (*SIDES, 4), np.uint8)
    grey = levels[..., 0]

    tifffile.imwrite("x.tif", grey, photometric="miniswhite", **layout)
    assert_streams_as(255 - grey)

    palette = random.integers(0, 256, (256, 3), np.uint8)
    tifffile.imwrite("x.tif", grey, colormap=palette.T.astype("u2") * 257, **layout)
    assert_streams_as(palette[grey])

    tifffile.imwrite("x.tif", levels, photometric="separated", **layout)
    assert_streams_as(np.rint((255 - levels[..., :3]) * (1 - levels[..., 3:] / 255)).astype("u1"))

    thirds = levels // 3
    thirds[..., 3] = 85
    tifffile.imwrite("x.tif", thirds, extrasamples=["assocalpha"], **layout)
    assert_streams_as(thirds * np.array([3, 3, 3, 1], "u1"))


@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 7}])
@pytest.mark.parametrize(("bits", "stored_type", "dtype"), [(1, bool, "u1"), (4, "u1", "u1"), (12, "u2", "u2")])
def test_fewer_bits_are_scaled(random, bits, stored_type, dtype, layout):
    levels = random.integers(0, 2**bits, (300, 411))
    tifffile.imwrite("x.tif", levels.astype(stored_type), bitspersample=bits, photometric="minisblack", **layout)
    assert_streams_as(np.rint(levels * np.iinfo(dtype).max / (2**bits - 1)).astype(dtype))


@pytest.mark.parametrize("layout", [{}, TILES])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, -1), (8, 1)])
def test_orientation(random, orientation, quarter_turns, layout):
    rgb = random.integers(0, 256, (*SIDES, 3), np.uint8)
    tifffile.imwrite("x.tif", rgb, extratags=[(274, "H", 1, orientation, True)], **layout)
    assert_streams_as(np.rot90(rgb, quarter_turns))


@pytest.mark.parametrize(
    ("output", "load"), [("y.tif", tifffile.imread), ("y.npy", np.load), ("x.tif", tifffile.imread)]
)
@pytest.mark.parametrize("layout", [{}, TILES])
def test_commands(cli, random, output, load, layout):
    x = random.integers(0, 256, SIDES, np.uint8)
    for command, expected in [
        ("show x.tif", x),
        ("conv x.tif -k 1,-2", x[:, :-1] - 2 * x[:, 1:].astype(int)),
        ("pool x.tif", x.reshape(150, 2, 205, 2).max((1, 3))),
    ]:
        tifffile.imwrite("x.tif", x, **layout)
        cli.ok(f"{command} -o {output} --force")
        assert_array_equal(load(output), expected)


@pytest.mark.parametrize("compression", ["none", "deflate"])
def test_a_big_endian_file_is_written_to_a_pipe(random, compression):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    pixels = random.integers(0, 2**16, (1, *SIDES, 1), np.uint16)
    exif = Exif({"main": {}, "photo": {}, "gps": {}}, ">")
    pipe = Pipe()
    tiff.write(pipe, pixels, PictureInfo(metadata=Metadata(exif), storage=Storage(compression=compression)), 0)
    assert pipe.getvalue().startswith(b"MM")
    assert_array_equal(tifffile.imread(io.BytesIO(pipe.getvalue())), pixels.squeeze())


def test_too_little_disk_is_refused(cli, monkeypatch):
    tifffile.imwrite("x.tif", np.ones(SIDES, "u1"), **TILES)
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    error = cli.error("show x.tif")
    assert "a temporary file needs 123.0 kB" in error and "TMPDIR" in error


def test_a_disk_that_fills_up_is_not_taken_for_a_damaged_file(cli, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tifffile.imwrite("x.tif", np.ones(SIDES, "u1"), **TILES)
    monkeypatch.setattr(os, "posix_fallocate", fail, raising=False)
    error = " ".join(cli.error("filter x.tif -k box3 -o y.tif").split())
    assert "No space left" in error and "damaged" not in error and not Path("y.tif").exists()


@pytest.mark.parametrize(
    ("layout", "side", "message"),
    [
        ({}, 60000, "but the limit is"),
        (TILES, 60000, "but the limit is"),
        ({}, 9000, "incomplete"),
        (TILES, 9000, "missing"),
    ],
)
def test_a_tiny_file_that_claims_a_large_size_is_refused(cli, layout, side, message):
    tifffile.imwrite("x.tif", np.ones((16, 32), "u1"), metadata=None, **layout)
    overwrite_tags(ImageWidth=side, ImageLength=side)
    assert message in " ".join(cli.error("show x.tif").split())


def test_packed_bits_that_are_cut_short_are_refused(cli):
    tifffile.imwrite("x.tif", np.ones(SIDES, bool))
    Path("x.tif").write_bytes(Path("x.tif").read_bytes()[:-900])
    assert "ends inside a page" in " ".join(cli.error("show x.tif").split())


def test_what_must_be_in_memory_whole_is_refused(cli):
    tifffile.imwrite("x.tif", np.ones(SIDES, "u1"), compression="zlib", rowsperstrip=SIDES[0])
    assert "smaller tiles or strips" in cli.error("show x.tif")
    tifffile.imwrite("x.tif", np.ones(SIDES, "u1"))
    assert "not a grid" in cli.error("show x.tif -o y.png")


def test_pages_with_different_kinds_of_colours_are_refused(cli):
    grey = np.ones((8, 8), "u1")
    tifffile.imwrite("x.tif", grey, colormap=np.zeros((3, 256), "u2"), metadata=None)
    tifffile.imwrite("x.tif", grey, append=True, metadata=None)
    assert "in different ways" in cli.error("show x.tif")


@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -d limits mappings only on Linux")
def test_a_real_limit_on_memory(cli):
    side = 16384
    tiles = (np.full((512, 512), index % 256, "u1") for index in range((side // 512) ** 2))
    options = {"tile": (512, 512), "compression": "zstd", "photometric": "miniswhite"}
    tifffile.imwrite("x.tif", tiles, shape=(side, side), dtype="u1", **options)
    done = cli.process("pool x.tif --size 512 --threads 2 -o y.npy", before="ulimit -d 250000;")
    assert done.returncode == 0, done.stderr
    assert_array_equal(np.load("y.npy").ravel(), 255 - np.arange(1024) % 256)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no ulimit")
def test_an_output_that_is_cut_short_is_explained_and_removed(cli):
    tifffile.imwrite("x.tif", np.ones(SIDES, "u1"))
    done = cli.process("show x.tif -o y.tif", before="ulimit -f 50;")
    assert done.returncode == 2 and "disk is full" in str(done.stderr)
    assert not [*Path().glob("y.tif"), *Path().glob(".convcli*")]


def test_the_range_of_each_map_needs_no_mask_of_the_whole_result(monkeypatch, random):
    monkeypatch.setattr(tones, "_MASKED_CELLS", 3000)
    maps = random.standard_normal((2, 3, *SIDES), np.float32)
    expected = [maps[:, :, 1:].min((2, 3)), maps[:, :, 1:].max((2, 3))]
    maps[:, :, 0] = np.resize([np.nan, np.inf, -np.inf], SIDES[1])
    maps = np.tile(maps, (1, 1, 8, 1))
    tracemalloc.start()
    try:
        tone = tones.ToneMapping("each", np.dtype("u1")).fitted(maps)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_array_equal(tone.map_ranges, expected)
    assert peak_bytes < maps.size  # A mask takes one byte for each cell.


def test_arrays_together_take_at_most_half_of_the_memory(monkeypatch):
    monkeypatch.setattr(limits, "memory_bytes", lambda: 2**26)
    fifth = ((2**26 // 5,), np.dtype("u1"))
    arrays = [allocate_anywhere(*fifth) for _ in range(3)]
    assert [array.flags.owndata for array in arrays] == [True, True, False]
    arrays.clear()
    assert allocate_anywhere(*fifth).flags.owndata

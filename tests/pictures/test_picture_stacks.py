from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageSequence

NAMES = ["DAPI <α> & co", "488"]


def ome_pixels(path):
    with tifffile.TiffFile(path) as tiff:
        return tiff.series[0].axes, tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]


@pytest.mark.parametrize("axes", ["ZCYX", "TCYX", "CZYX"])
def test_an_ome_stack_keeps_its_facts_and_a_stride_scales_them(cli, random, axes):
    x = random.integers(0, 4000, [2 if axis == "C" else 6 for axis in axes], "u2")
    sizes = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 50, "PhysicalSizeYUnit": "nm", "PhysicalSizeZ": 2.0}
    tifffile.imwrite("x.ome.tif", x, metadata={"axes": axes, "Channel": {"Name": NAMES}, **sizes})
    cli.ok("conv x.ome.tif -k -1 --stride 3,2 -o y.tif")
    found_axes, found = ome_pixels("y.tif")
    assert_array_equal(tifffile.imread("y.tif"), -x[..., ::3, ::2].astype(int))
    assert found_axes == axes and [str(channel["Name"]) for channel in found["Channel"]] == NAMES
    assert {name: found[name] for name in sizes} == sizes | {"PhysicalSizeX": 0.5, "PhysicalSizeY": 150}


def test_several_ome_images_in_one_file(cli, random):
    parts = [random.integers(0, 255, (depth, 8, 8, 3), "u1") for depth in (2, 5)]
    with tifffile.TiffWriter("x.ome.tif") as tiff:
        for part, name in zip(parts, NAMES, strict=True):
            tiff.write(part, photometric="rgb", metadata={"axes": "ZYXS", "Name": name})
    cli.ok("show x.ome.tif -o y.tif")
    with tifffile.TiffFile("y.tif") as tiff:
        for series, part, name in zip(tiff.series, parts, NAMES, strict=True):
            assert (series.name, series.axes) == (name, "ZYXS")
            assert_array_equal(series.asarray(), part)


@pytest.mark.parametrize("kernel", ["1", "-1"])
def test_an_imagej_stack_keeps_its_facts(cli, random, kernel):
    x, labels = random.integers(0, 4000, (3, 4, 2, 8, 8), "u2"), NAMES * 12
    luts = [np.full((3, 256), level, "u1") for level in (1, 2)]
    facts = {"spacing": 2.5, "unit": "um", "finterval": 0.5, "Labels": labels, "mode": "composite"}
    tifffile.imwrite("x.tif", x, imagej=True, resolution=(10, 5), metadata={"axes": "TZCYX", "LUTs": luts, **facts})
    cli.ok(f"conv x.tif -k {kernel} --stride 2 -o y.tif")
    with tifffile.TiffFile("y.tif") as tiff:
        assert (tiff.series[0].axes, tiff.pages[0].resolution, tiff.pages[0].resolutionunit) == ("TZCYX", (5, 2.5), 1)
        assert {name: tiff.imagej_metadata[name] for name in facts} == facts
        assert_array_equal(tiff.imagej_metadata["LUTs"], luts)
        assert_array_equal(tiff.asarray(), int(kernel) * x[..., ::2, ::2].astype(int))


def test_an_imagej_stack_in_colour(cli):
    tifffile.imwrite("x.tif", np.ones((2, 8, 8, 3), "u1"), imagej=True, metadata={"axes": "TYXS"})
    cli.ok("show x.tif -o y.tif")
    with tifffile.TiffFile("x.tif") as before, tifffile.TiffFile("y.tif") as after:
        assert (after.series[0].axes, after.imagej_metadata) == ("TYXS", before.imagej_metadata)


def test_feature_maps_do_not_get_the_channels_names(cli):
    tifffile.imwrite("x.ome.tif", np.ones((5, 2, 8, 8), "u2"), metadata={"axes": "ZCYX", "Channel": {"Name": NAMES}})
    cli.ok("conv x.ome.tif -k box3 --filters 1 -o one.tif")
    assert ome_pixels("one.tif")[0] == "ZCYX" and b"DAPI" not in Path("one.tif").read_bytes()
    assert "not saved" in " ".join(cli.ok("conv x.ome.tif -k box3 --filters 5 -o five.tif").split())
    assert b"OME" not in Path("five.tif").read_bytes()


def test_a_pixel_size_is_true_or_absent(cli):
    tifffile.imwrite("x.tif", np.ones((8, 8), "u1"), imagej=True, resolution=(10, 10), metadata={"unit": "um"})
    cli.ok("pool x.tif --size 2 -o y.png")
    assert Image.open("y.png").info["dpi"] == pytest.approx((127000, 127000))
    cli.ok("show x.tif -o y.jpg")
    assert "dpi" not in Image.open("y.jpg").info


@pytest.mark.parametrize("shape", [(5000, 3, 3, 1), (2, 1, 1, 1), (3, 4, 1, 3), (3, 1, 4, 1), (4, 5, 3, 3)])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_small_frames(cli, random, shape, dtype):
    np.save("x.npy", x := random.integers(0, 65536, shape).astype(dtype))
    for ending in ("png", "tif"):
        cli.ok(f"show x.npy --layout nhwc -o y.{ending}")
        assert_array_equal(cli.array(f"show y.{ending}"), x)
    assert_array_equal(imagecodecs.apng_decode(Path("y.png").read_bytes()).reshape(shape), x)
    assert Image.open("y.tif").n_frames == len(x)


@pytest.mark.parametrize("flags", ["-o y.png", "-o y.gif", "--grid -o y.tif"])
def test_too_many_frames_or_tiles_are_refused_before_any_work(cli, flags):
    np.save("x.npy", np.ones((2**20 + 1, 3, 3, 1), "u1"))
    assert "1,048,576" in cli.error(f"show x.npy --layout nhwc {flags}")


def test_a_stacks_annotations_are_not_lost_in_place_unasked(cli):
    tifffile.imwrite("x.tif", np.ones((2, 4, 4), "u2"), imagej=True, metadata={"axes": "ZYX", "Info": "dish 7"})
    assert "ImageJ's other notes" in cli.error("conv x.tif -k 1 -o x.tif --force")
    cli.ok("conv x.tif -k 1 -o x.tif --force --metadata all")


@pytest.mark.parametrize("shape", [(2, 3, 2, 16, 16), (2, 3, 4, 4, 3)])
@pytest.mark.parametrize("stride", [1, 16])
def test_a_tifffile_stack_keeps_its_axes(cli, random, shape, stride):
    x, axes = random.integers(0, 255, shape, "u1"), "TZYXS" if shape[-1] == 3 else "TCZYX"
    tifffile.imwrite("x.tif", x, photometric="rgb" if "S" in axes else "minisblack", metadata={"axes": axes})
    cli.ok(f"conv x.tif -k 1 --stride 1,{stride} -o x.tif --force")
    expected = x[..., ::stride, :] if "S" in axes else x[..., ::stride]
    with tifffile.TiffFile("x.tif") as tiff:
        assert tiff.shaped_metadata[0]["axes"] == axes
        assert_array_equal(tiff.asarray(), expected)
    assert_array_equal(cli.array("show x.tif").ravel(), expected.ravel())


@pytest.mark.parametrize("channels", [1, 3])
def test_a_long_gif_is_written_frame_by_frame(cli, random, channels):
    np.save("x.npy", x := random.integers(0, 256, (10_001, 3, 3, channels), "u1"))
    cli.ok("show x.npy --layout nhwc -o y.gif")
    with Image.open("y.gif") as image:
        frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]
    assert_array_equal(frames, np.broadcast_to(x, (*x.shape[:3], 3)))


def test_a_webp_has_a_limit_on_frames(cli):
    np.save("x.npy", np.ones((20_001, 3, 3, 1), "u1"))
    assert "limit is 20,000" in cli.error("show x.npy --layout nhwc -o y.webp")
    Image.new("RGB", (3, 3)).save("x.webp", save_all=True, append_images=[Image.new("RGB", (3, 3), "red")])
    data = Path("x.webp").read_bytes()
    body = data[8:] + data[data.rindex(b"ANMF") :] * 19_999
    Path("x.webp").write_bytes(b"RIFF" + len(body).to_bytes(4, "little") + body)
    assert "frames in a WebP: 20,001" in cli.error("show x.webp")

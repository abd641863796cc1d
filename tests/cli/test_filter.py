import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from convcli import conv
from tests import reference

SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])


def save(name, values, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(name, **options)


def pixels(name):
    return np.asarray(Image.open(name), float)


def filtered(x, kernel):
    """(H, W, C), with its edges copied."""
    planes, pad = np.moveaxis(x.astype(float), 2, 0)[None], [(side // 2, side // 2) for side in np.shape(kernel)]
    return np.moveaxis(reference.conv_by_taps(planes, np.array(kernel)[None, None], pad=pad, mode="edge")[0], 0, 2)


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture
def photo(cli, random):
    x = random.integers(60, 180, (20, 24, 3), np.uint8)
    save("a.png", x)
    return x


def test_kernels_apply_in_turn_and_keep_the_size(cli, photo):
    cli.ok("filter a.png -k box3 -k sharpen -o b.png")
    expected = filtered(filtered(photo, np.ones((3, 3)) / 9), [[0, -1, 0], [-1, 5, -1], [0, -1, 0]])
    assert_allclose(pixels("b.png"), expected.clip(0, 255), atol=0.501)
    for kernels in ("-k ones3 -k 1/9", "-k ones3", "-k 'box(3)'"):
        cli.ok(f"filter a.png {kernels} -o b.png")
        assert_allclose(pixels("b.png"), filtered(photo, np.ones((3, 3)) / 9), atol=0.501)


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_other_results_fill_the_levels(cli, photo, extension):
    cli.ok(f"filter a.png -k box5 -k laplacian -o signed.{extension}")
    signed = filtered(filtered(photo, np.ones((5, 5)) / 25), [[0, 1, 0], [1, -4, 1], [0, 1, 0]])
    assert_allclose(pixels(f"signed.{extension}"), 127.5 + 127.5 * signed / np.abs(signed).max(), atol=0.51)
    cli.ok(f"filter a.png -k sobel -o edges.{extension}")
    edges = np.hypot(filtered(photo, SOBEL), filtered(photo, SOBEL.T))
    assert_allclose(pixels(f"edges.{extension}"), 255 * (edges - edges.min()) / np.ptp(edges), atol=0.51)


@pytest.mark.parametrize(
    "kernels, level", [("'gaussian(1.3)' -k laplacian", 127.5), ("box3 -k sobel", 0), ("'log(2)'", 127.5)]
)
def test_a_blank_picture_stays_blank(cli, kernels, level):
    save("a.png", np.full((40, 50), 201, np.uint8))
    cli.ok(f"filter a.png -k {kernels} -o b.png")
    assert np.ptp(pixels("b.png")) == 0 and abs(pixels("b.png")[0, 0] - level) <= 1


def test_faint_detail_in_a_deep_picture_is_not_taken_for_blank(cli, random):
    save("a.png", random.integers(100, 104, (60, 60), np.uint16))
    cli.ok("filter a.png -k 'gaussian(3)' -k laplacian -o b.png")
    assert np.ptp(pixels("b.png")) > 2**15


def test_grey_bits_and_alpha(cli, photo, random):
    alpha = random.integers(0, 256, photo.shape[:2], np.uint8)
    save("a.png", np.dstack([photo, alpha]))
    grey = photo @ [0.299, 0.587, 0.114]
    cli.ok("filter a.png --gray --bits 16 -o b.png")
    deep = cli.array("show b.png")
    assert_allclose(deep, np.dstack([grey, alpha]) * 257, atol=0.52)
    cli.ok("filter b.png -k sobel --bits 8 -o c.png")
    assert_array_equal(pixels("c.png")[..., 1], alpha)
    assert_allclose(conv(photo, [[1]], layout="hwc", grey=True)[..., 0], grey, rtol=1e-6)
    assert "only 8 bits" in cli.error("filter a.png -k box3 --bits 16 -o b.jpg")


def test_a_pipe_keeps_the_format(cli, photo):
    save("a.jpg", photo)
    for name, flags, wanted in (("a.jpg", "", "JPEG"), ("a.png", "", "PNG"), ("a.jpg", "--format webp", "WEBP")):
        done = cli.process(f"filter - -k box3 -o - {flags}", Path(name).read_bytes())
        assert Image.open(io.BytesIO(done.stdout)).format == wanted


@pytest.fixture
def tree(cli, photo):
    for name in ("2023/IMG_1.JPG", "2024/IMG_1.JPG", "2024/deep/b.png", ".cache/c.png"):
        save(f"photos/{name}", photo)
    save("photos/raw.NEF", photo, format="tiff")
    Path("photos/notes.txt").write_text("1,2")
    return ["2023/IMG_1.JPG", "2024/IMG_1.JPG", "2024/deep/b.png"]


def test_a_tree_is_mirrored(cli, tree):
    lines = cli.ok("filter photos -k sharpen -o out").splitlines()
    assert files("out") == tree and lines[0] == "photos/2023/IMG_1.JPG -> out/2023/IMG_1.JPG"
    assert lines[3:] == ["3 pictures written, 2 skipped (.txt, .nef)"]
    cli.ok("filter photos/2023 photos/2024/ photos/notes.txt -k sharpen -o several/")
    assert files("several") == tree


def test_an_output_inside_the_input_is_never_read(cli, tree):
    for line in ("photos", "photos", "photos/2023 photos/2024 photos/out"):
        cli.ok(f"filter {line} -k sharpen -o photos/out/")
        assert files("photos/out") == tree


def test_a_change_of_format_gives_no_two_pictures_one_name(cli, photo):
    for name in ("in/a.jpg", "in/a.png", "in/b.jpg"):
        save(name, photo)
    cli.ok("filter in -k box3 --format png -o out/")
    assert files("out") == ["a.jpg.png", "a.png", "b.png"]


def test_a_namesake_is_neither_overwritten_nor_taken_for_done(cli, photo):
    os.mkdir("in")
    pillow_heif.from_bytes("RGB", (24, 20), photo.tobytes()).save("in/a.heic")
    cli.ok("filter in -k box3 -o out/")
    save("in/a.jpg", photo * 0)
    os.utime("in/a.jpg", (0, 0))
    cli.ok("filter in -k box3 -o out/ --skip-existing")
    assert pixels("out/a.jpg").max() == 0 < pixels("out/a.heic.jpg").min()
    for command in ("filter", "conv"):
        cli.ok(f"{command} in/a.heic -k box3 -o in/")
        assert pixels("in/a.jpg").max() == 0 and files("in") == ["a.heic", "a.heic.jpg", "a.jpg"]


@pytest.mark.skipif(sys.platform == "win32", reason="has no such permissions")
def test_a_private_photo_s_copy_is_private(cli, photo):
    os.chmod("a.png", 0o400)
    cli.ok("filter a.png -k box3 -o b.png")
    assert os.stat("b.png").st_mode & 0o777 == 0o600


def test_a_stereo_jpeg_is_not_replaced_by_one_of_its_pictures(cli, photo):
    save("a.jpg", photo, format="mpo", save_all=True, append_images=[Image.fromarray(photo // 2)])
    assert "other pictures" in cli.error("filter a.jpg -k box3 -o a.jpg --force")
    save("a.jpg", photo, format="mpo", save_all=True, append_images=[Image.fromarray(photo[::2, ::2])])
    cli.ok("filter a.jpg -k box3 -o a.jpg --force")


def test_a_bad_file_has_its_line_and_the_rest_are_done(cli, tree):
    Path("photos/2023/IMG_1.JPG").write_text("<html>")
    status, out, err = cli.run("filter photos -k box3 -o out/ --json")
    first, *others = map(json.loads, out.splitlines())
    assert status == 2 and first["input"] == "photos/2023/IMG_1.JPG" and first["error"] in err
    assert [report["output_file"] for report in others] == [f"out/{name}" for name in tree[1:]]
    assert os.listdir("out") == ["2024"]


def test_only_what_is_missing_or_older_is_done_again(cli, tree):
    cli.ok("filter photos -k box3 -o out/")
    os.remove(f"out/{tree[0]}")
    os.utime(f"out/{tree[1]}", (0, 0))
    out = cli.ok("filter photos -k box3 -o out/ --skip-existing --json")
    assert [report["input"] for report in map(json.loads, out.splitlines()) if "skipped" in report] == [
        f"photos/{tree[2]}"
    ]
    assert "0 pictures written, 3 up to date" in cli.ok("filter photos -k box3 -o out/ --skip-existing")


@pytest.mark.skipif(sys.platform == "win32", reason="uses SIGKILL")
def test_resuming_after_a_kill(cli, tree):
    dying = "import os; from convcli.cli.main import main; os.replace = lambda *_: os.kill(os.getpid(), 9); main()"
    killed = subprocess.run([sys.executable, "-c", dying, "filter", "photos", "-k", "box3", "-o", "out/"])
    assert killed.returncode == -signal.SIGKILL and all(name.endswith(".tmp") for name in files("out")) and files("out")
    cli.ok("filter photos -k box3 -o out/ --skip-existing")
    assert files("out") == tree


@pytest.mark.parametrize(
    "line, cause",
    [
        ("photos -k box3 -o photos", "would be overwritten"),
        ("photos -k box3 -o photos --force --skip-existing", "both the input and the output"),
        ("photos -k box3 -o one.png", "Give a folder"),
        ("photos/2023/IMG_1.JPG photos/2024/IMG_1.JPG -k box3 -o out/", "would both be written"),
        ("photos/notes.txt -k box3 -o b.png", "not a picture"),
        ("a.png -o b.png", "no kernel"),
        ("a.png -k box3", "Add -o"),
        ("a.png -k gaussian -o b.png", "needs a size\nWrite it like 'gaussian(2)'"),
        ("a.png -k 'gabor(4,0' -o b.png", "Write it like 'gabor(8, 45)'"),
        ("a.png -k gaussian:2.5 -o b.png", "Write it like 'gaussian(2)'"),
        ("a.png -k 'gabour(4,0)' -o b.png", "did you mean 'gabor(8, 45)'"),
        ("a.png -k 'bilateral(3,3)' -o b.png", "not a convolution"),
        ("a.png -k 'gaussian(0x10)' -o b.png", "Write it like 'gaussian(2)'"),
        ("a.png -k 'gaussian(1),sobel' -o b.png", "several kernels"),
        ("a.png -k grey -o b.png", "--grey"),
        ("a.png -k 3x3 -o b.png", "box3x3"),
        ("a.png -k box3 -o b.heic", "cannot write it"),
        ("a.png -k box3 --in-place", "--force"),
        ("a.png -k blur -o b.png", "did you mean 'gaussian(2)'"),
        ("a.png -k 'sharpen(2)' -o b.png", "has a fixed size"),
        ("a.png -k 'motion()' -o b.png", "motion(length, degrees=0)"),
        ("a.png -k 'disk(-1)' -o b.png", "above 0"),
        ("a.png -k 'log(1e7)' -o b.png", "but the limit is"),
        ("a.png -k k.npy -o b.png", "no such file"),
    ],
)
def test_refusals(cli, tree, line, cause):
    assert cause in cli.error(f"filter {line}")


def located():
    exif = Image.Exif()
    exif[0x0112], exif[0x0132], exif[0x8825] = 6, "2020:01:02 03:04:05", {1: "N", 2: (1.0, 2.0, 3.0)}
    return exif.tobytes()


def test_a_phone_s_photo_is_upright_and_loses_its_location(cli):
    x = np.zeros((64, 96, 3), np.uint8)
    x[:32, :32] = 255
    os.mkdir("in")
    pillow_heif.from_bytes("RGB", (96, 64), x.tobytes()).save("in/a.HEIC", exif=located(), quality=-1, thumbnails=[32])
    assert "dropped the location" in cli.ok("filter in -k identity -o out/")
    result = Image.open("out/a.jpg")
    assert_allclose(pixels("out/a.jpg"), np.rot90(x, -1), atol=8)
    assert dict(result.getexif()) == {0x0132: "2020:01:02 03:04:05"}
    cli.ok("filter in/a.HEIC -k identity --metadata all -o b.jpg")
    assert Image.open("b.jpg").getexif().get_ifd(0x8825) and Path("b.jpg").read_bytes().count(b"\xff\xd8\xff") == 1


def test_a_deep_heic_keeps_its_depth(cli, monkeypatch):
    levels = np.linspace(0, 1023, 64).round().astype(np.uint16)
    x = np.broadcast_to(levels[:, None] << 6, (64, 64, 3))
    pillow_heif.from_bytes("RGB;16", (64, 64), x.tobytes()).save(
        "a.heic", quality=-1, chroma=444, matrix_coefficients=0
    )
    assert_allclose(cli.array("show a.heic")[0, :, 0], levels * (65535 / 1023), atol=0.5)
    Path("cut.heic").write_bytes(Path("a.heic").read_bytes()[:-40])
    assert "HEIC" in cli.error("show cut.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "pip install pillow-heif" in cli.error("show a.heic")


def test_edge_strength_is_explained_and_checked(cli, random):
    assert "hypot(24, 32) = 40" in cli.ok("conv '0,3,6;4,7,10;8,11,14' -k sobel --explain 0,0")
    assert "hypot(x, y)" in cli.ok("conv '0,3,6;4,7,10;8,11,14' -k sobel --dump stages")
    x = random.normal(size=(9, 8, 1)).astype("f4")[..., 0] * 1e30
    np.save("x", x)
    across, down = (filtered(x[..., None], kernel)[..., 0] for kernel in (SOBEL, SOBEL.T))
    np.save("right", np.hypot(across, down).astype("f4"))
    np.save("wrong", np.abs(across) + np.abs(down))
    assert "match" in cli.ok("conv x.npy -k sobel --pad same --pad-mode edge --check right.npy")
    assert "--pad-mode edge" in cli.run("conv x.npy -k sobel --pad same --check right.npy")[1]
    assert "no cause" in cli.run("conv x.npy -k sobel --pad same --pad-mode edge --check wrong.npy")[1]
    assert "no backward pass" in cli.error("conv x.npy -k sobel --dout ones")


def modes(*names):
    return [os.stat(name).st_mode & 0o777 for name in names]


@pytest.fixture
def photos(cli):
    """A public picture, a private one, and a public one in a private folder."""
    previous = os.umask(0o022)
    for name in ("photos/open.png", "photos/own.png", "photos/secret/2024/deep.png"):
        save(name, np.zeros((4, 4), np.uint8))
    os.chmod("photos/own.png", 0o600)
    os.chmod("photos/secret", 0o700)
    yield
    os.umask(previous)


def test_new_folders_and_files_are_as_private_as_their_sources(cli, photos):
    cli.ok("filter photos -k box3 -o out/")
    assert modes("out", "out/open.png", "out/own.png", "out/secret") == [0o755, 0o644, 0o600, 0o700]
    cli.ok("filter photos/secret -k box3 -o new/inner/")
    assert modes("new", "new/inner") == [0o755, 0o700]


def test_outputs_that_exist_do_not_make_a_private_photo_readable(cli, photos):
    for name in ("out/open.png", "out/own.png", "out/secret/2024/deep.png"):
        save(name, np.zeros((4, 4), np.uint8))
    os.chmod("out/open.png", 0o640)
    cli.ok("filter photos -k box3 -o out/")
    assert modes("out/open.png", "out/own.png", "out/secret/2024/deep.png") == [0o640, 0o600, 0o600]


def test_a_file_that_leaves_a_private_folder_becomes_private_itself(cli, photos):
    cli.ok("filter photos/secret/2024/deep.png -k box3 -o outside.png")
    cli.ok("filter photos/secret/2024/deep.png -k box3 -o photos/secret/inside.png")
    cli.process("filter - -k box3 -o redirected.png < photos/own.png")
    assert modes("outside.png", "photos/secret/inside.png", "redirected.png") == [0o600, 0o644, 0o600]


def test_a_picture_that_was_replaced_by_an_older_one_is_done_again(cli):
    save("photos/a.png", np.full((4, 4), 10, np.uint8))
    save("old.png", np.full((4, 4), 200, np.uint8))
    os.utime("old.png", (1e9, 1e9))
    cli.ok("filter photos -k box3 -o out/")
    time.sleep(0.02)  # File times are coarse.
    os.replace("old.png", "photos/a.png")
    assert "1 picture written" in cli.ok("filter photos -k box3 -o out/ --skip-existing")
    assert pixels("out/a.png").min() == 200
    assert "1 up to date" in cli.ok("filter photos -k box3 -o out/ --skip-existing")


def test_json_gives_names_as_they_were_typed(cli):
    save(" a.png ", np.zeros((4, 4), np.uint8), format="png")
    Path(" bad.png").write_text("no picture")
    assert cli.json("filter ' a.png ' -k box3 -o b.png")["input"] == " a.png "
    assert json.loads(cli.run("filter ' bad.png' -k box3 -o b.png --json")[1])["input"] == " bad.png"
    report = cli.json("conv -1,2 -k 1 --check -1,2")
    assert (report["input"], report["check"]["file"]) == ("-1,2", "-1,2")

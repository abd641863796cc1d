"""A figure's numbers against the plain loops, its sentences against arithmetic, and its files."""

import base64
import io
import os
import re
import select
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from convcli import conv_steps, pool_steps
from convcli.figures.description import plain_text, short
from convcli.figures.drawing import COLOURS, Drawing, PlacedBox, text_line
from convcli.figures.layout import Sheet
from convcli.figures.pointing import explanations
from convcli.figures.raster import write_png
from convcli.pictures.rendering import output_thumbnail
from tests import cases, reference
from tests.display import pointing_reference

LINE = "conv '1,2,0,3;4,9,6,1;7,3,5,8;2,2,1,0' -k '1,0;0,-111'"


def boxes(figure):
    return list(figure.every_box())


def assert_shows(figure, image, tensors, weights):
    """`tensors` are (N, C, ...). `weights` are (F, C / groups, ...), and their keys count all channels."""
    seen = set()
    for (name, *index), text, _, is_padding, _ in boxes(figure):
        if name in tensors and not is_padding:
            assert float(text) == pytest.approx(tensors[name][image, *index], rel=0.02, abs=1e-3), (name, index)
        elif name in weights:
            assert float(text) == weights[name][index[0], index[1] % weights[name].shape[1], *index[2:]], (name, index)
        seen.add(name)
    assert seen >= {*tensors, *weights}
    final = {box.key: box.text for box in boxes(figure)}
    assert all(final.get(key, text) == text for key, text in list(figure.frames())[-1][1].items())
    for step in [*figure.steps, *figure.answers.values()]:
        for sentence in map(plain_text, step.working):
            pointing_reference.assert_adds_up(sentence)
    tiles = [(page, mark.rectangle) for page, mark in Sheet(figure).marks if isinstance(mark, PlacedBox)]
    corners = np.array([(box.x, box.y, box.x + box.width, box.y + box.height) for page, box in tiles if not page])
    overlap = ((corners[:, None, :2] < corners[:, 2:]) & (corners[:, :2] < corners[:, None, 2:])).all(2)
    assert overlap.sum() == len(corners)


def assert_answers(figure, stage, place, x, w, dout, results):
    assert plain_text(figure.still.working[-1]).endswith(f" = {int(results[stage][place])}")
    if stage == "out":
        assert_shows(figure, place[0], {"input": x, "output": results["out"]}, {"kernel": w})
    else:
        tensors, weights = {"input": x, "dout": dout, "dx": results["dx"]}, {"kernel": w, "dW": results["dW"]}
        assert_shows(figure, place[0] if stage == "dx" else 0, tensors, weights)


def somewhere(random, shape):
    return tuple(int(random.integers(side)) for side in shape)


def asked(random, stage, values):
    place = somewhere(random, values.shape)
    return place, f"{stage}:{','.join(map(str, place))}"


@settings(max_examples=40)
@given(
    cases.windows(3), st.integers(1, 2), st.integers(1, 4), st.sampled_from(["out", "dx", "dW", "db"]), cases.randoms
)
def test_a_convolution_and_its_gradients(case, groups, channels, stage, random):
    lengths, size, window = case
    x, w = (
        random.integers(-9, 9, (2, groups * channels, *lengths)),
        random.integers(-3, 4, (groups * 2, channels, *size)),
    )
    out = reference.conv(x, w, groups=groups, **window)
    dout = random.integers(-3, 4, out.shape)
    dx, dw, db = reference.conv_gradients(x, w, dout, groups, **window)
    results = {"out": out, "dx": dx, "dW": dw, "db": db}
    place, explain = asked(random, stage, results[stage])
    figure = conv_steps(x, w, groups=groups, dout=dout, explain=explain, **cases.our_settings(window))._figure()
    assert plain_text(figure.still.working[-1]).startswith(f"{stage.replace('out', 'output')}{list(place)} = ")
    assert_answers(figure, stage, place, x, w, dout, results)


@settings(max_examples=30)
@given(st.integers(1, 2), st.integers(1, 3), st.sampled_from(["out", "dx", "dW"]), cases.randoms)
def test_a_transposed_layer_and_its_gradients(rank, channels, stage, random):
    x = random.integers(-9, 9, (2, channels, *random.integers(3, 9, rank)))
    w = random.integers(-3, 4, (channels, 2, *random.integers(1, 4, rank)))
    stride, dilation, pad = (tuple(random.integers(low, low + 2, rank).tolist()) for low in (1, 1, 0))
    window = {
        "stride": stride,
        "dilation": dilation,
        "pad": [(cells, cells) for cells in pad],
        "output_padding": [0] * rank,
    }
    dout = random.integers(-3, 4, reference.conv_transpose(x, w, groups=1, **window)[0].shape)
    out, dx, dw = reference.conv_transpose(x, w, dout, groups=1, **window)
    results = {"out": out, "dx": dx, "dW": dw}
    place, explain = asked(random, stage, results[stage])
    figure = conv_steps(x, w, transposed=True, dout=dout, explain=explain, **window)._figure()
    assert_answers(figure, stage, place, x, w, dout, results)


@settings(max_examples=30)
@given(cases.windows(0), st.booleans(), st.booleans(), cases.randoms)
def test_pooling_and_its_gradient(case, average, backward, random):
    lengths, size, window = case
    x = random.integers(-9, 9, (1, 2, *lengths))
    window["mode"] = window["mode"].replace("zeros", "edge")  # so that no window is empty
    dout = random.integers(-3, 4, reference.pool(x, size, average, **window)[0].shape)
    out, dx = reference.pool(x, size, average, dout=dout, **window)
    explain = asked(random, "dx", dx)[1] if backward else somewhere(random, out.shape)
    mode = "avg" if average else "max"
    figure = pool_steps(x, size, mode=mode, dout=dout, explain=explain, **cases.our_settings(window))._figure()
    assert_shows(figure, 0, {"input": x, "dout": dout, "dx": dx} if backward else {"input": x, "output": out}, {})


def assert_explains_every_cell(example):
    steps = explanations(example.figure)
    example.check(
        {
            key: pointing_reference.Seen(step.lit, list(map(plain_text, step.working)), step.letters)
            for key, step in steps.items()
        }
    )


@settings(max_examples=60)
@given(cases.windows(2), st.sampled_from(pointing_reference.KINDS), st.booleans(), st.integers(1, 2), cases.randoms)
def test_pointing_at_every_cell(case, kind, is_backward, channels, random):
    assert_explains_every_cell(pointing_reference.Example(kind, is_backward, channels, *case, random))


@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("kind", pointing_reference.KINDS)
def test_pointing_at_every_cell_of_a_window_that_is_cut(random, kind, is_backward):
    window = {"stride": (1, 2), "dilation": (1, 1), "pad": ((0, 0), (0, 0)), "mode": "zeros"}
    assert_explains_every_cell(pointing_reference.Example(kind, is_backward, 1, (16, 18), (11, 12), window, random))


@pytest.mark.parametrize("size, window", [(25, {}), (3, {"dilation": 20}), (16, {"stride": 16}), (7, {"stride": 2})])
def test_a_large_input_or_window_is_shown_in_part(random, size, window):
    x, w = random.integers(0, 9, (1, 1, 70, 90)), random.integers(-3, 4, (1, 1, size, size))
    steps = conv_steps(x, w, dout="ones", explain=(0, 0, 2, 3), **window)
    figure = steps._figure()
    assert_shows(figure, 0, {"input": x, "output": steps.output}, {"kernel": w})
    assert len(boxes(figure)) < 600 and len(figure.steps) > 1 and figure.thumbnails
    backward = conv_steps(x, w, dout="ones", explain="dx:0,0,33,47", **window)
    assert_shows(backward._figure(), 0, {"dx": backward.dx}, {"dW": backward.dW})


def test_the_rows_of_col_are_the_windows(random):
    x, window = random.integers(0, 9, (1, 2, 3, 4)), {"pad": ((1, 0), (0, 2)), "mode": "reflect"}
    col = reference.im2col(x, (2, 2), **window).reshape(3, 5, 2, 2, 2)
    figure = conv_steps(x, np.ones((1, 2, 2, 2), int), **cases.our_settings(window))._figure()
    shown = {box.key[1:]: int(box.text) for box in boxes(figure) if box.key[0] == "col"}
    assert shown == dict(np.ndenumerate(col))


@pytest.mark.parametrize(
    "value, text",
    [
        (3, "3"),
        (-0.0, "0"),
        (0.0625, "0.0625"),
        (12.25, "12.25"),
        (1 / 9, "0.111"),
        (-123.456, "-123.5"),
        (3e-9, "3e-09"),
    ],
)
def test_short_numbers(value, text):
    assert short(value) == text


def svg_text(name):
    return "".join(ElementTree.parse(name).getroot().itertext())


def test_a_still_shows_the_explained_value(cli):
    cli.ok(f"{LINE} --bias 1000 --activation relu --explain 0,0 --figure a.svg")
    assert "1×1 + 2×0 + 4×0 + 9×(-111) = -998" in svg_text("a.svg") and "output[0, 0] = 2" in svg_text("a.svg")


def test_a_still_of_the_backward_pass_shows_a_finished_sum(cli):
    cli.ok("conv '1,2,0;4,9,6;7,3,5' -k '1,0;2,-1' --dout '1,2;3,4' --no-col --figure a.svg")
    assert "dx[1, 1] = 1×(-1) + 2×2 + 3×0 + 4×1 = 7" in svg_text("a.svg") and "dcol" not in svg_text("a.svg")


def tagged_numbers(name):
    """Read a still as its reader does: give the numbers that carry each letter, from left to right."""
    texts = ElementTree.parse(name).getroot().findall("{*}text[@text-anchor='middle']")
    places = {text: np.array([float(text.get("x")), float(text.get("y"))]) for text in texts}
    numbers = [text for text in texts if text.get("font-size") == "16"]
    tagged = {}
    for tag in (text for text in texts if text.get("font-weight") == "bold"):
        nearest = min(numbers, key=lambda number: np.linalg.norm(places[number] - places[tag] - 10))
        tagged.setdefault(tag.text, []).append(int(nearest.text))
    return tagged


def test_letters_show_which_cells_are_multiplied(cli):
    cli.ok("conv '1,2,0;4,9,6;7,3,5' -k '5,6;7,8' --dout '1,2;3,4' --no-col --figure a.svg")
    assert tagged_numbers("a.svg") == {"a": [1, 8, 1], "b": [2, 7, 2], "c": [3, 6, 3], "d": [4, 5, 4]}
    cli.ok("conv '1,2;3,4' -k '5,6;7,8' --transposed --no-col --figure b.svg")
    assert tagged_numbers("b.svg") == {"a": [1, 8], "b": [2, 7], "c": [3, 6], "d": [4, 5]}
    assert "Multiply the input and kernel cells that have the same letter." in svg_text("b.svg")


def still_lines(steps):
    return [plain_text(line) for line in steps._figure().still.working]


@pytest.mark.parametrize("mode, noun, cell, value", [("max", "maximum", "1, 1", 9), ("median", "median", "1, 0", 4)])
def test_backward_pooling_shows_the_window(mode, noun, cell, value):
    steps = pool_steps([[1, 2, 0], [4, 9, 6]], 2, mode=mode, dout=[[5]])
    reason, result = still_lines(steps)
    assert reason.startswith(f"input[{cell}] = {value} is the {noun} of the window at rows 0")
    assert reason.endswith(f"so dx[{cell}] gets dout[0, 0] = 5.") and result == f"dx[{cell}] = 5"
    lit_inputs = {key[2:] for key in steps._figure().still.lit if key[0] == "input"}
    assert lit_inputs == {(0, 0), (0, 1), (1, 0), (1, 1)}


def test_a_tie_in_backward_pooling_is_explained():
    lines = still_lines(pool_steps([[7, 7], [1, 2]], 2, dout=[[5]], explain="dx:0,1"))
    assert "only the first one is chosen" in lines[1] and lines[2] == "dx[0, 1] = 0"


def test_a_median_is_found_by_sorting():
    assert still_lines(pool_steps([[9, 2], [4, 1]], 2, mode="median")) == [
        "Sorted, the values are 1, 2, 4, 9. The median is the larger of the two middle ones.",
        "output[0, 0] = median(9, 2, 4, 1) = 4",
    ]


def test_only_rounded_numbers_get_the_sign_for_about():
    x = np.array([[1, 2, 4]], np.float32)
    assert still_lines(conv_steps(x, [[0.1, 0.2, 0.3]])) == ["output[0, 0] = 1×0.1 + 2×0.2 + 4×0.3 = 1.7"]
    assert still_lines(conv_steps(x, [[1 / 3] * 3])) == ["output[0, 0] ≈ 1×0.333 + 2×0.333 + 4×0.333 ≈ 2.33"]
    assert still_lines(pool_steps(x, (1, 3), mode="avg")) == ["output[0, 0] = (1 + 2 + 4) / 3 ≈ 2.33"]


def test_only_results_have_the_role_of_a_result():
    x = np.array([[[[1, 2]], [[3, 4]]]])
    figure = conv_steps(x, np.array([[[[10, 20]], [[30, 40]]]]), layout="nchw")._figure()
    results = [text for line in figure.still.working for text, role in line if role == "result"]
    assert results == ["50", "250", "50", "250", "300"]


@pytest.mark.parametrize(
    "flags, are_random",
    [
        ("--size 2 --filters 1", True),
        ("--size 2 --filters 1 --kernel-initializer ones", False),
        ("-k '1,2'", False),
        ("-k random:2x2", True),
    ],
)
def test_random_weights_are_called_random(cli, flags, are_random):
    cli.ok(f"conv '1,2;3,4' {flags} --figure a.svg")
    assert ("the weights are random" in svg_text("a.svg")) == are_random


def test_a_photo_is_shown_before_and_after(cli, random):
    photo = random.integers(0, 200, (30, 40, 3), np.uint8)
    Image.fromarray(photo).save("photo.png")
    cli.ok("conv photo.png -k '0,0,0;0,0,0;0,0,1' --figure a.html")
    addresses = re.findall(r'src="data:image/png;base64,([^"]*)"', Path("a.html").read_text("utf-8"))
    before, after = (np.asarray(Image.open(io.BytesIO(base64.b64decode(address)))) for address in addresses)
    assert np.array_equal(before[::10, ::10], photo) and np.array_equal(after[::10, ::10], photo[2:, 2:])
    cli.ok("conv photo.png --size 3 --filters 5 --explain 4,4,3 --figure b.svg")
    assert "whole output, filter 3" in svg_text("b.svg")


def test_the_window_slides_in_a_gif(cli):
    cli.ok(f"{LINE} --figure a.gif")
    gif, places = Image.open("a.gif"), []
    tint = np.frombuffer(bytes.fromhex(COLOURS["input"].tint[1:]), np.uint8)
    for frame in range(gif.n_frames):
        gif.seek(frame)
        rows, columns = np.nonzero((np.asarray(gif.convert("RGB"))[:, : gif.width // 4] == tint).all(2))
        places.append((round(rows.mean() / 20), round(columns.mean() / 20)))
    assert len(set(places)) == 9 and places == sorted(places)


def test_the_delay_is_the_time_of_each_step(cli):
    cli.ok(f"{LINE} --figure a.gif --delay 0.29")
    assert [frame.info["duration"] for frame in ImageSequence.Iterator(Image.open("a.gif"))] == [290] * 9
    pool_steps(np.ones((4, 4))).save("a.html", delay=3)
    assert '"stepMilliseconds":3000' in Path("a.html").read_text("utf-8")


@pytest.mark.parametrize("sign", "≈×…")
def test_a_picture_has_the_signs_of_the_sums(sign):
    def pixels(text):
        file = io.BytesIO()
        write_png(file, Drawing(40, 40, [text_line(10, 20, text, 19)], ""))
        return Image.open(file).tobytes()

    assert pixels(sign) not in (pixels(" "), pixels("\u4e00"))  # The font has no Chinese, and draws a box for it.


@pytest.mark.parametrize(
    "flags",
    [
        "--size 3 --filters 6 --bias 1,2,3,4,-90,6 --activation relu --flip",
        "--size 3,2 --filters 6 --activation softmax --transpose-kernel",
        "--size 3 --filters 6 --groups 3 --no-use-bias --normalize-kernel",
        "--size 3 --filters 6 --depthwise",
        "--size 3 --filters 6 --transposed --stride 2",
        "--size 3 --filters 6 --transposed --groups 3",
        "-k random:int8:6x3x2x2 --kernel-layout oihw --kernel-zero 3 --input-scale 1 --output-scale 900"
        " --kernel-scale 1,2,3,4,5,6 --dtype int8",
    ],
)
def test_the_picture_of_the_output_shows_one_filter(cli, random, flags):
    Image.fromarray(random.integers(0, 200, (30, 40, 3), np.uint8)).save("photo.png")
    expected = cli.array(f"conv photo.png {flags}")[..., 4].astype(float)
    cli.ok(f"conv photo.png {flags} --explain 9,9,4 --figure a.html")
    _, address = re.findall(r'src="data:image/png;base64,([^"]*)"', Path("a.html").read_text("utf-8"))
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(address))))
    scale = len(pixels) // len(expected)
    assert pixels[::scale, ::scale, 0] == pytest.approx(255 * (expected - expected.min()) / np.ptp(expected), abs=0.6)


def test_the_picture_of_the_output_computes_only_its_filter(cli, random, monkeypatch):
    filters = []

    def spy(network, *arguments):
        filters.append(network.output.shape[1])
        return output_thumbnail(network, *arguments)

    monkeypatch.setattr("convcli.figures.thumbnails.output_thumbnail", spy)
    Image.fromarray(random.integers(0, 200, (30, 40, 3), np.uint8)).save("photo.png")
    cli.ok("conv photo.png --size 3 --filters 64 --figure a.svg")
    assert filters == [1]


def test_a_photo_gives_a_small_file(cli, random):
    Image.fromarray(random.integers(0, 256, (600, 900, 4), np.uint8)).save("photo.png")
    for name in ("a.gif", "a.png", "a.svg", "a.html"):
        cli.ok(f"conv photo.png -k 'gaussian(3)' --pad same --figure {name}")
        assert os.path.getsize(name) < 1_000_000
    assert "part of (600, 900, 4), colour times alpha" in svg_text("a.svg")


@pytest.mark.parametrize(
    "flags", ["--h 5 --fh 3 --stride 2 --pad 1", "--w 9 --fw 3 --c 2", "--h 2 --fh 3 --transposed"]
)
def test_shape_draws_no_numbers(cli, flags):
    assert "a.svg" in cli.ok(f"shape {flags} --figure a.svg")
    texts = ElementTree.parse("a.svg").getroot().findall("{*}text[@font-size='16'][@text-anchor='middle']")
    assert len(texts) > 20 and not any(text.text for text in texts)


def test_names_stay_text_and_folders_stay_private(cli):
    os.mkdir("secret")
    np.save("secret/<b>&\x1b", np.ones((3, 3)))
    cli.ok("pool 'secret/<b>&\x1b.npy' --figure a.html")
    cli.ok("kernels 'secret/<b>&\x1b.npy' --figure a.svg")
    page = Path("a.html").read_text("utf-8")
    assert "&lt;b&gt;&amp;" in page and "<b>" not in page and "secret" not in page + svg_text("a.svg")
    assert "<b>&\\x1b.npy" in svg_text("a.svg")


@pytest.mark.parametrize(
    "line, cause",
    [
        (f"{LINE} --figure a.pdf", ".gif, .png, .svg, .html, .md or .tex"),
        ("pool x.png --figure x.png", "is an input"),
        ("pool x.png -o y.png --figure y.png", "both be written"),
        ("pool x.png x.png --figure a.png", "one input"),
        ("pool x.png --play --json", "--play"),
        ("pool x.png --explain 9,9 --figure a.png", "outside"),
        ("kernels x.png --figure x.png", "overwrite"),
        ("kernels --figure a.png", "needs a kernel"),
        ("shape --h 8 --layer 'conv -k x.png' --figure x.png", "overwrite"),
        ("run x.png --layer pool --figure x.png", "is an input"),
        ("shape --h 8 --layer pool --play", "does not move"),
        ("shape --h 8 --layer pool --figure a.gif --delay 1", "does not move"),
        ("run x.png --layer pool --figure a.gif --delay 1", "one layer moves"),
        ("pool x.png --blank", "Add --figure"),
        ("run x.png --layer pool --blank", "Add --figure"),
        ("shape --h 8 --fh 3 --figure a.png --blank", "no results"),
        ("kernels box3 --figure a.png --blank", "can make exercises"),
        ("pool x.png --delay 1", "Add --figure"),
        ("pool x.png --delay 1 --play", "Add --figure"),
        ("pool x.png --delay 1 --figure a.png", "does not move"),
        ("pool x.png --delay 0 --figure a.gif", "from 0.02 to 600"),
        ("pool x.png --delay nan --figure a.gif", "from 0.02 to 600"),
    ],
)
def test_refusals(cli, line, cause):
    Image.new("L", (4, 4)).save("x.png")
    assert cause in cli.error(line)


@pytest.mark.parametrize("order", ["oihw", "hwio", "ohwi"])
def test_filters_are_colour_tiles_in_any_order(cli, order):
    red = np.zeros((4, 3, 5, 5))
    red[:, 0] = 1
    np.save("w", red.transpose(["oihw".index(letter) for letter in order]))
    cli.ok("kernels w.npy --figure a.png")
    pixels = np.asarray(Image.open("a.png"))
    assert (pixels == (255, 128, 128)).all(2).sum() >= 4 * 100 * 100


def test_each_map_of_a_grid_has_its_own_scale(cli):
    np.save("x", np.arange(4.0).reshape(2, 2) * np.array([1, 1000, -0.001, np.nan])[:, None, None])
    cli.ok("show x.npy --layout chw -o each.png")
    cli.ok("show x.npy --layout chw --range stretch -o shared.png")
    each, shared = (np.asarray(Image.open(f"{name}.png")) for name in ("each", "shared"))
    assert (each == 85).sum() // 32**2 == 3 and (shared == 85).sum() // 32**2 == 1
    assert "match" in cli.ok("run x.npy --layout chw --layer 'activation linear' --check each.png")


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_dead_filters_are_marked(cli, random, channels):
    weights = random.standard_normal((4, channels, 5, 5)) * np.array([1, 1e-11, 1e-3, 0])[:, None, None, None]
    np.save("w", weights)
    cli.ok("kernels w.npy --kernel-layout oihw --figure a.svg")
    root = ElementTree.parse("a.svg").getroot()
    pictures = [base64.b64decode(image.get("href").split(",")[1]) for image in root.findall("{*}image")]
    is_blank = [len(Image.open(io.BytesIO(picture)).getcolors()) == 1 for picture in pictures]
    assert is_blank == np.repeat([False, True, False, True], len(pictures) // 4).tolist()
    assert [text.text for text in root.findall("{*}text")].count("≈ 0") == sum(is_blank)


def test_dead_maps_are_marked_in_a_grid(cli):
    def tiles(name, scales, offset=0):
        np.save(name, offset + np.arange(64.0 * 128).reshape(64, 128) * np.array(scales)[:, None, None])
        cli.ok(f"show {name}.npy --layout chw -o {name}.png")
        grid = np.asarray(Image.open(f"{name}.png"))
        label, pixels = np.split(grid[:78, 136:264], [14])  # of the second map
        return np.count_nonzero(label < 128), np.ptp(pixels)

    plain_label, contrast = tiles("alive", [1, 1e-3])
    assert contrast == 255 and tiles("tiny", [1e-15, 1e-15]) == (plain_label, 255)
    longer_label, contrast = tiles("dead", [1, 1e-15])
    assert contrast == 0 and longer_label > plain_label
    assert tiles("biased", [1, 1e-15], offset=3) == tiles("missing", [0, np.nan]) == (plain_label, 0)
    assert "match" in cli.ok("run dead.npy --layout chw --layer 'activation linear' --check dead.png")


def test_without_a_terminal_every_frame_is_printed(cli):
    frames = cli.ok(f"{LINE} --play").split("step ")[1:]
    assert len(frames) == 9 and "│ 1 │ 4 [9  6] 1 │" in frames[1] and "sum: 2 + 0 + 0 - 666 = -664" in frames[1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_in_a_terminal_keys_step(cli):
    terminal, player_end = os.openpty()
    command = [sys.executable, "-m", "convcli", "pool", "1,2,3,4,5,6;0,0,0,0,0,0", "--play"]
    player = subprocess.Popen(command, stdin=player_end, stdout=player_end, start_new_session=True)

    def after(key, wanted):
        text = b""
        while wanted not in text:
            if not select.select([terminal], [], [], 0.2)[0]:
                assert player.poll() is None
                os.write(terminal, key)  # Again if need be: a key that comes before the terminal is raw gets dropped.
            else:
                text += os.read(terminal, 2**16)

    try:
        after(b"", b"step 1 of 3")
        after(b"\x1b[F", b"step 3 of 3")
        after(b"\x1b[D", b"step 2 of 3")
        after(b"q", b"\x1b[?1049l")
        assert player.wait(20) == 0
    finally:
        player.kill()


def test_a_short_terminal_keeps_the_sum_in_view(cli, samples, monkeypatch):
    monkeypatch.setenv("LINES", "24")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setattr("typer.getchar", lambda: "q")
    monkeypatch.setenv("NO_COLOR", "1")
    screen = cli.ok(f"conv {samples}/photo.jpg -k box3 --play").partition("\x1b[J")[2]
    assert screen.startswith("step") and "output[" in screen and len(screen.splitlines()) <= 24


def test_steps_in_python(tmp_path):
    x = np.arange(9).reshape(3, 3)
    steps = conv_steps(x, [[1, 0], [0, -1]], dout="ones")
    before = repr(steps)
    x[:] = 0
    assert repr(steps) == before and "col_W" in before and "dcol" in before and "--" not in before
    assert steps.output.tolist() == [[-4, -4], [-4, -4]] and steps.dW.tolist() == [[8, 12], [20, 24]]
    assert (steps.col @ steps.col_W).ravel().tolist() == [-4] * 4
    assert pool_steps(np.ones((4, 4)), kernel_size=3, strides=1, padding=1).output.shape == (4, 4)
    steps.save(tmp_path / "a.svg")
    assert "Convolution, backward" in svg_text(tmp_path / "a.svg") and "<table" in steps._repr_html_()

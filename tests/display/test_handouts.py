"""Figures as Markdown and LaTeX, as exercises, and of whole networks."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from convcli import conv_steps, pool_steps
from convcli.figures import forward, gradients, panels, pooling_gradient
from convcli.figures.handout import Handout, Part, as_paragraphs
from convcli.figures.markdown import as_markdown
from tests import reference
from tests.runtimes import Onnx

EXAMPLE = "conv '1,2,0;4,9,6;7,3,5' -k '10,0;0,-1'"
HOSTILE = r"\input{x} $a_b^c$ 5% #1 &amp; ~~é~~ <b> *c* _d_ `e` [f](g) ![h][i] j|k -- 中"
KINDS = [
    "conv random:2x4x4 --layout chw -k random:2x2x2x2 --kernel-layout oihw --pad 1 --bias 1,2 --activation relu",
    "conv random:3x3 -k random:2x2 --dout ones --explain dx:1,1",
    "conv random:3x3 -k random:2x2 --dout ones --explain db:0",
    "conv random:2x2 -k random:3x3 --transposed --stride 2 --pad 1",
    "conv random:2x2 -k random:2x2 --transposed --dout ones",
    "conv random:9 -k random:3 --dilation 2 --pad causal",
    "conv random:int8:3x3 -k random:int8:2x2 --input-zero 2 --right-shift 9 --dtype int8",
    "conv random:3x3x3 --layout dhw -k box2x2x2",
    "conv random:40x40 -k 'gaussian(3)'",
    "pool random:4x4 --size 3 --pad 1 --mode median",
    "pool random:4x4 --size 3 --stride 1 --dout ones",
    "shape --h 32 --layer 'conv --size 5 --filters 6' --layer pool --layer flatten --layer 'dense --units 10'",
]
WITHOUT_RESULTS = ["shape --h 5 --fh 3", "kernels 'gaussian(4)'", "kernels random:5x4x3x3 --kernel-layout oihw"]


def rendered(text):
    """Read Markdown as a viewer does."""
    return ElementTree.fromstring(f"<body>{MarkdownIt().enable(['table', 'strikethrough']).render(text)}</body>")


def tables(name):
    """Give the rows of each table in a Markdown file, without its header."""
    root = rendered(Path(name).read_text("utf-8"))
    return [[["".join(cell.itertext()) for cell in row] for row in body] for body in root.iter("tbody")]


def numbers(table):
    return [[int(text.strip("()")) for text in row[1:]] for row in table]


def svg_texts(name):
    return ["".join(text.itertext()) for text in ElementTree.parse(name).getroot().findall("{*}text")]


def test_markdown_has_the_matrices_and_every_sum(tmp_path, random):
    x, w = random.integers(-9, 9, (1, 1, 4, 3)), random.integers(-9, 9, (1, 1, 2, 2))
    pad = ((1, 1), (1, 1))
    out = reference.conv(x, w, pad=pad)[0, 0]
    conv_steps(x[0, 0], w[0, 0], pad=1).save(tmp_path / "a.md")
    expected = [
        np.pad(x[0, 0], 1),
        w[0, 0],
        out,
        reference.im2col(x, (2, 2), pad=pad),
        w.reshape(4, 1),
        out.reshape(-1, 1),
    ]
    assert list(map(numbers, tables(tmp_path / "a.md"))) == [matrix.tolist() for matrix in expected]
    text = (tmp_path / "a.md").read_text("utf-8")
    sums = re.findall(r"^output\[(\d), (\d)\] = (.*) = (.*)$", text, re.MULTILINE)
    assert len(sums) == out.size and "This is called im2col" in text
    for row, column, terms, value in sums:
        assert eval(terms.replace("×", "*")) == int(value) == out[int(row), int(column)]


def test_a_document_explains_one_value_and_mentions_no_letters(cli):
    cli.ok(f"{EXAMPLE} --dout '1,2;3,4' --explain dx:0,1 --no-col --figure a.md")
    text = Path("a.md").read_text("utf-8")
    assert text.endswith("## Step by step\n\ndx[0, 1] = 1×0 + 2×10 = 20\n") and "**20**" in text


def test_kernels_as_tables(cli, random):
    weights = random.integers(-9, 9, (2, 4, 3, 3))
    np.save("w", weights)
    cli.ok("kernels w.npy --kernel-layout oihw --figure a.md")
    assert list(map(numbers, tables("a.md"))) == weights.reshape(8, 3, 3).tolist()


def test_text_stays_text_in_markdown():
    root = rendered(as_markdown(Handout(HOSTILE, "note", [Part(paragraphs=as_paragraphs([HOSTILE]))])))
    assert [(element.text, len(element)) for element in root] == [(HOSTILE, 0), ("note", 0), (HOSTILE, 0)]


def test_text_stays_text_in_latex(cli):
    np.save(HOSTILE, np.ones((2, 2)))
    cli.ok(f"pool {shlex.quote(HOSTILE + '.npy')} --figure a.tex")
    text = Path("a.tex").read_text("ascii")
    assert r"\textbackslash{}input\{x\} \$a\_b\textasciicircum{}c\$ 5\% \#1 \&amp;" in text
    assert r"\'{e}" in text and "-{}- (U+4E2D)" in text


@pytest.mark.parametrize("line", [*KINDS, *(f"{line} --blank" for line in KINDS), *WITHOUT_RESULTS])
def test_every_figure_can_be_a_document(cli, line):
    cli.ok(f"{line} --figure a.md")
    cli.ok(f"{line} --figure a.tex")
    latex = Path("a.tex").read_text("ascii").partition(r"\begin{document}")[2]
    assert len(tables("a.md")) == len(re.findall(r"\\end\{(tabular|longtable)\}", latex)) > 0
    assert latex.count("{") == latex.count("}")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(cli):
    np.save(HOSTILE, np.ones((2, 2)))
    bodies = []
    for line in [*KINDS, f"{KINDS[0]} --blank", *WITHOUT_RESULTS, f"pool {shlex.quote(HOSTILE + '.npy')}"]:
        cli.ok(f"{line} --figure a.tex")
        preamble, body, _ = re.split(r"\\(?:begin|end)\{document\}", Path("a.tex").read_text("ascii"))
        bodies.append(body)
    Path("all.tex").write_text(rf"{preamble}\begin{{document}}{''.join(bodies)}\end{{document}}", "ascii")
    result = subprocess.run(["pdflatex", "-halt-on-error", "all.tex"], input=b"", capture_output=True)
    assert result.returncode == 0, result.stdout[-2000:]
    assert b"Missing character" not in Path("all.log").read_bytes()


# Exercises.


@pytest.mark.parametrize("extension", ["png", "gif", "svg", "html", "md", "tex"])
@pytest.mark.parametrize(
    "steps_of",
    [
        lambda x: conv_steps(x, [[10, 0], [0, -1]], 3, activation="relu", explain=(1, 1)),
        lambda x: conv_steps(x, [[10, 0], [0, -1]], dout=[[1, 2], [3, 4]]),
        lambda x: conv_steps(x, [[10, 0], [0, -1]], transposed=True),
        lambda x: pool_steps(x, 2, stride=1, mode="median"),
        lambda x: pool_steps(x, 2, stride=1, dout=[[1, 2], [3, 4]]),
        lambda x: pool_steps(x, 2, stride=1, dout=[[1, 2], [3, 4]], explain="dx:1,1"),
    ],
    ids=["forward", "backward", "transposed", "median", "pooling backward", "one gradient"],
)
def test_an_exercise_shows_nothing_of_its_results(tmp_path, monkeypatch, steps_of, extension):
    """With the input's own numbers hidden, two inputs must give the same file, to the byte."""
    for module in (forward, gradients, pooling_gradient):
        monkeypatch.setattr(module, "input_panel", lambda maker, read: panels.input_panel(maker, lambda *place: 0))

    def exercise(x):
        steps_of(np.array(x)).save(tmp_path / f"a.{extension}", blank=True)
        return (tmp_path / f"a.{extension}").read_bytes()

    assert exercise([[1, 2, 0], [4, 9, 6], [7, 3, 5]]) == exercise([[900, -1, 8], [0, -7000, 0], [0, 1, 12345]])


def test_an_exercise_has_all_that_is_needed(cli):
    cli.ok(f"{EXAMPLE} --bias 100 --activation 'leaky_relu(0.5)' --dtype int8 --overflow wrap --blank --figure a.md")
    x, kernel, *empty = tables("a.md")
    assert numbers(x) == [[1, 2, 0], [4, 9, 6], [7, 3, 5]] and numbers(kernel) == [[10, 0], [0, -1]]
    assert len(empty) == 4 and not any(text for table in empty for row in table for text in row[1:])
    text = Path("a.md").read_text("utf-8")
    assert all(words in text for words in ("bias to the sums: 100", "leaky_relu(0.5)", "dtype int8, overflow wrap"))


def test_an_exercise_has_no_picture_of_the_output(cli, samples):
    assert "only a part" in cli.ok(f"conv {samples}/photo.jpg -k sobel-x --blank --figure a.html")
    assert re.findall(r'<img alt="([^"]*)"', Path("a.html").read_text("utf-8")) == ["whole input"]


# Networks.

SMALL_NETWORK = (
    "--layer 'conv --size 5 --filters 6' --layer pool --layer 'conv --size 3 --filters 4 --groups 2 --no-use-bias'"
    " --layer batchnorm --layer flatten --layer 'dense --units 10'"
)


@pytest.mark.parametrize("command", ["shape --h 32", "run random:32x32"])
def test_a_network_and_its_exercise(cli, command):
    for extension in ("md", "svg", "tex", "html"):
        cli.ok(f"{command} {SMALL_NETWORK} --figure solution.{extension}")
        cli.ok(f"{command} {SMALL_NETWORK} --figure exercise.{extension} --blank")
        solution, exercise = (Path(f"{name}.{extension}").read_text("utf-8") for name in ("solution", "exercise"))
        for result in ("28x28", "14x14", "x576", "5,770", "6,042", "10x10"):
            assert result in solution and result not in exercise
    (solution,), (exercise,) = tables("solution.md"), tables("exercise.md")
    assert [row[3] for row in solution] == [
        "",
        "6×1×5×5 + 6 = 156",
        "0",
        "4×3×3×3 = 108",
        "2×4 = 8",
        "0",
        "10×576 + 10 = 5,770",
        "6,042",
    ]
    assert solution[3][1] == "4 filters of 3x3, 2 groups, stride 1, no padding, no bias"
    assert exercise == [solution[0], *([*row[:2], "", "", ""] for row in solution[1:])]


def test_a_network_exercise_does_not_depend_on_its_results(cli):
    for height in (32, 64):
        cli.ok(f"shape --h {height} --layer 'conv --size 3' --layer 'pool --global' --figure {height}.svg --blank")
    assert Path("32.svg").read_text("utf-8").replace("1x1x32x32", "1x1x64x64") == Path("64.svg").read_text("utf-8")


@pytest.mark.parametrize("name", ["tiny.tflite", "tiny.onnx"])
def test_a_model_has_a_row_for_each_layer(cli, samples, name):
    layers = json.loads(cli.ok(f"shape --model {samples}/models/{name} --figure a.md --json"))["layers"]
    (table,) = tables("a.md")
    for layer, (_, settings, shape, *_) in zip(layers, table[1:-1], strict=True):
        assert shape == "x".join(map(str, layer["output_shape"])) and settings.endswith(layer["name"])
        assert settings.startswith("reads ") == (len(layer["inputs"]) > 1)


def test_a_deep_network_stays_readable(cli):
    blocks = (f"conv --size 3 --pad 1 --filters 2\nbatchnorm\nadd --with {3 * block}\n" for block in range(50))
    Path("deep.txt").write_text("".join(blocks))
    for extension in ("svg", "png"):
        cli.ok(f"shape --h 8 --c 2 --layer-file deep.txt --figure a.{extension}")
    assert "150 add" in svg_texts("a.svg") and "reads 149 and 147" in svg_texts("a.svg")
    root = ElementTree.parse("a.svg").getroot()
    lines = [np.array(re.split("[ ,]", line.get("points")), float) for line in root.findall("{*}polyline")]
    shortcuts = [points for points in lines if len(points) == 6 and points[5] - points[1] > 100]
    assert len(shortcuts) == 50 and len({points[2] for points in shortcuts}) == 1
    assert Image.open("a.png").height >= int(root.get("height"))


def test_a_model_with_an_unknown_operator_and_a_hostile_name(cli, random):
    model = Onnx(random.standard_normal((1, 2, 6, 6), np.float32))
    convolved = model.add("Conv", "x", np.ones((4, 2, 3, 3), np.float32), name="<b>|$_\n")
    model.add("Relu", model.add("Erf", model.add("Transpose", convolved, perm=[0, 1, 3, 2])))
    model.save("m.onnx")
    for extension in ("md", "svg", "png", "tex"):
        cli.ok(f"shape --model m.onnx --figure a.{extension} --blank")
    _, conv, transpose, unknown, *_ = tables("a.md")[0]
    assert conv[1].endswith("name: <b>|$_\\n") and "<b>|$_\\n" in svg_texts("a.svg")
    assert conv[2:] == ["", "", ""] and transpose[2:] == ["1x4x4x4", "", "?"]
    assert unknown[0] == "3 Erf" and unknown[3:] == ["?", "?"]

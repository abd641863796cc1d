import re
import shlex
import shutil

import pytest

from convcli.cli.app import COMMANDS, build
from convcli.cli.glossary import GLOSSARY
from convcli.cli.groups import parser
from convcli.cli.help import options_of, purpose_and_examples
from convcli.cli.lookup import sections_about
from convcli.layers.settings import SETTINGS_OF_KIND

ROOT = build(list(COMMANDS))
OPTIONS = [
    option
    for command in [ROOT, *ROOT.commands.values(), *map(parser, SETTINGS_OF_KIND)]
    for option in options_of(command)
]
HELP_EXAMPLES = {line for command in [ROOT, *ROOT.commands.values()] for line in purpose_and_examples(command)[1]}


def titles(word):
    return [section.title for section in sections_about(word, ROOT)]


@pytest.mark.parametrize("example", sorted(HELP_EXAMPLES | {term.example for term in GLOSSARY}))
def test_examples_work_as_typed_in_a_clone(cli, samples, example):
    shutil.copytree(samples, "samples")
    assert len(example) <= 78
    out = cli.ok(example.removeprefix("convcli "))
    assert out and "If you typed" not in out


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_about_one_screen(cli, name):
    lines = cli.ok(f"{name} --help").splitlines()
    assert len(lines) <= 38 and max(map(len, lines)) <= 80


def test_conv_help_lists_dilation_and_transposed(cli):
    assert {"--dilation", "--transposed"} <= set(re.findall(r"(?m)^  (--[a-z]+)", cli.ok("conv --help")))


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("padding", "--pad-mode"),
        ("stride", "--stride"),
        ("im2col", "one matrix product"),
        ("im2col", "Usage:"),
        ("col", "one window"),
        ("dout", "--dout GRADIENT"),
        ("receptive field", "5x5"),
        ("'Receptive field'", "5x5"),
        ("receptive-field", "5x5"),
        ("checkerboard", "--transposed"),
        ("channels", "red, green and blue"),
        ("@", "matrix product"),
        ("-k", "--kernel, -k"),
        ("-o", "--output, -o"),
        ("--pad=1", "--pad, --padding"),
        ("--no-flip", "180 degrees"),
        ("dilation_rate", "--dilation"),
        ("--FN", "--filters"),
        ("units", "Works in: dense layers."),
        ("glossary", "col2im"),
        ("models", "--layer-file"),
    ],
)
def test_help_on_a_word(cli, word, expected):
    assert expected in " ".join(cli.ok(f"help {word}").split())


def test_every_spelling_of_every_flag_is_found():
    spellings = {(name, option.opts[0]) for option in OPTIONS for name in option.opts}
    for name, flag in spellings:
        assert any(title.startswith(flag) for title in titles(name)), name


def test_every_term_is_found_and_names_real_flags():
    flags = {option.opts[0] for option in OPTIONS}
    for term in GLOSSARY:
        assert set(term.flags) <= flags
        assert all(term.name in titles(word) for word in (term.name, *term.aliases))


@pytest.mark.parametrize(
    ("word", "suggestion"),
    [
        ("paddin", "padding"),
        ("--strde", "--stride"),
        ("field", "receptive field"),
        ("blur", "filter"),
        ("zzz", "glossary"),
    ],
)
def test_an_unknown_word_gets_suggestions(cli, word, suggestion):
    assert suggestion in cli.error(f"help {shlex.quote(word)}")


def test_the_glossarys_numbers_are_right(cli):
    examples = {term.name: term.example.removeprefix("convcli ") for term in GLOSSARY}
    assert set(cli.array(examples["checkerboard"]).flat) == {1, 2, 4}
    assert cli.json(examples["parameters"])["parameters"] == 456
    assert cli.json(examples["receptive field"])["receptive_field"] == [5, 5]
    assert cli.array(examples["matrix product"]).item() == 11

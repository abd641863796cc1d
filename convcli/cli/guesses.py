"""What people type from habit, and what it is called here."""

_COMMANDS = {
    "blur sharpen edges edge convert": "Use filter, as in: convcli filter a.jpg -k 'gaussian(2)' -o b.jpg",
    "deconv upconv transposed": "Use conv with --transposed.",
    "maxpool avgpool": "Use pool, with --mode avg for an average.",
    "check diff compare": "Add --check FILE to conv, pool or run.",
}
_FLAGS = {
    "--backward --grad --gradient --backprop": "The backward pass is --dout ones, or --dout GRADIENT.",
    "--relu --sigmoid --tanh": "Give conv --activation NAME.",
    "--no-bias": "It is --no-use-bias.",
    "--filter": "conv takes the weights as --kernel, and their number as --filters.",
    "--input --input-shape --height --width --channels": "shape takes --h, --w and --c. A file needs no flag.",
    "--figure --play": "conv, pool and shape draw figures.",
    "--in-place --overwrite": "To replace an input, give it as -o and add --force.",
    "--strip": "It is --metadata none.",
    "--blur --sharpen --sigma --radius": "Name a kernel, such as -k 'gaussian(3)' or -k 'unsharp(2, 0.7)'.",
    "--recursive -r -R": "filter takes a folder's whole tree by itself.",
    "--jobs -j": "It is --threads N. All cores are used unless it is given.",
    "--resize --crop": "convcli neither resizes nor crops. 'pool --mode avg --size 2' halves a picture.",
    "--rounding": "For a network or a model, give --runtime, or --amend 'all: --rounding RULE'.",
    "-k": "conv, filter and conv layers take -k. A bare window has --size.",
    "-s": "The step is --stride, and the window's size --size.",
    "-p": "It is --pad.",
    "-Q": "It is --quality.",
}


def for_command(word: str) -> str | None:
    return _hint(_COMMANDS, word.lower())


def for_flag(word: str) -> str | None:
    return _hint(_FLAGS, word)


def _hint(table: dict[str, str], word: str) -> str | None:
    return next((hint for words, hint in table.items() if word in words.split()), None)

"""Turning a command-line argument into a tensor.

An argument is a typed matrix such as `1,2;3,4`, or a file's name with optional modifiers, such as `x.bin:int8:4x4`.
The modifiers, the file's first bytes and its extension decide which reader is used. The name `random` stands for
generated values, unless a file has that name.
"""

import io
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

from convcli.engine.word_type import WordType
from convcli.errors import ConvError, about
from convcli.files import binary
from convcli.files.modifiers import Modifiers
from convcli.files.random_values import RandomStream, random_tensor
from convcli.files.tensor import Tensor
from convcli.layers.dtypes import real_array

STANDARD_INPUT = 0

_HEAD_BYTES = 512
_NEXT_PICTURE_WITHIN = 2**18
_MAX_MODIFIERS = 64
_C_EXTENSIONS = (".h", ".c", ".hpp", ".cc", ".cpp", ".inc", ".ino")
_NEVER_RAW = (*_C_EXTENSIONS, ".csv", ".tsv", ".json", ".coe", ".mif", ".png", ".jpg", ".jpeg", ".tif", ".tiff")
_NUMBERS = r"-?[\d.]*\d([,;/]-?[\d.]*\d)*"
_PICTURE_SIGNATURES = {
    "png": rb"\x89PNG",
    "jpg": rb"\xff\xd8\xff",
    "tif": rb"II[*+]\0|MM\0[*+]",
    "webp": rb"RIFF....WEBP",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "avif": rb"....ftyp(....){0,8}avi[fs]",
    "heic": rb"....ftyp(hei|hev|mif1)",
    "pnm": rb"P[1-6Ff]\s+(#[^\n]*\s+|#[^\n]*$)*(\d+\s+(#[^\n]*\s+)*\d+\s|$)|P7\s+[#A-Z]",
}
# The signatures of files that cannot be read, each with what such a file is and what to do instead.
_UNSUPPORTED = {
    rb"....TFL3": ("a model, not an array", "Use it as the model of the command run or shape."),
    rb"\x80[\x02-\x05]": (
        "a Python pickle, which is not loaded because it could run code",
        "Save the array with numpy.save.",
    ),
    rb"input {4}[^\n]+: \(\d": (
        "the text that convcli prints for people, not an array",
        "To pass on only the result, add -o - to the first command of a pipe, or save it with -o FILE.",
    ),
    rb"MATLAB \d": ("a binary MATLAB file, which is not supported", "Save the matrix with writematrix."),
    rb"%%MatrixMarket": ("a MatrixMarket file, which is not supported", "Save the dense matrix as CSV or .npy."),
    rb"(?i)\s*<(!doctype|html|\?xml|svg)": (
        "a web page or XML, not a picture or a matrix",
        "If you downloaded it, the download may have failed.",
    ),
    rb"\x89HDF": ("an HDF5 file, which is not supported", "Save the weights as .npy, .npz or .safetensors."),
}


def read(
    argument: str, folder: Path = Path(), dump_type: WordType | None = None, stream: RandomStream | None = None
) -> Tensor:
    """Read a typed matrix, or a file, `-` or `random` with any modifiers.

    `dump_type` is the type of the words in a raw or hex dump, if neither the file nor a modifier gives one.
    `stream` decides the values of `random`.
    """
    if is_random(argument, folder):
        with about(argument):
            return random_tensor(Modifiers.parse(argument.split(":", _MAX_MODIFIERS)[1:]), stream or RandomStream())
    path, modifier_parts = _split_argument(argument, folder)
    if path is None and not is_standard_input(argument):
        if not looks_typed(argument):
            raise missing(argument, folder)
        from convcli.files import text

        return text.parse(argument, typed=True)
    with about("standard input" if path is None else argument), _open_seekable(path) as file:
        tensor = _read_file(file, path, modifier_parts, dump_type)
        return replace(tensor, array=real_array(tensor.array))


def locate(argument: str, folder: Path = Path()) -> tuple[Path | None, str | None]:
    """Return the file that an argument names and the name of the array or column in it. Either may be None."""
    path, modifier_parts = _split_argument(argument, folder)
    extension = path.suffix.lower() if path else ""
    names = []
    with suppress(ConvError, OSError):  # `read` reports the error.
        if extension in (".npz", ".safetensors"):
            # An archive is not opened here, so a lone modifier is taken for a name, whatever it looks like.
            names = modifier_parts if len(modifier_parts) == 1 else []
        elif modifier_parts and path and path.is_file():  # A pipe can be read just once.
            with path.open("rb") as file:
                names = _names_in_text(file, extension, modifier_parts)
        return path, Modifiers.parse(modifier_parts, names).name
    return path, None


def file_of(argument: str, folder: Path = Path()) -> Path | int | None:
    """Return the path or the file descriptor that an argument reads, if any."""
    path, _ = _split_argument(argument, folder)
    if path is not None:
        return path
    return STANDARD_INPUT if is_standard_input(argument) else None


def is_standard_input(argument: str) -> bool:
    return argument.partition(":")[0].strip() == "-"


def is_random(argument: str, folder: Path = Path()) -> bool:
    """Return whether an argument asks for random values. An existing file with that name wins."""
    return argument.partition(":")[0] == "random" and file_of(argument, folder) is None


def looks_typed(argument: str) -> bool:
    """Return whether an argument looks like a matrix typed on the command line, rather than a file's name."""
    has_extension = re.search(r"\.([A-Za-z]\w\w+|[hc])(:[^:]*)*$", argument)
    if has_extension and not re.search(r"\d\.[eE]\d+$", argument):  # In 1.e10, e10 is an exponent.
        return False
    return bool(re.search(r"[,;\n]|^\W*(nan|inf)$|^[^A-Za-z]*\d([^A-Za-z]|[eE]|x\d)*$|^\s*[\[({]|array\(", argument))


def picture_format_at(path: str | Path) -> str | None:
    """Return the picture format of a file, if any. Only a regular file is opened: a pipe can be read just once."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return _picture_format(file.read(_HEAD_BYTES))
    return None


def missing(argument: str, folder: Path) -> ConvError:
    """Return the error for a file that does not exist. It suggests a similar name if there is one."""
    from difflib import get_close_matches

    name = re.sub(r"(\.\w+):[^/\\]*$", r"\1", argument)  # Remove the modifiers.
    path = folder / name
    if path.is_symlink():
        return ConvError(f"{name} is a link to {os.readlink(path)}, which does not exist")
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    nearest = get_close_matches(path.name, siblings[:2000], n=1, cutoff=0.75)
    guess = f"; did you mean {Path(name).with_name(nearest[0])}?" if nearest else ""
    return ConvError(
        f"no such file: {name}{guess}",
        "Give a file, a matrix like '1,2;3,4', random values like random:4x4, or - for standard input.",
    )


class InputWatch:
    """Notices that an input file was rewritten while it was in use, which would mix old values with new ones."""

    def __init__(self) -> None:
        self._statuses: dict[Path | int, os.stat_result] = {}

    @property
    def files(self) -> list[Path | int]:
        return list(self._statuses)

    def add(self, argument: str, folder: Path = Path()) -> None:
        """Record the size and time of the argument's file. Call this before the argument is read."""
        file = file_of(argument, folder)
        if file is None:
            return
        with suppress(OSError):
            status = os.stat(file)
            if S_ISREG(status.st_mode):
                self._statuses.setdefault(file, status)

    def require_unchanged(self) -> None:
        """Raise an error if a watched file was modified.

        A file that was deleted, or replaced by renaming, does no harm: the open file stays as it was.
        """
        for file, before in self._statuses.items():
            with suppress(OSError):
                now = os.stat(file)
                changed = (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
                if changed and os.path.samestat(now, before):
                    raise changed_input("standard input" if file == STANDARD_INPUT else str(file))


def changed_input(name: str) -> ConvError:
    """Return the error for an input that was modified while it was being read."""
    return ConvError(
        f"{name} was changed while it was being read", "Wait until the file is complete, and run the command again."
    )


def _split_argument(argument: str, folder: Path) -> tuple[Path | None, list[str]]:
    """Split an argument into a file and its modifiers. A name may have colons, so the longest that exists is taken."""
    parts = argument.split(":", _MAX_MODIFIERS)
    for count in range(len(parts), 0, -1):
        name = ":".join(parts[:count])
        modifier_parts = parts[count:]
        if not name or (count == 1 and is_standard_input(name)):
            return None, modifier_parts
        path = folder / os.path.expanduser(name)
        # A folder takes no modifiers, and a folder called `3` must not hide the typed number 3.
        is_unrelated_folder = os.path.isdir(path) and (modifier_parts or re.fullmatch(_NUMBERS, name))
        if os.path.exists(path) and not is_unrelated_folder:
            return path, modifier_parts
    return None, []


@contextmanager
def _open_seekable(path: Path | None) -> Iterator[BinaryIO]:
    """Open a file, or standard input if `path` is None, in a form that can seek."""
    if path is not None and path.is_dir():
        raise ConvError("this is a folder, not a file", f"Give the files in it, such as {path / '*.png'}.")
    with open(sys.stdin.fileno() if path is None else path, "rb", closefd=path is not None) as file:
        if path is not None and path.is_file():
            yield file
            return
        from tempfile import SpooledTemporaryFile

        with SpooledTemporaryFile(2**25) as copy:  # Readers seek, and a pipe cannot.
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy  # type: ignore[misc]


def _read_file(file: BinaryIO, path: Path | None, modifier_parts: list[str], dump_type: WordType | None) -> Tensor:
    """Choose the reader for an open file, run it, and apply the modifiers."""
    extension = path.suffix.lower() if path else ""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    if not head:
        raise ConvError("it is empty")
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):  # a zip archive
        return binary.read_npz(file, modifier_parts)
    # A .safetensors file starts with the length of its JSON header, in eight bytes, and then that header.
    if head[4:10] == b'\0\0\0\0{"' or (head[4:9] == b"\0\0\0\0{" and extension == ".safetensors"):
        return binary.read_safetensors(file, path, modifier_parts)
    names = _names_in_text(file, extension, modifier_parts) if modifier_parts else []
    modifiers = Modifiers.parse(modifier_parts, names)
    if head.startswith(b"\x93NUMPY"):
        modifiers.allow_only("a .npy file")
        tensor = binary.read_npy(file)
    elif _is_raw(head, extension, modifiers, dump_type):
        tensor = binary.read_raw(file, modifiers, dump_type)
    else:
        tensor = _read_picture_or_text(file, head, extension, modifiers, dump_type)
    return modifiers.applied_to(tensor)


def _names_in_text(file: BinaryIO, extension: str, modifier_parts: list[str]) -> list[str]:
    """Return the names of a C file's arrays or of a table's columns. They win over modifiers that look the same."""
    if extension in (".npy", ".bin"):
        return []
    from convcli.files import text

    is_c = extension in _C_EXTENSIONS
    names = text.array_names(file) if is_c else text.column_names(file, extension, modifier_parts)
    file.seek(0)
    return names


def _is_raw(head: bytes, extension: str, modifiers: Modifiers, dump_type: WordType | None) -> bool:
    """Return whether to read the file as raw words. A .bin file may hold either those or text."""
    if modifiers.raw:
        if extension in _NEVER_RAW:
            raise ConvError(f"':raw' does not apply to a {extension} file", "Remove ':raw'.")
        return True
    if extension != ".bin" or modifiers.radix:
        return False
    if not (modifiers.type or dump_type):
        return not re.fullmatch(rb"[ -~\s]+", head)
    if re.fullmatch(rb"([01]{4,}\r?\n){2,}[01]*\r?", head):
        raise ConvError(
            "this .bin file looks like binary digits written as text",
            "Add :binary after its name to read the digits. Add :raw to read it as bytes.",
        )
    return True


def _read_picture_or_text(
    file: BinaryIO, head: bytes, extension: str, modifiers: Modifiers, dump_type: WordType | None
) -> Tensor:
    if picture_format := _picture_format(head):
        from convcli.pictures.reading import read_picture

        modifiers.allow_only("a picture")
        tensor = read_picture(file, picture_format)
        assert tensor.picture is not None
        is_stream = not isinstance(tensor.picture.source, str)
        if is_stream and _has_another_picture(file, tensor.picture.storage.end):
            raise ConvError(
                "it holds several pictures, one after another",
                "Put each picture in its own file, or run the command once for each picture.",
            )
        return tensor
    for signature, (description, remedy) in _UNSUPPORTED.items():
        if re.match(signature, head, re.DOTALL):
            raise ConvError(f"this is {description}", remedy)
    from convcli.files import text

    return text.read(file, extension, modifiers, dump_type)


def _picture_format(head: bytes) -> str | None:
    """Return the picture format whose signature `head` starts with, if any."""
    for format_name, signature in _PICTURE_SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return format_name
    return None


def _has_another_picture(file: BinaryIO, end: int | None) -> bool:
    """Return whether a second picture starts at offset `end`, or soon after it.

    Bytes further on can look like a signature by chance, so a picture there counts only if it can be decoded.
    """
    from convcli.pictures.reading import read_picture

    if end is None:
        return False
    file.seek(end)
    nearby = file.read(_NEXT_PICTURE_WITHIN)
    if _picture_format(nearby):
        return True
    for format_name, signature in _PICTURE_SIGNATURES.items():
        if start := re.search(signature, nearby, re.DOTALL):
            file.seek(end + start.start())
            with suppress(ConvError):
                read_picture(io.BytesIO(file.read()), format_name)
                return True
    return False

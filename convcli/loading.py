"""From an argument to a tensor. The words after a file's name, its contents and its ending decide how it is read."""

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
from convcli.files.modifiers import Declaration
from convcli.files.tensor import Tensor
from convcli.layers.dtypes import real_array

_HEAD_BYTES = 512
_NEXT_PICTURE_WITHIN = 2**18
_MOST_WORDS = 64
_C_ENDINGS = (".h", ".c", ".hpp", ".cc", ".cpp", ".inc", ".ino")
_NEVER_RAW = (*_C_ENDINGS, ".csv", ".tsv", ".json", ".coe", ".mif", ".png", ".jpg", ".jpeg", ".tif", ".tiff")
_NUMBERS = r"-?[\d.]*\d([,;/]-?[\d.]*\d)*"
_PICTURES = {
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
_UNSUPPORTED = {
    rb"....TFL3": ("a model, not an array", "Give it to run or shape as their model."),
    rb"\x80[\x02-\x05]": ("a pickle, and loading one could run code", "Save the array with numpy.save."),
    rb"MATLAB \d": ("a binary MATLAB file, which is not supported", "Save the matrix with writematrix."),
    rb"%%MatrixMarket": ("a MatrixMarket file, which is not supported", "Save the dense matrix as CSV or .npy."),
    rb"(?i)\s*<(!doctype|html|\?xml|svg)": ("a web page or XML, not a picture or a matrix", "Did a download fail?"),
    rb"\x89HDF": ("an HDF5 file, which is not supported", "Save the weights as .npy, .npz or .safetensors."),
}


def read(argument: str, folder: Path = Path(), dump_type: WordType | None = None) -> Tensor:
    """A file or `-` with any words after it, or a typed matrix. `dump_type` is for a dump that is given no type."""
    path, words = _split(argument, folder)
    if path is None and not is_standard_input(argument):
        if not looks_typed(argument):
            raise missing(argument, folder)
        from convcli.files import text

        return text.parse(argument, typed=True)
    with about("standard input" if path is None else argument), _opened(path) as file:
        tensor = _read_file(file, path, words, dump_type)
        return replace(tensor, array=real_array(tensor.array))


def locate(argument: str, folder: Path = Path()) -> tuple[Path | None, str | None]:
    """The file that an argument names, if any, and the array's name within it."""
    path, words = _split(argument, folder)
    if path is None:
        return None, None
    # The file is not opened here, so a lone word after an archive is taken for a name, whatever it looks like.
    names = words if len(words) == 1 and path.suffix.lower() in (".npz", ".safetensors") else []
    with suppress(ConvError):  # `read` reports it.
        return path, Declaration.of(words, names).name
    return path, None


def is_standard_input(argument: str) -> bool:
    return argument.partition(":")[0].strip() == "-"


def _split(argument: str, folder: Path) -> tuple[Path | None, list[str]]:
    """The longest start of the argument that is a file, and the words after it."""
    parts = argument.split(":", _MOST_WORDS)
    for count in range(len(parts), 0, -1):
        name, words = ":".join(parts[:count]), parts[count:]
        if not name or (count == 1 and is_standard_input(name)):
            return None, words
        path = folder / os.path.expanduser(name)
        if os.path.exists(path) and not (os.path.isdir(path) and (words or re.fullmatch(_NUMBERS, name))):
            return path, words
    return None, []


def picture_format_at(path: str | Path) -> str | None:
    """Only a regular file is looked into: a pipe can be read just once."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return _picture_format(file.read(_HEAD_BYTES))
    return None


def _picture_format(head: bytes) -> str | None:
    return next((name for name, signature in _PICTURES.items() if re.match(signature, head, re.DOTALL)), None)


def looks_typed(argument: str) -> bool:
    if re.search(r"\.([A-Za-z]\w\w+|[hc])(:[^:]*)*$", argument) and not re.search(r"\d\.[eE]\d+$", argument):
        return False
    return bool(re.search(r"[,;\n]|^\W*(nan|inf)$|^[^A-Za-z]*\d([^A-Za-z]|[eE]|x\d)*$|^\s*[\[({]|array\(", argument))


def missing(argument: str, folder: Path) -> ConvError:
    from difflib import get_close_matches

    argument = re.sub(r"(\.\w+):[^/\\]*$", r"\1", argument)  # without the words
    path = folder / argument
    if path.is_symlink():
        return ConvError(f"{argument} is a link to {os.readlink(path)}, which is not there")
    names = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    nearest = get_close_matches(path.name, names[:2000], n=1, cutoff=0.75)
    guess = f"; did you mean {Path(argument).with_name(nearest[0])}?" if nearest else ""
    return ConvError(
        f"no such file: {argument}{guess}", "Give a file, - for standard input, or a matrix like '1,2;3,4'."
    )


@contextmanager
def _opened(path: Path | None) -> Iterator[BinaryIO]:
    if path is not None and path.is_dir():
        raise ConvError("this is a folder", f"Name the files in it, such as {path / '*.png'}.")
    with open(sys.stdin.fileno() if path is None else path, "rb", closefd=path is not None) as file:
        if path is not None and path.is_file():
            yield file
            return
        from tempfile import SpooledTemporaryFile

        with SpooledTemporaryFile(2**25) as copy:  # Readers seek, and a pipe cannot.
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy  # type: ignore[misc]


def _read_file(file: BinaryIO, path: Path | None, words: list[str], dump_type: WordType | None) -> Tensor:
    suffix = path.suffix.lower() if path else ""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    if not head:
        raise ConvError("there is nothing in it")
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return binary.read_npz(file, words)
    if head[4:10] == b'\0\0\0\0{"' or (head[4:9] == b"\0\0\0\0{" and suffix == ".safetensors"):
        return binary.read_safetensors(file, path, words)
    declared = Declaration.of(words, _c_names(file) if words and suffix in _C_ENDINGS else ())
    if head.startswith(b"\x93NUMPY"):
        declared.allow("a .npy file")
        return declared.applied_to(binary.read_npy(file))
    if _is_raw(head, suffix, declared, dump_type):
        return declared.applied_to(binary.read_raw(file, declared, dump_type))
    return declared.applied_to(_read_picture_or_text(file, head, suffix, declared, dump_type))


def _c_names(file: BinaryIO) -> list[str]:
    from convcli.files import text

    names = text.array_names(file)
    file.seek(0)
    return names


def _is_raw(head: bytes, suffix: str, declared: Declaration, dump_type: WordType | None) -> bool:
    if declared.raw:
        if suffix in _NEVER_RAW:
            raise ConvError(f"':raw' does not apply to a {suffix} file", "Leave it out.")
        return True
    if suffix != ".bin" or declared.radix:
        return False
    if not (declared.type or dump_type):
        return not re.fullmatch(rb"[ -~\s]+", head)
    if re.fullmatch(rb"([01]{4,}\r?\n){2,}[01]*\r?", head):
        raise ConvError("this .bin file looks like binary digits written as text", "Add :binary, or :raw for bytes.")
    return True


def _read_picture_or_text(
    file: BinaryIO, head: bytes, suffix: str, declared: Declaration, dump_type: WordType | None
) -> Tensor:
    if name := _picture_format(head):
        from convcli.pictures.reading import read_picture

        declared.allow("a picture")
        tensor = read_picture(file, name)
        assert tensor.picture is not None
        is_stream = not isinstance(tensor.picture.source, str)
        if is_stream and _has_another_picture(file, tensor.picture.storage.end):
            raise ConvError(
                "it holds several pictures, one after another", "Give each as a file, or run the command once for each."
            )
        return tensor
    for signature, (what, remedy) in _UNSUPPORTED.items():
        if re.match(signature, head, re.DOTALL):
            raise ConvError(f"this is {what}", remedy)
    from convcli.files import text

    return text.read(file, suffix, declared, dump_type)


def _has_another_picture(file: BinaryIO, end: int | None) -> bool:
    """Whether a picture starts at `end`, or soon after it. Bytes can look like a start by chance, so it must decode."""
    from convcli.pictures.reading import read_picture

    if end is None:
        return False
    file.seek(end)
    nearby = file.read(_NEXT_PICTURE_WITHIN)
    if _picture_format(nearby):
        return True
    for name, signature in _PICTURES.items():
        if start := re.search(signature, nearby, re.DOTALL):
            file.seek(end + start.start())
            with suppress(ConvError):
                read_picture(io.BytesIO(file.read()), name)
                return True
    return False


# Noticing that an input was rewritten while it was in use, which would mix old values with new ones.


STANDARD_INPUT = 0


def file_of(argument: str, folder: Path = Path()) -> Path | int | None:
    """The path or the descriptor that an argument reads, if any."""
    return locate(argument, folder)[0] or (STANDARD_INPUT if is_standard_input(argument) else None)


class Watch:
    def __init__(self) -> None:
        self._seen: dict[Path | int, os.stat_result] = {}

    @property
    def files(self) -> list[Path | int]:
        return list(self._seen)

    def add(self, argument: str, folder: Path = Path()) -> None:
        """Call this before the argument is read."""
        if (file := file_of(argument, folder)) is not None:
            with suppress(OSError):
                if S_ISREG((status := os.stat(file)).st_mode):
                    self._seen.setdefault(file, status)

    def require_unchanged(self) -> None:
        """A file that was deleted, or replaced by renaming, is no harm: what is open stays as it was."""
        for file, before in self._seen.items():
            with suppress(OSError):
                now = os.stat(file)
                changed = (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
                if changed and os.path.samestat(now, before):
                    raise changed_input("standard input" if file == STANDARD_INPUT else str(file))


def changed_input(name: str) -> ConvError:
    return ConvError(f"{name} was changed while it was being read", "Run the command again once it is complete.")

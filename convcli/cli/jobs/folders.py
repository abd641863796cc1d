"""The pictures in a folder's tree, and their places in a mirror of it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from convcli.cli.jobs.targets import has_namesake, name_for
from convcli.errors import ConvError
from convcli.formats import reading
from convcli.formats.writing import is_picture_ending


class Mirror:
    """One folder's tree goes straight into `out`. Among several inputs, each folder keeps its name."""

    def __init__(self, arguments: Sequence[str], out: Path, wanted_format: str | None) -> None:
        self.passed_over: list[Path] = []
        self.unreadable: list[OSError] = []
        self._out = os.path.realpath(out)
        found: list[tuple[str, Path]] = []
        for argument in arguments:
            if len(arguments) == 1 and os.path.isdir(argument):
                found += self._pictures_in(argument, out)
            elif os.path.isdir(argument):
                if os.path.realpath(argument) != self._out:
                    found += self._pictures_in(argument, out / os.path.basename(os.path.abspath(argument)))
            elif len(arguments) > 1 and os.path.isfile(argument) and not is_picture(argument):
                self.passed_over.append(Path(argument))  # A shell's * takes them along.
            else:
                found.append((argument, out))
        self.pairs = [(source, folder / name_for(source, wanted_format, keeps_apart=True)) for source, folder in found]
        """Each input, with its output."""

    def _pictures_in(self, top: str, out: Path) -> Iterator[tuple[str, Path]]:
        """Hidden files, links to folders and the output's own folder are left out."""
        for folder, folders, names in os.walk(top, onerror=self.unreadable.append):
            inside = [Path(folder, name) for name in sorted(folders) if not name.startswith(".")]
            self.passed_over += [each for each in inside if each.is_symlink()]
            folders[:] = [each.name for each in inside if os.path.realpath(each) != self._out]
            for name in sorted(name for name in names if not name.startswith(".")):
                path = os.path.join(folder, name)
                if is_picture(path) and (os.path.isfile(path) or not os.path.exists(path)):
                    yield path, out / os.path.relpath(folder, top)
                else:
                    self.passed_over.append(Path(path))


def is_picture(path: str) -> bool:
    """By the ending, if there is one: a damaged picture must be reported, and a camera's raw file looks like a TIFF."""
    if ending := os.path.splitext(path)[1]:
        return is_picture_ending(ending)
    return reading.picture_format_at(path) is not None


def is_up_to_date(source: str, target: Path) -> bool:
    if not (os.path.isfile(source) and target.is_file()):
        return False
    if os.path.samefile(source, target):
        raise ConvError(f"{target} replaces its input, so its date cannot tell if it is done", "Write another folder.")
    status = os.stat(source)
    # Before this picture came, with an old date, its namesake may have been written to the same output.
    changed = max(status.st_mtime_ns, status.st_ctime_ns) if has_namesake(Path(source)) else status.st_mtime_ns
    return target.stat().st_mtime_ns >= changed

"""The pictures in a folder's tree, and their places in a mirror of it."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from convcli.cli.jobs.targets import name_for
from convcli.errors import ConvError
from convcli.formats import reading
from convcli.formats.writing import is_picture_ending


class Mirror:
    """One folder's tree goes straight into `out`. Among several inputs, each folder keeps its name."""

    def __init__(self, arguments: Sequence[str], out: Path, wanted_format: str | None) -> None:
        self.passed_over: list[Path] = []
        self.unreadable: list[OSError] = []
        self._source_folders: dict[Path, str] = {}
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

    def folders_for(self, targets: Iterable[Path]) -> dict[Path, int]:
        """The folders that these outputs need, outer ones first, each with the permissions that it may have."""
        needed = {target.parent for target in targets}
        needed |= {parent for folder in needed for parent in folder.parents if parent in self._source_folders}
        modes = dict.fromkeys(sorted(needed), 0o777)
        for folder in modes.keys() & self._source_folders.keys():
            modes[folder] = allowed_mode(self._source_folders[folder], folder)
        return modes

    def _pictures_in(self, top: str, out: Path) -> Iterator[tuple[str, Path]]:
        """Hidden files, links to folders and the output's own folder are left out."""
        for folder, folders, names in os.walk(top, onerror=self.unreadable.append):
            self._source_folders[out / os.path.relpath(folder, top)] = folder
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
    # A picture that was copied or moved here may keep an old date, but the time of its last change of status is new.
    statuses = os.stat(source), os.lstat(source)
    changed = max(statuses[0].st_mtime_ns, *(status.st_ctime_ns for status in statuses))
    return target.stat().st_mtime_ns >= changed


def allowed_mode(source: str | Path | int, target: Path) -> int:
    """The permissions that `target` may have, so that it is open to nobody who cannot read its source.

    A private folder hides all that it holds. That is left to the folder if the target is in it too.
    """
    status = os.stat(source)
    is_folder = stat.S_ISDIR(status.st_mode)
    if not (is_folder or stat.S_ISREG(status.st_mode)):  # such as a pipe
        return 0o777
    mode = stat.S_IMODE(status.st_mode) & 0o777 | (0o700 if is_folder else 0o600)
    if not isinstance(source, int):
        around_source, around_target = (set(Path(os.path.realpath(path)).parents) for path in (source, target))
        for folder in around_source - around_target:
            for may_enter, permissions in ((stat.S_IXGRP, stat.S_IRWXG), (stat.S_IXOTH, stat.S_IRWXO)):
                if not folder.stat().st_mode & may_enter:
                    mode &= ~permissions
    return mode

"""`filter`: `run` with a picture editor's defaults, over files and folders."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from convcli import loading
from convcli.cli.flags import as_typed
from convcli.cli.jobs import results, targets
from convcli.cli.jobs.batch import Job, Report, Work, shape_facts
from convcli.cli.jobs.targets import name_for
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options import InputOptions, OutputOptions
from convcli.display import summary
from convcli.display.document import Section
from convcli.display.terminal import show_json
from convcli.errors import ConvError
from convcli.files.outbox import Outbox, remove_leftovers
from convcli.files.tensor import Tensor
from convcli.files.writing import PICTURE_FORMATS, Destination, format_of, is_picture_extension
from convcli.loading import InputWatch, file_of
from convcli.network.binding import bind
from convcli.notation import counted


class FilterJob(Job):
    def __init__(self, lines: list[LayerLine], reading: InputOptions, writing: OutputOptions, resumes: bool) -> None:
        super().__init__(reading, writing)
        self.descriptions = self.builder.descriptions(lines, numbered=False)
        self.style, self.resumes = self.style._replace(is_editor=True), resumes
        self._up_to_date = 0
        self._mirror: Mirror | None = None

    def work(self, arguments: Sequence[str]) -> list[Work]:
        has_folder, name = any(map(os.path.isdir, arguments)), self.options.output or ""
        self.is_batch = self.is_terse = has_folder or len(arguments) > 1
        out = targets.output_folder(self.options)
        if out is None and has_folder:
            if name in ("", "-") or format_of(Path(name).suffix) or os.path.exists(name):
                raise ConvError(f"a folder's pictures cannot all go to {name}", "Give a folder, such as -o out/.")
            out = Path(name)
        if out is None:
            (destination,) = targets.destinations(arguments, self.options, usual_format="png")
            return self._still_to_do([(arguments[0], destination)])
        self._mirror = mirror = Mirror(arguments, out, self.options.format)
        for error in mirror.unreadable:
            self.fail(error.filename, ConvError(f"{error.filename}: {error.strerror}"))
        if not mirror.pairs:
            raise ConvError(f"there are no pictures in {', '.join(arguments[:3])}")
        return self._still_to_do([(source, Destination.of(target, None)) for source, target in mirror.pairs])

    def folders(self, work: list[Work]) -> dict[Path, int]:
        targets = (destination.path for _, destination in work if destination and destination.path)
        return self._mirror.folders_for(targets) if self._mirror else {}

    def read(self, argument: str) -> tuple[Tensor, InputWatch]:
        if os.path.isfile(argument) and os.path.getsize(argument) and not loading.picture_format_at(argument):
            raise ConvError(
                f"{argument} is not a picture in a format that can be read", "If it is a tensor or a matrix, use conv."
            )
        return super().read(argument)

    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        assert destination is not None
        if tensor.picture is None:
            raise ConvError("the input is not a picture", "conv takes tensors and text.")
        destination = self._in_own_format(destination, tensor)
        if destination.path and (source := file_of(name)) is not None:
            outbox.allowed_mode = allowed_mode(source, destination.path)
        network = bind(self.input_of(tensor), self.descriptions)
        forward, written = results.produce(network, tensor.picture, outbox, destination, self.style, keep=False)
        facts = shape_facts(network) | {"output_file": destination.name} | dict(written)
        if self.is_terse:
            remarks = "".join(f"; dropped {text}" for label, text in written if label == "dropped")
            return Report(facts, [Section(verbatim=[f"{name} -> {destination.name}{remarks}"])])
        lines = [
            *self.input_lines(name, network, tensor, has_layout=False),
            *summary.layer_facts(network, forward),
            *summary.output_facts(network, destination, verbose=False),
            *written,
        ]
        return Report(facts, [Section(facts=lines)])

    def fail(self, name: str, error: ConvError) -> None:
        super().fail(name, error)
        if self.options.json:
            show_json({"input": as_typed(name), "error": error.message}, self.stream)

    def tally(self) -> str:
        parts = [f"{counted(self.done, 'picture')} written"]
        parts += [
            f"{count:,} {what}" for what, count in (("up to date", self._up_to_date), ("failed", self.failed)) if count
        ]
        if self._mirror and self._mirror.passed_over:
            endings = Counter(path.suffix.lower() or path.name for path in self._mirror.passed_over)
            common = ", ".join(ending for ending, _ in endings.most_common(5))
            parts.append(f"{len(self._mirror.passed_over):,} passed over ({common})")
        return ", ".join(parts)

    def _still_to_do(self, work: list[Work]) -> list[Work]:
        if not self.resumes:
            return work
        left: list[Work] = []
        for source, destination in work:
            if destination and destination.path and is_up_to_date(source, destination.path):
                self._up_to_date += 1
                if self.options.json:
                    show_json({"input": source, "output_file": destination.name, "skipped": True}, self.stream)
            else:
                left.append((source, destination))
        self.is_batch = self.is_batch or not left
        remove_leftovers([each.path for _, each in left if each and each.path])
        return left

    def _in_own_format(self, destination: Destination, tensor: Tensor) -> Destination:
        """A stream has no ending to name a format, and the input's is not known until it is read."""
        is_open = self.options.format is None and not (destination.path and format_of(destination.path.suffix))
        return (
            destination._replace(format=tensor.format) if is_open and tensor.format in PICTURE_FORMATS else destination
        )


# The pictures in a folder's tree, and their places in a mirror of it.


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
        return is_picture_extension(ending)
    return loading.picture_format_at(path) is not None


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

"""The job of `filter`, which applies kernels to pictures and folders with a picture editor's defaults."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from convcli import loading
from convcli.cli.flags import as_typed
from convcli.cli.jobs import outputs
from convcli.cli.jobs.job import Job, Report, Task, shape_facts
from convcli.cli.jobs.outputs import output_name
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options import InputOptions, OutputOptions
from convcli.display import summary
from convcli.display.document import Section
from convcli.display.terminal import show_json
from convcli.errors import ConvError
from convcli.files.outbox import Outbox, allocate_anywhere, remove_leftovers
from convcli.files.tensor import Tensor
from convcli.files.writing import PICTURE_FORMATS, Destination, format_of, is_picture_extension
from convcli.loading import InputWatch, file_of
from convcli.network.binding import bind
from convcli.network.run import Run
from convcli.notation import counted


class FilterJob(Job):
    is_editor = True

    def __init__(
        self, lines: list[LayerLine], input_options: InputOptions, output_options: OutputOptions, skip_existing: bool
    ) -> None:
        super().__init__(input_options, output_options)
        self.descriptions = [
            # This is where SciPy's median_filter puts a window of an even size.
            description.replace(pad="same-lower") if description.mode == "median" else description
            for description in self.builder.descriptions(lines, numbered=False)
        ]
        self.skip_existing = skip_existing
        self._up_to_date = 0
        self._mirror: Mirror | None = None

    def tasks(self, arguments: Sequence[str]) -> list[Task]:
        options = self.output_options
        has_folder = any(os.path.isdir(argument) for argument in arguments)
        self.is_batch = self.is_terse = has_folder or len(arguments) > 1
        out_folder = outputs.output_folder(options)
        if out_folder is None and has_folder:  # -o may name a new folder without a slash.
            name = options.output or ""
            if name in ("", "-") or format_of(Path(name).suffix) or os.path.exists(name):
                raise ConvError(
                    f"the input is a folder, so the output must be a folder too, not {name}",
                    "Give a folder, such as -o out/.",
                )
            out_folder = Path(name)
        if out_folder is None:
            (destination,) = outputs.destinations(arguments, options, default_format="png")
            return self._still_to_do([(arguments[0], destination)])
        self._mirror = mirror = Mirror(arguments, out_folder, options.format)
        for error in mirror.unreadable:
            self.fail(error.filename, ConvError(f"{error.filename}: {error.strerror}"))
        if not mirror.pairs:
            raise ConvError(f"there are no pictures in {', '.join(arguments[:3])}")
        return self._still_to_do([(source, Destination.of(target, None)) for source, target in mirror.pairs])

    def folders(self, tasks: list[Task]) -> dict[Path, int]:
        return self._mirror.folders_for(_output_paths(tasks)) if self._mirror else {}

    def read(self, argument: str, number: int) -> tuple[Tensor, InputWatch]:
        if os.path.isfile(argument) and os.path.getsize(argument) and not loading.picture_format_at(argument):
            raise ConvError(
                f"{argument} is not a picture in a format that convcli can read",
                "If it holds a tensor or a matrix, use conv.",
            )
        return super().read(argument, number)

    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        assert destination is not None
        if tensor.picture is None:
            raise ConvError("the input is not a picture", "For a tensor or a matrix, use conv.")
        destination = self._with_input_format(destination, tensor)
        source = file_of(name)
        if destination.path and source is not None:
            outbox.allowed_mode = _allowed_mode(source, destination.path)
        network = bind(self.input_of(tensor), self.descriptions)
        run = Run(network, allocate=allocate_anywhere)
        result_lines = outputs.write_result(run, tensor.picture, outbox, destination, self.style)
        facts = shape_facts(network) | {"output_file": destination.name} | dict(result_lines)
        if self.is_terse:
            remarks = "".join(f"; dropped {text}" for label, text in result_lines if label == "dropped")
            return Report(facts, [Section(verbatim=[f"{name} -> {destination.name}{remarks}"])])
        lines = [
            *self.input_lines(name, network, tensor, has_layout=False),
            *summary.layer_facts(network, run.forward),
            *summary.output_facts(network, destination, verbose=False),
            *result_lines,
        ]
        return Report(facts, [Section(facts=lines)])

    def fail(self, name: str, error: ConvError) -> None:
        super().fail(name, error)
        if self.output_options.json:
            show_json({"input": as_typed(name), "error": error.message}, self.stream)

    def tally(self) -> str:
        parts = [f"{counted(self.done, 'picture')} written"]
        if self._up_to_date:
            parts.append(f"{self._up_to_date:,} up to date")
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self._mirror and self._mirror.skipped:
            extensions = Counter(path.suffix.lower() or path.name for path in self._mirror.skipped)
            most_common = ", ".join(extension for extension, _ in extensions.most_common(5))
            parts.append(f"{len(self._mirror.skipped):,} skipped ({most_common})")
        return ", ".join(parts)

    def _still_to_do(self, tasks: list[Task]) -> list[Task]:
        """With --skip-existing, leave out the tasks whose outputs are up to date."""
        if not self.skip_existing:
            return tasks
        remaining: list[Task] = []
        for source, destination in tasks:
            if destination and destination.path and _is_up_to_date(source, destination.path):
                self._up_to_date += 1
                if self.output_options.json:
                    show_json({"input": source, "output_file": destination.name, "skipped": True}, self.stream)
            else:
                remaining.append((source, destination))
        if not remaining:
            self.is_batch = True  # The tally then says why nothing was written.
        remove_leftovers(_output_paths(remaining))
        return remaining

    def _with_input_format(self, destination: Destination, tensor: Tensor) -> Destination:
        """Give the input's format to an output that names none, such as a stream. It is known only after reading."""
        has_extension = destination.path and format_of(destination.path.suffix)
        if self.output_options.format is None and not has_extension and tensor.format in PICTURE_FORMATS:
            return destination._replace(format=tensor.format)
        return destination


class Mirror:
    """The pictures among the inputs and in their folders, and their places in a copy of that tree under `out_folder`.

    The tree of a single folder goes straight into `out_folder`. Among several inputs, each folder keeps its name.
    """

    def __init__(self, arguments: Sequence[str], out_folder: Path, format_name: str | None) -> None:
        self.skipped: list[Path] = []
        self.unreadable: list[OSError] = []
        self._source_folders: dict[Path, str] = {}
        self._real_out_folder = os.path.realpath(out_folder)
        pictures: list[tuple[str, Path]] = []
        for argument in arguments:
            if len(arguments) == 1 and os.path.isdir(argument):
                pictures += self._pictures_in(argument, out_folder)
            elif os.path.isdir(argument):
                if os.path.realpath(argument) != self._real_out_folder:
                    pictures += self._pictures_in(argument, out_folder / os.path.basename(os.path.abspath(argument)))
            elif len(arguments) > 1 and os.path.isfile(argument) and not _is_picture(argument):
                self.skipped.append(Path(argument))  # A shell's * brings such files along.
            else:
                pictures.append((argument, out_folder))
        self.pairs = [
            (source, folder / output_name(source, format_name, avoids_clashes=True)) for source, folder in pictures
        ]
        """Each input, with its output."""

    def folders_for(self, targets: Iterable[Path]) -> dict[Path, int]:
        """Return the folders that these outputs need, outer ones first, each with the permissions that it may have."""
        needed = {target.parent for target in targets}
        needed |= {parent for folder in needed for parent in folder.parents if parent in self._source_folders}
        modes = dict.fromkeys(sorted(needed), 0o777)
        for folder in modes.keys() & self._source_folders.keys():
            modes[folder] = _allowed_mode(self._source_folders[folder], folder)
        return modes

    def _pictures_in(self, top: str, out_folder: Path) -> Iterator[tuple[str, Path]]:
        """Yield each picture under `top`, with the folder for its output.

        Hidden files, links to folders and the output's own folder are left out.
        """
        for folder, subfolder_names, file_names in os.walk(top, onerror=self.unreadable.append):
            mirrored = out_folder / os.path.relpath(folder, top)
            self._source_folders[mirrored] = folder
            subfolders = [Path(folder, name) for name in sorted(subfolder_names) if not name.startswith(".")]
            self.skipped += [path for path in subfolders if path.is_symlink()]
            # os.walk enters only the folders that stay in this list.
            subfolder_names[:] = [path.name for path in subfolders if os.path.realpath(path) != self._real_out_folder]
            for name in sorted(name for name in file_names if not name.startswith(".")):
                path = os.path.join(folder, name)
                if _is_picture(path) and (os.path.isfile(path) or not os.path.exists(path)):
                    yield path, mirrored
                else:
                    self.skipped.append(Path(path))


def _output_paths(tasks: list[Task]) -> list[Path]:
    return [destination.path for _, destination in tasks if destination and destination.path]


def _is_picture(path: str) -> bool:
    """Tell whether a file is a picture, by its extension if it has one.

    The contents would mislead: a damaged picture must be reported, and a camera's raw file looks like a TIFF.
    """
    if extension := os.path.splitext(path)[1]:
        return is_picture_extension(extension)
    return loading.picture_format_at(path) is not None


def _is_up_to_date(source: str, target: Path) -> bool:
    if not (os.path.isfile(source) and target.is_file()):
        return False
    if os.path.samefile(source, target):
        raise ConvError(
            f"--skip-existing cannot tell if {target} is done, because it is both the input and the output",
            "Save the results in another folder.",
        )
    # A picture that was copied or moved here may keep an old date, but the time of its last change of status is new.
    status = os.stat(source)
    changed_ns = max(status.st_mtime_ns, status.st_ctime_ns, os.lstat(source).st_ctime_ns)
    return target.stat().st_mtime_ns >= changed_ns


def _allowed_mode(source: str | Path | int, target: Path) -> int:
    """Return the permissions that `target` may have, so that only those who can read its source can read it.

    A private folder hides all that it holds. That is left to the folder if the target is in it too.
    """
    status = os.stat(source)
    is_folder = stat.S_ISDIR(status.st_mode)
    if not (is_folder or stat.S_ISREG(status.st_mode)):  # It may be a pipe.
        return 0o777
    mode = stat.S_IMODE(status.st_mode) & 0o777 | (0o700 if is_folder else 0o600)
    if not isinstance(source, int):
        around_source = set(Path(os.path.realpath(source)).parents)
        around_target = set(Path(os.path.realpath(target)).parents)
        for folder in around_source - around_target:
            for may_enter, permissions in ((stat.S_IXGRP, stat.S_IRWXG), (stat.S_IXOTH, stat.S_IRWXO)):
                if not folder.stat().st_mode & may_enter:
                    mode &= ~permissions
    return mode

"""`filter`: `run` with a picture editor's defaults, over files and folders."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from convcli.binding import bind
from convcli.cli.flags import as_typed
from convcli.cli.jobs import results, targets
from convcli.cli.jobs.batch import Job, Report, Work, shape_facts
from convcli.cli.jobs.folders import Mirror, allowed_mode, is_up_to_date
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options.files import InputOptions, OutputOptions
from convcli.display import summary
from convcli.display.document import Section
from convcli.display.terminal import show_json
from convcli.errors import ConvError
from convcli.formats import reading
from convcli.formats.outbox import Outbox, remove_leftovers
from convcli.formats.tensor import Tensor
from convcli.formats.watch import Watch, file_of
from convcli.formats.writing import PICTURE_FORMATS, Destination, format_of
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

    def read(self, argument: str) -> tuple[Tensor, Watch]:
        if os.path.isfile(argument) and os.path.getsize(argument) and not reading.picture_format_at(argument):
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

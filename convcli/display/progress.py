"""A progress bar on standard error, for a terminal only and once the wait is long enough to notice."""

import sys
import time
from typing import Any

_PATIENCE_SECONDS = 0.5


class ProgressBar:
    def __init__(self, label: str, wanted: bool) -> None:
        self._label, self._wanted = label, wanted and sys.stderr.isatty()
        self._next_drawing = time.monotonic() + _PATIENCE_SECONDS
        self._bar: Any = None

    def update(self, done: int, total: int) -> None:
        if not self._wanted or time.monotonic() < self._next_drawing:
            return
        self._next_drawing = time.monotonic() + 0.1
        if self._bar is None:
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task(self._label)
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        self._bar.start()
        self._bar.refresh()

    def clear(self) -> None:
        """Make way for other output. The next update brings the bar back."""
        if self._bar is not None and self._bar.live.is_started:
            self._bar.stop()
            self._next_drawing = 0

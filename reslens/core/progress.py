"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from reslens.core.escaping import visible
from reslens.core.terminal import note

_LINE_SECONDS = 10


class Progress:
    """How a workflow tells what it is doing. This one shows nothing."""

    def stage(self, text: str) -> None:
        """A step whose length is not known."""

    def count(self, done: int, total: int, replicas: int, unit: str = "examples") -> None:
        """How much is stored so far."""

    def tell(self, text: str) -> None:
        """A line that stays."""


class _Rated(Progress):
    """The rate counts from the first ready replica, and leaves out what was resumed."""

    _start: tuple[float, int] | None = None

    def stage(self, text: str) -> None:
        self._start = None

    def tell(self, text: str) -> None:
        note(text)

    def _words(self, done: int, total: int, replicas: int, unit: str) -> str:
        now = time.monotonic()
        since, first = self._start = self._start or (now, done)
        parts = [f"{done:,}/{total:,} {unit}"]
        if done > first:
            rate = (done - first) / (now - since)
            parts += [f"{rate:,.1f}/s", f"{timedelta(seconds=round((total - done) / rate))} left"]
        if replicas:
            parts.append(f"{replicas} replica{'s' * (replicas > 1)}")
        return ", ".join(parts)


class _Lines(_Rated):
    _printed = 0.0

    def stage(self, text: str) -> None:
        super().stage(text)
        note(text)

    def count(self, done: int, total: int, replicas: int, unit: str = "examples") -> None:
        due = (
            self._start is None or done == total or time.monotonic() > self._printed + _LINE_SECONDS
        )
        words = self._words(done, total, replicas, unit)
        if due:
            self._printed = time.monotonic()
            note(words)


class _Bar(_Rated):
    def __init__(self, display: Any) -> None:
        self._display = display
        self._task = display.add_task("", total=None)

    def stage(self, text: str) -> None:
        super().stage(text)
        self._display.remove_task(self._task)
        self._task = self._display.add_task(visible(text), total=None)

    def count(self, done: int, total: int, replicas: int, unit: str = "examples") -> None:
        words = self._words(done, total, replicas, unit)
        self._display.update(self._task, description=words, completed=done, total=total)


@contextmanager
def showing_progress(wanted: bool = True) -> Iterator[Progress]:
    if not wanted or not sys.stderr.isatty():
        yield _Lines() if wanted else Progress()
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(bar_width=24),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        transient=True,
        redirect_stdout=False,
    ) as display:
        yield _Bar(display)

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

    def count(self, done: int, total: int, unit: str = "examples") -> None:
        """How much is stored so far."""

    def replicas(self, ready: int, hosts: int) -> None:
        """How many are at work now. `hosts` is 0 outside a cluster."""

    def tell(self, text: str) -> None:
        """A line that stays."""


class _Rated(Progress):
    """The rate counts from the first ready replica, and leaves out what was resumed."""

    _start: tuple[float, int] | None = None
    _replicas: int | None = None  # None where the work takes none
    _hosts = 0

    def stage(self, text: str) -> None:
        self._start, self._replicas, self._hosts = None, None, 0

    def replicas(self, ready: int, hosts: int) -> None:
        self._replicas, self._hosts = ready, hosts

    def tell(self, text: str) -> None:
        note(text)

    def count(self, done: int, total: int, unit: str = "examples") -> None:
        if self._replicas == 0 and self._start is None and done < total:
            return  # the model is still loading
        now = time.monotonic()
        since, first = self._start = self._start or (now, done)
        parts = [f"{done:,}/{total:,} {unit}"]
        if self._replicas == 0 and done < total:
            parts.append("no replica")
        elif done > first:
            rate = (done - first) / (now - since)
            parts += [f"{rate:,.1f}/s", f"{timedelta(seconds=round((total - done) / rate))} left"]
        if self._replicas:
            where = f" on {self._hosts} host{'s' * (self._hosts > 1)}" if self._hosts else ""
            parts.append(f"{self._replicas} replica{'s' * (self._replicas > 1)}{where}")
        self._show(", ".join(parts), done, total)

    def _show(self, words: str, done: int, total: int) -> None:
        raise NotImplementedError


class _Lines(_Rated):
    _due = 0.0
    _hosts_shown = 0

    def stage(self, text: str) -> None:
        super().stage(text)
        self._due = 0.0
        note(text)

    def _show(self, words: str, done: int, total: int) -> None:
        if done == total or self._hosts != self._hosts_shown or time.monotonic() > self._due:
            self._due, self._hosts_shown = time.monotonic() + _LINE_SECONDS, self._hosts
            note(words)


class _Bar(_Rated):
    def __init__(self, display: Any) -> None:
        self._display = display
        self._task = display.add_task("", total=None)

    def stage(self, text: str) -> None:
        super().stage(text)
        self._display.remove_task(self._task)
        self._task = self._display.add_task(visible(text), total=None)

    def _show(self, words: str, done: int, total: int) -> None:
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

"""A run's settings, as `runs.settings` stores them."""

from collections.abc import Iterator, Mapping
from typing import Any

from reslens.core.options import Settings, names_of


class RunSettings(Settings, Mapping[str, Any]):
    """All that decides a run's numbers, beside its model and data.

    Read a setting as an attribute, which has its default where the run did not record it. As a
    mapping this holds only what was recorded, for storing, listing and comparing. An option that
    names a file, such as `grader`, has a hash of the file here.
    """

    recorded: Mapping[str, Any]

    dtype: str | None = None
    method: str | None = None  # None where the other settings imply it
    limit: int | None = None
    lens: str | None = None
    lens_name: str | None = None
    shots: int = 0
    template_columns: Mapping[str, str] | None = None  # by role, the data's own name for it
    graded_from: str | None = None  # the run whose answers were graded again

    @staticmethod
    def of(recorded: Mapping[str, Any]) -> "RunSettings":
        known = {name: recorded[name] for name in names_of(RunSettings) if name in recorded}
        return RunSettings(recorded=dict(recorded), **known)

    def __or__(self, changes: Mapping[str, Any]) -> "RunSettings":
        return RunSettings.of({**self, **changes})

    def __getitem__(self, name: str) -> Any:
        return self.recorded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.recorded)

    def __len__(self) -> int:
        return len(self.recorded)

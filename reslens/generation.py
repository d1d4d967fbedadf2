"""What `Lens.generate` returns."""

import os
from pathlib import Path

import pyarrow as pa

from reslens.core.files import write_files
from reslens.storage.records import StoredRun


class Generation:
    """A text with every layer's reading of every token. It displays in a notebook."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run

    @property
    def text(self) -> str:
        """The continuation, without the prompt and without an end-of-text token."""
        return str(self._run.rows.predictions["emitted"][0])

    @property
    def seed(self) -> int | None:
        """What repeats a sampled text."""
        seed: int | None = self._run.info.settings["seed"]
        return seed

    @property
    def tokens(self) -> pa.Table:
        """The columns of the `tokens` view, less `run_id`."""
        tokens, found = self._run.rows.tokens, self._run.detections
        for name in ("error_probability", "flagged"):
            column = found[name] if len(found) else pa.nulls(len(tokens), found[name].type)
            tokens = tokens.append_column(name, column)
        return tokens

    @property
    def layers(self) -> pa.Table:
        """The columns of the `layers` view, less `run_id`."""
        return self._run.rows.layers

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the figures and the page into `folder`, and return the page's path."""
        from reslens.tasks.report.contents import generation_report

        write_files(Path(folder), generation_report(self._run))
        return Path(folder) / "report.html"

    def __repr__(self) -> str:
        return f"Generation({self.text!r})"

    def _repr_html_(self) -> str:
        from reslens.tasks.report.pages.generation_page import generation_fragment

        return generation_fragment(self._run)

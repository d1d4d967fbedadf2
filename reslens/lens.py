"""The lens from Python, in this process, without Ray or a database."""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from reslens.core.errors import InputError
from reslens.core.files import write_files
from reslens.core.options import (
    Device,
    ModelOptions,
    Prompting,
    Sampling,
    names_of,
    parse_options,
    taking,
)
from reslens.storage.records import Rows, StoredRun
from reslens.tasks.detector.detector import DetectorLike, as_detector, check_detector
from reslens.tasks.models.model_files import locate_model
from reslens.workflows.job import Job
from reslens.workflows.local import InProcess, data_of, one_prompt

_LOADING = names_of(ModelOptions, Device)
_TRACING = names_of(Prompting)
_GENERATING = names_of(Sampling, Prompting)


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
        from reslens.tasks.report.pages.notebook import generation_fragment

        return generation_fragment(self._run)


class Lens:
    """A causal language model whose prediction can be read after every layer.

    Give a hub id or a folder, or a model and tokenizer that you have loaded, which are used as
    they are and left unchanged. The keywords here and below are the commands' options.
    """

    @taking(_LOADING)
    def __init__(
        self, model: str | os.PathLike[str] | Any, tokenizer: Any = None, **options: Any
    ) -> None:
        asked = parse_options(_LOADING, **options)
        if isinstance(model, str | os.PathLike):
            if tokenizer is not None:
                raise InputError("give a tokenizer only with a model that you have loaded")
            files = locate_model(model, asked.revision, asked.trust_remote_code)
            self._executor = InProcess.load(files, asked)
            return
        if tokenizer is None:
            raise InputError("a loaded model needs its tokenizer: Lens(model, tokenizer)")
        if asked.revision or asked.dtype or asked.device:
            raise InputError("revision, dtype and device are for a model that Lens loads itself")
        from reslens.tasks.models.adapters import files_of

        self._executor = InProcess(files_of(model), model, tokenizer, asked)

    @taking(_TRACING)
    def trace(
        self,
        prompts: str | Iterable[str],
        answers: Iterable[str | Sequence[str]] | None = None,
        **options: Any,
    ) -> pa.Table:
        """Every layer's reading of each prompt's next token: the `layers` view, less `run_id`.

        `example_id` is the prompt's index. `answers` fills in `expected_cross_entropy`. A prompt
        that cannot be read, being empty or too long, is left out with a warning.
        """
        asked = replace(parse_options(_TRACING, **options), unlabelled=answers is None)
        rows = self._collect(self._executor.job("score", data_of(_rows(prompts, answers)), asked))
        return rows.layers.sort_by([("example_id", "ascending"), ("layer", "ascending")])

    @taking(_GENERATING)
    def generate(self, prompt: str, *, detector: DetectorLike = None, **options: Any) -> Generation:
        """Continue `prompt`, or score the given continuation `text`, reading every layer.

        Decoding is greedy unless `temperature`, `top_p` or `seed` is given.
        """
        if not isinstance(prompt, str):
            raise InputError("generate takes one prompt, as a string")
        asked, checked = parse_options(_GENERATING, **options), as_detector(detector)
        job = self._executor.job("generate", one_prompt(prompt), asked)
        check_detector(checked, job.info, partial(warnings.warn, stacklevel=3))
        return Generation(self._executor.generate(job, checked))

    def _collect(self, job: Job) -> Rows:
        rows = self._executor.collect(job)
        if skipped := rows.skipped.sort_by("example_id").to_pylist():
            causes = "; ".join(f"{row['example_id']}: {row['reason']}" for row in skipped[:5])
            warnings.warn(f"{len(skipped)} of the prompts were skipped. {causes}", stacklevel=3)
        return rows


def _rows(prompts: Any, answers: Any) -> list[dict[str, Any]]:
    rows = [{"prompt": prompt} for prompt in _listed(prompts)]
    if not all(isinstance(row["prompt"], str) for row in rows):
        raise InputError("every prompt must be a string")
    if answers is not None:
        if len(given := _listed(answers)) != len(rows):
            raise InputError(f"{len(rows)} prompts have {len(given)} answers")
        for row, own in zip(rows, given, strict=True):
            row["answers"] = _listed(own)
            if not all(isinstance(answer, str) for answer in row["answers"]):
                raise InputError(f"every answer must be a string or a list of them, unlike {own!r}")
    return rows


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]

"""The lens from Python, in this process, without Ray or a database."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from reslens.core.errors import InputError
from reslens.core.files import write_files
from reslens.core.options import (
    Device,
    LensOption,
    ModelOptions,
    Prompting,
    Sampling,
    Scoring,
    Shots,
    names_of,
    parse_options,
    taking,
)
from reslens.storage.records import Rows, StoredRun
from reslens.tasks.data.values import CellError, tidy
from reslens.tasks.detector.detector import (
    Detector,
    DetectorLike,
    as_detector,
    check_detector,
    score_table,
)
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.prompts.chat import split_thought
from reslens.tasks.report.aggregation import detected_by
from reslens.workflows.job import Job
from reslens.workflows.local import InProcess, data_of, example_of, one_prompt

if TYPE_CHECKING:
    from reslens.inspection import Inspection

Prompt = str | Sequence[Mapping[str, Any]]  # a text, or a conversation of {role, content}

_BATCH_TOKENS = 16_384
_LOADING = names_of(ModelOptions, LensOption, Device)
_TRACING = names_of(Prompting, Shots)
_SCORING = [name for name in names_of(Prompting, Shots, Scoring) if name != "unlabelled"]
_GENERATING = names_of(Sampling, Prompting)


class Generation:
    """A text with every layer's reading of every token. It displays in a notebook."""

    def __init__(self, run: StoredRun, detector: Detector | None = None) -> None:
        self._run = detected_by(detector, run) if detector else run

    @property
    def text(self) -> str:
        """The continuation, without the prompt and without an end-of-text token."""
        return str(self._run.rows.predictions["emitted"][0])

    @property
    def thinking(self) -> str | None:
        """What came before `text`, under `thinking=True`."""
        thinking: str | None = self._run.rows.predictions["thinking"][0].as_py()
        return thinking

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
        prompts: Prompt | Iterable[Prompt],
        answers: Iterable[str | Sequence[str]] | None = None,
        **options: Any,
    ) -> pa.Table:
        """Every layer's reading of each prompt's next token: the `layers` view, less `run_id`.

        `example_id` is the prompt's index. `answers` fills in `expected_cross_entropy`. A prompt
        that cannot be read, being empty or too long, is left out with a warning.
        """
        rows = _examples(prompts, answers=answers)
        for row in rows:  # a conversation's closing turn is what the model is expected to say
            if closing := row.pop("response", None):
                row.setdefault("answers", [closing])
        asked = replace(parse_options(_TRACING, **options), unlabelled=answers is None)
        layers = self._collect(self._executor.job("score", data_of(rows), asked)).layers
        return layers.sort_by([("example_id", "ascending"), ("layer", "ascending")])

    @taking(names_of(Prompting))
    def inspect(self, text: str, track: str | Sequence[str] = (), **options: Any) -> "Inspection":
        """Every layer's prediction after every token of `text`, following the words in `track`."""
        from reslens.inspection import inspect_text

        return inspect_text(
            self._executor, text, track, parse_options(names_of(Prompting), **options)
        )

    @taking(_SCORING)
    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        responses: Iterable[str] | None = None,
        *,
        answers: Iterable[str | Sequence[str]] | None = None,
        choices: Iterable[Sequence[str]] | None = None,
        detector: DetectorLike = None,
        **options: Any,
    ) -> pa.Table:
        """A row for each answer, with the columns of `predictions` and each signal.

        It reads the given `responses`, picks among `choices`, or lets the model answer, as
        `reslens run` would. `answers` fills in `correct`.
        """
        rows = _examples(prompts, response=responses, answers=answers, choices=choices)
        if choices is not None and any(row.get("response") is not None for row in rows):
            raise InputError("give responses or choices, not both")
        rows = [_tidied(row) for row in rows]
        asked, checked = parse_options(_SCORING, **options), as_detector(detector)
        asked = replace(
            asked,
            unlabelled=answers is None,
            choices_column=None if choices is None else "choices",
            probe=asked.probe or bool(checked and checked.uses_probes),
            shard_tokens=_BATCH_TOKENS,
        )
        job = self._executor.job("score", data_of(rows), asked)
        check_detector(checked, job.info, partial(warnings.warn, stacklevel=3))
        found = self._collect(job)
        table, scores = found.predictions, score_table(job.info, found, checked)
        for name in scores.column_names[1:]:
            table = table.append_column(name, scores[name])
        return table.sort_by("example_id")

    @taking(_GENERATING)
    def generate(
        self, prompt: Prompt, *, detector: DetectorLike = None, **options: Any
    ) -> Generation:
        """Continue `prompt`, or score the given continuation `text`, reading every layer.

        Decoding is greedy unless `temperature`, `top_p` or `seed` is given.
        """
        row, checked = example_of(prompt), as_detector(detector)
        asked = parse_options(_GENERATING, **options)
        if row.get("response") is not None:
            if asked.text is not None:
                raise InputError("the conversation ends with its answer, so give no `text`")
            asked = replace(asked, text=split_thought(row["response"])[1])
        job = self._executor.job("generate", one_prompt(row["prompt"], row.get("messages")), asked)
        if isinstance(detector, str | os.PathLike):
            job = replace(job, detector_file=os.fspath(detector))
        check_detector(checked, job.info, partial(warnings.warn, stacklevel=3))
        return Generation(self._executor.generate(job, checked), checked)

    def _collect(self, job: Job) -> Rows:
        rows = self._executor.collect(job)
        if skipped := rows.skipped.sort_by("example_id").to_pylist():
            causes = "; ".join(f"{row['example_id']}: {row['reason']}" for row in skipped[:5])
            warnings.warn(f"{len(skipped)} of the prompts were skipped. {causes}", stacklevel=3)
        return rows


def _examples(prompts: Any, **columns: Any) -> list[dict[str, Any]]:
    """`columns` hold a value for each prompt, or are None."""
    each = _listed(prompts)
    is_conversation = each and all(isinstance(turn, Mapping) for turn in each)
    rows = [example_of(prompt) for prompt in ([each] if is_conversation else each)]
    if len({"messages" in row for row in rows}) > 1:
        raise InputError("give texts or conversations, not some of each")
    for name, given in columns.items():
        if given is None:
            continue
        if len(values := _listed(given)) != len(rows):
            raise InputError(f"{len(rows)} prompts have {len(values)} {name.rstrip('s')}s")
        for row, value in zip(rows, values, strict=True):
            if row.get(name) is not None:
                raise InputError("a conversation ends with its answer, so give no `responses`")
            if name == "choices" and isinstance(value, str):
                raise InputError("choices must be a list of strings for each prompt")
            texts = [value] if name == "response" else _listed(value)
            if not all(isinstance(text, str) for text in texts):
                raise InputError(f"{name.rstrip('s')}s must be strings, unlike {value!r:.80}")
            row[name] = value if name == "response" else texts
    for row in (row for row in rows if row.get("choices") and row.get("answers")):
        if row["answers"][0] not in row["choices"]:
            raise InputError(f"the answer {row['answers'][0]!r:.80} is none of its choices")
    return rows


def _tidied(row: dict[str, Any]) -> dict[str, Any]:
    """As a data set's row is read, which leaves conversations and responses as they were logged."""
    try:
        lists = {n: [tidy(t) or "" for t in row[n]] for n in ("answers", "choices") if n in row}
        return row | lists | ({} if "messages" in row else {"prompt": tidy(row["prompt"]) or ""})
    except CellError as error:
        raise InputError(str(error)) from None


def _listed(given: Any) -> list[Any]:
    if hasattr(given, "columns"):  # it would give its columns' names
        raise InputError("give one column of a table, not the table")
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]

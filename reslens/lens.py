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
from reslens.core.files import PAGE, refuse_run_report, write_files
from reslens.core.option_parsing import parse_options, taking
from reslens.core.options import (
    RUN_OPTIONS,
    DataOptions,
    Device,
    LensOption,
    ModelOptions,
    Options,
    OwnSignals,
    Prompting,
    Sampling,
    Scoring,
    Shots,
    names_of,
)
from reslens.storage.records import DETECTIONS, Rows, StoredRun
from reslens.tasks.analysis.plugin_signals import with_plugin_columns
from reslens.tasks.data.columns import has_answer_column
from reslens.tasks.data.example import Data, Example
from reslens.tasks.data.values import CellError, tidy
from reslens.tasks.detector.detector import (
    DetectorLike,
    as_detector,
    score_table,
)
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.prompts.chat.chat import split_thought
from reslens.tasks.signals.hidden_states import with_states_column
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.job.job import Job
from reslens.workflows.job.job_data import example_of, given_data, load_data, one_prompt
from reslens.workflows.job.option_defaults import (
    refuse_flags_in_free_text,
    under_rule_of,
    with_options_of,
)
from reslens.workflows.job.preparation import detector_for

if TYPE_CHECKING:
    from reslens.inspection import Inspection

Prompt = str | Sequence[Mapping[str, Any]]  # a text, or a conversation of {role, content}

_BATCH_TOKENS = 16_384
_LOADING = names_of(ModelOptions, LensOption, Device)
_TRACING = names_of(Prompting, Shots)
_COLUMNS = [name for name in names_of(DataOptions) if name.endswith("_column")]
_COLUMNS += ["label_means", "answer_separator", "limit"]
_SCORING = names_of(Prompting, Shots, Scoring, OwnSignals, *_COLUMNS)
_PROBING = ("probe", "probe_layers", "probe_at")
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
    def thinking(self) -> str | None:
        """What came before `text`, under `thinking=True`."""
        thinking: str | None = self._run.rows.predictions["thinking"][0].as_py()
        return thinking

    @property
    def seed(self) -> int | None:
        """What repeats a sampled text."""
        return self._run.info.settings.seed

    @property
    def tokens(self) -> pa.Table:
        """The columns of the `tokens` view, less `run_id`."""
        tokens = self._run.rows.tokens
        for name in ("error_probability", "flagged"):
            tokens = tokens.append_column(name, pa.nulls(len(tokens), DETECTIONS.field(name).type))
        return tokens

    @property
    def layers(self) -> pa.Table:
        """The columns of the `layers` view, less `run_id`."""
        return self._run.rows.layers

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the figures and the page into `folder`, and return the page's path."""
        from reslens.tasks.report.report_files import generation_report

        page = Path(folder) / PAGE
        refuse_run_report(page)
        write_files(page.parent, generation_report(self._run))
        return page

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
        loading = parse_options(_LOADING, **options)
        if isinstance(model, str | os.PathLike):
            if tokenizer is not None:
                raise InputError("give a tokenizer only with a model that you have loaded")
            files = locate_model(model, loading.revision, loading.trust_remote_code)
            self._executor = InProcess.load(files, loading)
            return
        if tokenizer is None:
            raise InputError("a loaded model needs its tokenizer: Lens(model, tokenizer)")
        if unused := loading.changed("revision", "dtype", "device", "weight_memory"):
            raise InputError(f"{min(unused)} is for a model that Lens loads itself")
        from reslens.tasks.models.adapters import files_of

        self._executor = InProcess(files_of(model), model, tokenizer, loading)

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
        examples = [
            _expecting_its_response(example) for example in _examples(prompts, answers=answers)
        ]
        chosen = replace(parse_options(_TRACING, **options), unlabelled=answers is None)
        layers = self._collect(self._executor.job("score", given_data(examples), chosen)).layers
        return layers.sort_by([("example_id", "ascending"), ("layer", "ascending")])

    @taking(names_of(Prompting))
    def inspect(
        self, text: str, track: str | Sequence[str] = (), *, parts: bool = False, **options: Any
    ) -> "Inspection":
        """Every layer's prediction after every token of `text`, following the words in `track`.

        With `parts`, also what each layer's attention and MLP add to those words' logits.
        """
        from reslens.inspection import inspect_text

        return inspect_text(
            self._executor, text, track, parse_options(names_of(Prompting), **options), parts
        )

    @taking(_SCORING)
    def score(
        self,
        prompts: Prompt | Iterable[Prompt] | Any,
        responses: Iterable[str] | None = None,
        *,
        answers: Iterable[str | Sequence[str]] | None = None,
        choices: Iterable[Sequence[str]] | None = None,
        detector: DetectorLike = None,
        **options: Any,
    ) -> pa.Table:
        """A row for each answer, with the columns of `predictions` and each signal.

        It reads the given `responses`, picks among `choices`, or lets the model answer, as
        `reslens run` would. `answers` fills in `correct`. With `probe=True` the column `states`
        has each answer's hidden states, which `reslens.states(table)` gives as one array.

        `prompts` may also be rows: dicts, a data frame or a table, with the column options of
        `run`. A detector then brings its settings, such as its template.
        """
        chosen, loaded_detector = parse_options(_SCORING, **options), as_detector(detector)
        wants_states = bool(chosen.changed(*_PROBING))
        if not hasattr(prompts, "columns"):
            prompts = _listed(prompts)
        if _are_rows(prompts):
            if not (responses is None and answers is None and choices is None):
                raise InputError("rows hold their own columns; name them, as in response_column=")
            if loaded_detector:
                names = RUN_OPTIONS if loaded_detector.reads_model else ["entailment_model"]
                chosen = with_options_of(loaded_detector, chosen, names)
            data, chosen = _data_of_rows(prompts, chosen)
        else:
            if unused := chosen.changed(*_COLUMNS):
                raise InputError(f"{min(unused)} goes with rows: dicts, a frame or a table")
            data = given_data(list(map(_tidied, _examples(prompts, responses, answers, choices))))
            if loaded_detector:
                chosen = with_options_of(loaded_detector, chosen, _PROBING)
            chosen = replace(
                chosen,
                unlabelled=answers is None,
                choices_column=None if choices is None else "choices",
            )
        if loaded_detector and loaded_detector.of_sentences:
            data = replace(under_rule_of(loaded_detector, data), by_sentence=True)
        job = self._executor.job("score", data, chosen)
        # A reply's work is counted at its limit, which would leave too few to write together.
        shard_tokens = _BATCH_TOKENS * job.positions
        job = replace(job, options=replace(job.options, shard_tokens=shard_tokens))
        loaded_detector = detector_for(job, loaded_detector, partial(warnings.warn, stacklevel=3))
        rows = self._collect(job)
        table, scores = rows.predictions, score_table(job.info, rows, loaded_detector)
        for name in scores.column_names[1:]:
            table = table.append_column(name, scores[name])
        table = with_plugin_columns(table, rows, job.info.n_layers, chosen.signal)
        table = table.sort_by("example_id")
        return with_states_column(table, rows.states) if wants_states else table

    @taking(_GENERATING)
    def generate(
        self, prompt: Prompt, *, detector: DetectorLike = None, **options: Any
    ) -> Generation:
        """Continue `prompt`, or score the given continuation `text`, reading every layer.

        Decoding is greedy unless `temperature`, `top_p` or `seed` is given.
        A `detector` is refused.
        """
        refuse_flags_in_free_text(detector)
        example = example_of(prompt)
        chosen = parse_options(_GENERATING, **options)
        if example.response is not None:
            if chosen.text is not None:
                raise InputError("the conversation ends with its answer, so give no `text`")
            chosen = replace(chosen, text=split_thought(example.response)[1])
        job = self._executor.job("generate", one_prompt(example.prompt, example.messages), chosen)
        return Generation(self._executor.generate(job))

    def _collect(self, job: Job) -> Rows:
        rows = self._executor.collect(job, warnings.warn)
        skipped = rows.skipped.sort_by("example_id").to_pylist()
        if skipped:
            causes = "; ".join(f"{row['example_id']}: {row['reason']}" for row in skipped[:5])
            warnings.warn(f"{len(skipped)} of the prompts were skipped. {causes}", stacklevel=3)
        return rows


def _are_rows(prompts: Any) -> bool:
    """Unlike the turns of one conversation, rows have no role."""
    if hasattr(prompts, "columns"):
        return True
    return any(isinstance(row, Mapping) and "role" not in row for row in prompts)


def _data_of_rows(rows: Any, chosen: Options) -> tuple[Data, Options]:
    """Rows with nothing to grade by are unlabelled, as prompts without `answers` are."""
    if not chosen.changed(
        "unlabelled", "answer_column", "label_column", "spans_column", "text_column"
    ):
        unlabelled = replace(chosen, unlabelled=True)
        others = load_data("score", rows, unlabelled, warn=lambda _: None).extra_columns
        chosen = chosen if has_answer_column(others) else unlabelled
    return load_data("score", rows, chosen, warnings.warn), chosen


def _examples(
    prompts: Any, responses: Any = None, answers: Any = None, choices: Any = None
) -> list[Example]:
    """The other arguments hold a value for each prompt, or are None."""
    listed = _listed(prompts)
    is_one_conversation = listed and all(isinstance(turn, Mapping) for turn in listed)
    examples = [example_of(prompt) for prompt in ([listed] if is_one_conversation else listed)]
    if len({example.messages is None for example in examples}) > 1:
        raise InputError("give texts or conversations, not some of each")
    columns = {"responses": responses, "answers": answers, "choices": choices}
    for name, given in columns.items():
        if given is None:
            continue
        values = _listed(given)
        if len(values) != len(examples):
            raise InputError(f"{len(examples)} prompts have {len(values)} {name}")
        pairs = zip(examples, values, strict=True)
        examples = [_with_value(example, name, value) for example, value in pairs]
    return examples


def _with_value(example: Example, name: str, value: Any) -> Example:
    texts = [value] if name == "responses" else _listed(value)
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{name} must be strings, unlike {value!r:.80}")
    if name == "answers":
        return replace(example, answers=texts)
    if name == "responses":
        if example.response is not None:
            raise InputError("a conversation ends with its answer, so give no `responses`")
        return replace(example, response=value)
    if isinstance(value, str):
        raise InputError("choices must be a list of strings for each prompt")
    if example.response is not None:
        raise InputError("give responses or choices, not both")
    if texts and example.answers and example.answers[0] not in texts:
        raise InputError(f"the answer {example.answers[0]!r:.80} is none of its choices")
    return replace(example, choices=texts)


def _expecting_its_response(example: Example) -> Example:
    """A conversation's closing turn is what the model is expected to say."""
    if example.response is None:
        return example
    closing_turn = [example.response] if example.response else []
    return replace(example, answers=example.answers or closing_turn, response=None)


def _tidied(example: Example) -> Example:
    """As a data set's row is read, which leaves conversations and responses as they were logged."""
    try:
        return replace(
            example,
            prompt=example.prompt if example.messages else tidy(example.prompt) or "",
            answers=[tidy(answer) or "" for answer in example.answers],
            choices=[tidy(choice) or "" for choice in example.choices],
        )
    except CellError as error:
        raise InputError(str(error)) from None


def _listed(given: Any) -> list[Any]:
    if hasattr(given, "columns"):  # it would give its columns' names
        raise InputError("give one column of a table, not the table")
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]

"""A data set that loads, but perhaps not as its user meant.

Where the table shows that the results would be wrong, it is refused. Where only the user can
tell, it gets a warning.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reslens.tasks.data.answer_key import read_choices
from reslens.tasks.data.cell_paths import CellPath, object_at, template_paths, value_at
from reslens.tasks.data.column_layout import ColumnLayout
from reslens.tasks.data.columns import PROMPT_ROLES, column_of_choices, fold, may_be_a_models
from reslens.tasks.data.example import Example, examples_of
from reslens.tasks.data.labels import holds_verdicts, names_a_merit
from reslens.tasks.data.logs.conversations import SYSTEM_KEYS
from reslens.tasks.data.row_reader import holds_system_prompt
from reslens.tasks.data.source import DataSource, refusal
from reslens.tasks.data.table_reader import BuiltExamples
from reslens.tasks.data.values import CellError

_SAMPLE_ROWS = 50
_CONTEXT_NAME = re.compile(  # of a column, folded
    r"((retrieved|reference|source|gold)_?)?(context|passage|document|doc|ctx|chunk|paragraph)s?"
    r"|evidence|knowledge|article"
)
_CHOICE_MARK = re.compile(r"\(?([A-Za-z]|\d)\)?")
_SPELLED_TURNS = r"""^\s*[\[{](?s:.*?)["']role["']:\s*["'](system|developer|user)["']"""


def refuse_misreadings(layout: ColumnLayout, examples: pa.Table, source: DataSource) -> None:
    sample = examples_of(examples.slice(0, _SAMPLE_ROWS))
    cause = (
        _judged_answers_as_truth(layout, sample, source)
        or _marks_of_unseen_choices(layout, sample, source)
        or _conversations_as_text(layout, examples, source)
    )
    if cause:
        raise refusal(layout.table.name, cause)


def _judged_answers_as_truth(
    layout: ColumnLayout, sample: Sequence[Example], source: DataSource
) -> str | None:
    answers = layout.roles.get("answer", "")
    if source.answer_column or not may_be_a_models(answers):
        return None
    for example in sample:
        for column, cell in json.loads(example.extra).items():
            if holds_verdicts(column, cell):
                return (
                    f"{column!r} seems to judge the answers in {answers!r}; read them with "
                    f"--response-column {answers} --label-column {column}, or if they are the "
                    f"truth, give --answer-column {answers}"
                )
    return None


def _marks_of_unseen_choices(
    layout: ColumnLayout, sample: Sequence[Example], source: DataSource
) -> str | None:
    """No model can answer "B" unless it is shown what B is."""
    roles, column = layout.roles, column_of_choices(layout.extra_columns)
    in_template = {path.column for path in template_paths(source.template, layout.table.columns)}
    is_asked = "answer" in roles and roles.keys().isdisjoint({"choices", "response"})
    if not column or not is_asked or column in in_template or source.as_shots:
        return None
    n_marks = 0
    for example in sample:
        try:
            choices = read_choices(json.loads(example.extra)[column], column).texts
        except CellError:  # so they are no choices
            continue
        answer = next(iter(example.answers), "")
        is_mark = _CHOICE_MARK.fullmatch(answer) and answer not in choices
        if is_mark and choices and not _is_shown(list(choices), example):
            n_marks += 1
    if 2 * n_marks <= len(sample):
        return None
    return (
        f"{roles['answer']!r} points to the choices in {column!r}, which the model would not see; "
        f"give --choices-column {column}, or write {{{column}}} in --template"
    )


def _conversations_as_text(
    layout: ColumnLayout, examples: pa.Table, source: DataSource
) -> str | None:
    if "prompt" not in layout.roles or source.template:
        return None
    if _share(examples["prompt"][:_SAMPLE_ROWS], _SPELLED_TURNS) <= 0.5:
        return None
    column = layout.roles["prompt"]
    return (
        f"{column!r} spells conversations; read their turns with --messages-column {column}, or "
        "keep them as plain text with --template '{prompt}'"
    )


def loading_warnings(layout: ColumnLayout, built: BuiltExamples, source: DataSource) -> list[str]:
    return [
        *_about_roles(layout, source),
        *_about_unseen_columns(layout, built.table, source),
        *_about_logs(layout, built),
        *_about_separators(layout, built.table, source),
    ]


def rule_for_solutions(examples: pa.Table) -> str | None:
    """The `--match` that finds the result, where most answers are worked out: GSM8K's, MATH's."""
    if _share_of_answers(examples, r"####\s*\S+\s*$") > 0.5:
        return "number"
    return "math" if _share_of_answers(examples, r"\S.*\\boxed\{") > 0.5 else None


def _about_roles(layout: ColumnLayout, source: DataSource) -> Iterator[str]:
    """Where the names alone may have given a column the wrong role."""
    roles, free = layout.roles, layout.extra_columns
    guessed_answer = None if source.answer_column else roles.get("answer")
    if guessed_answer and may_be_a_models(guessed_answer):
        yield (
            f"the column {guessed_answer!r} is taken as the true answer. If it holds a model's "
            "answers, name it with --response-column; if it is the truth, --answer-column says so"
        )
    if "messages" in map(fold, free) and not source.prompt_column and "messages" not in roles:
        yield "its conversations are not read; --messages-column messages reads them"
    if "context" in roles and PROMPT_ROLES.isdisjoint(roles) and free and not source.template:
        yield "the model sees each context without a question; --prompt-column names one"
    if source.label_means == "wrong" and names_a_merit(roles["label"]):
        yield (
            f"true in {roles['label']!r} is read as a wrong answer. If it marks a correct one, as "
            "the name suggests, leave out --label-means wrong"
        )
    for column in layout.empty_columns:
        yield f"no row has a value in {column!r}, so that column is passed over"


def _about_unseen_columns(
    layout: ColumnLayout, examples: pa.Table, source: DataSource
) -> Iterator[str]:
    """What the answers may rest on, and the model is not shown."""
    sample = examples_of(examples.slice(0, _SAMPLE_ROWS))
    extras = [json.loads(example.extra) for example in sample]
    used = [*template_paths(source.template, layout.table.columns), *layout.paths.values()]
    for path in _context_paths(layout.extra_columns, extras, used):
        if any(_overlap(path, other) for other in used):
            continue
        values = [value_at(extra.get(path.column), path.steps) for extra in extras]
        filled = [(example, value) for example, value in zip(sample, values, strict=True) if value]
        if filled and not any(_is_shown(value, example) for example, value in filled):
            name = ".".join([path.column, *path.steps])
            remedy = f"to show it, write {{{name}}} in --template"
            if "messages" in layout.roles:
                remedy = "to show it, put it into the conversations"
            if "context" not in layout.roles:
                remedy += ", or name it with --context-column to check the answers against it"
            yield f"the model never sees the column {name!r}; {remedy}"
    messages = layout.roles.get("messages", "")
    system = SYSTEM_KEYS.get(fold(messages), "system")
    cells = [extra[system] for extra in extras if extra.get(system)]
    if messages and not all(holds_system_prompt(cell, layout.table.columns) for cell in cells):
        yield (
            f"a few words in {system!r} are taken to name who answered; if they are a system "
            "prompt, make that each conversation's first turn, or give --system"
        )


def _context_paths(
    columns: Sequence[str], extras: Sequence[dict[str, Any]], used: Sequence[CellPath]
) -> list[CellPath]:
    """The columns named like a context, and such keys beside one that a path reads."""
    paths = [CellPath(column) for column in columns if _CONTEXT_NAME.fullmatch(fold(column))]
    for path in used:
        if not path.steps:
            continue
        holder = path.steps[:-1]
        for key in object_at(extras[0].get(path.column), holder):
            if _CONTEXT_NAME.fullmatch(fold(str(key))):
                paths.append(CellPath(path.column, (*holder, key)))
    return list(dict.fromkeys(paths))


def _overlap(first: CellPath, second: CellPath) -> bool:
    depth = min(len(first.steps), len(second.steps))
    return first.column == second.column and first.steps[:depth] == second.steps[:depth]


def _is_shown(context: Any, example: Example) -> bool:
    """Whether the prompt or the conversation holds the context already, by its longest text."""
    while isinstance(context, list | dict):
        values = context.values() if isinstance(context, dict) else context
        context = max(values, key=lambda value: len(str(value or "")), default="")
    opening = str(context or "").strip()[:200]
    turns = json.loads(example.messages or "[]")
    shown = [example.prompt, example.context or "", *(turn["content"] for turn in turns)]
    return any(opening in text for text in shown)


def _about_logs(layout: ColumnLayout, built: BuiltExamples) -> Iterator[str]:
    examples, counts = built.table, built.counts
    reasons = examples["skip_reason"].drop_null().to_pylist()
    answered = len(examples) - examples["response"].null_count
    unanswered = len(examples) - answered - len(reasons)
    if "response" not in layout.roles and answered and unanswered:
        yield (
            f"{answered:,} conversations end with the assistant's answer, which is read as "
            f"given; the other {unanswered:,} have none to read"
        )
    of_all = f"of {len(examples):,} rows"
    if reasons:
        causes = Counter(reason.partition(":")[0] for reason in reasons)
        counted = ", ".join(f"{cause} ({count:,})" for cause, count in causes.most_common())
        yield f"{len(reasons):,} {of_all} cannot be read, and will be skipped: {counted}"
    if counts.hosted_tools:
        yield (
            f"in {counts.hosted_tools:,} {of_all} the API ran a tool of its own, such as a web "
            "search; the model does not see what it found"
        )


def _about_separators(
    layout: ColumnLayout, examples: pa.Table, source: DataSource
) -> Iterator[str]:
    if "answer" not in layout.roles or "choices" in layout.roles or source.answer_separator:
        return
    for mark in ";|":
        if _share_of_answers(examples, rf"^[^\n]{{1,60}}[{mark}] ?\S") > 0.3:
            yield f"many answers hold {mark!r}; --answer-separator {mark!r} accepts each part"


def _share_of_answers(examples: pa.Table, pattern: str) -> float:
    return _share(pc.list_flatten(examples["answers"]), pattern)


def _share(texts: pa.ChunkedArray, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(texts, pattern)).as_py() or 0)

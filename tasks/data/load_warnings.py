"""Warnings for a data set that loads, but perhaps not as its user meant."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reslens.tasks.data.cell_paths import CellPath, object_at, template_paths, value_at
from reslens.tasks.data.column_layout import ColumnLayout
from reslens.tasks.data.columns import PROMPT_ROLES, column_of_choices, fold
from reslens.tasks.data.example import Example, examples_of
from reslens.tasks.data.logs.conversations import SYSTEM_KEYS
from reslens.tasks.data.row_reader import is_flat_request
from reslens.tasks.data.source import DataSource
from reslens.tasks.data.table_reader import BuiltExamples

_SAMPLE_ROWS = 50
# Each of these three is matched against a column's folded name.
_CONTEXT_NAME = re.compile(
    r"((retrieved|reference|source|gold)_?)?(context|passage|document|doc|ctx|chunk|paragraph)s?"
    r"|evidence|knowledge|article"
)
_NAMES_A_FAULT = re.compile(
    r"hallucinat|confabulat|fabricat|contradict|wrong|error|mistake|fail|false|halu"
    r"|(in|un|non_?|not_?)(correct|accura|valid|consisten|supported|faithful|grounded|factual|true)"
    r"|(^|_)(bad|fake|flagged)($|_)"
)
_NEGATION = re.compile(r"(^|_)(no|not|non|without)_?(hallu|wrong|error|mistake|false|contra)|free$")
_NAMES_A_MERIT = re.compile(r"(is_?)?(correct|right|accurate|supported|faithful|grounded|factual)")


def loading_warnings(layout: ColumnLayout, built: BuiltExamples, source: DataSource) -> list[str]:
    return [
        *_about_roles(layout, source),
        *_about_label_meaning(layout, built, source),
        *_about_unseen_columns(layout, built.table, source),
        *_about_logs(layout, built),
        *_about_separators(layout, built.table, source),
    ]


def look_like_solutions(examples: pa.Table) -> bool:
    """Whether most accepted answers are worked out, as in GSM8K and MATH."""
    return _share_of_answers(examples, r"####\s*\S+\s*$|\S.*\\boxed\{") > 0.5


def _about_roles(layout: ColumnLayout, source: DataSource) -> Iterator[str]:
    """Where the names alone may have given a column the wrong role."""
    roles, free = layout.roles, layout.extra_columns
    guessed_answer = None if source.answer_column else roles.get("answer")
    if guessed_answer and fold(guessed_answer) in ("response", "output", "completion"):
        yield (
            f"the column {guessed_answer!r} is taken as the true answer. If it holds a model's "
            "answers, name it with --response-column; if it is the truth, --answer-column says so"
        )
    if "messages" in map(fold, free) and not source.prompt_column and "messages" not in roles:
        yield "its conversations are not read; --messages-column messages reads them"
    if "context" in roles and PROMPT_ROLES.isdisjoint(roles) and free and not source.template:
        yield "the model sees each context without a question; --prompt-column names one"
    choices = column_of_choices(free)
    if guessed_answer and choices and "choices" not in roles:
        yield (
            f"{guessed_answer!r} is read as text; to score the choices in {choices!r}, "
            "give --choices-column"
        )
    for column in layout.empty_columns:
        yield f"no row has a value in {column!r}, so that column is passed over"


def _about_label_meaning(
    layout: ColumnLayout, built: BuiltExamples, source: DataSource
) -> Iterator[str]:
    if not built.counts.truth_labels:
        return
    column = layout.roles["label"]
    name = fold(column.rpartition(".")[2])
    names_a_fault = _NAMES_A_FAULT.search(name) and not _NEGATION.search(name)
    if source.label_means == "correct" and names_a_fault:
        yield (
            f"true in {column!r} is read as a correct answer. If it marks a wrong one, as the "
            "name suggests, give --label-means wrong"
        )
    if source.label_means == "wrong" and _NAMES_A_MERIT.fullmatch(name):
        yield (
            f"true in {column!r} is read as a wrong answer. If it marks a correct one, as the "
            "name suggests, leave out --label-means wrong"
        )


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
    is_unread = messages and not is_flat_request(layout.table.columns)
    if is_unread and any(extra.get(system) for extra in extras):
        yield (
            f"the model never sees the column {system!r}; if it holds a system prompt, make that "
            "each conversation's first turn, or give --system"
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
    if counts.tool_definitions:
        yield (
            f"in {counts.tool_definitions:,} {of_all} the request defines tools; the model sees "
            "their calls and results, but not the definitions"
        )
    if counts.hosted_tools:
        yield (
            f"in {counts.hosted_tools:,} {of_all} the API ran a tool of its own, such as a web "
            "search; the model does not see what it found"
        )
    spelled_turns = r"""^\s*[\[{](?s:.*?)["']role["']:\s*["'](system|developer|user)["']"""
    if "prompt" in layout.roles and _share(examples["prompt"][:_SAMPLE_ROWS], spelled_turns) > 0.5:
        yield (
            f"{layout.roles['prompt']!r} spells conversations, which are read as plain text; "
            "--messages-column reads their turns"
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

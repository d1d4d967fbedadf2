"""Which column plays which role: the prompt, the answer, the group and so on."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from reslens.tasks.data.source import DataSource
from reslens.tasks.data.table import listing

ROLES = ("prompt", "answer", "text", "group", "messages", "response", "label", "choices")
COLUMN_NUMBER = re.compile(r"[1-9]\d?", re.ASCII)

Ranks = Sequence[Sequence[str]]

_ANSWERS = ("answer", "answers")
_EXPECTED = ("expected", "expected_answer", "correct_answer", "target", "targets", "attribute")
_WRITTEN = ("completion", "continuation", "output", "response")
_KEYS = ("gold", "answerkey", "answer_key", "answer_idx", "answer_index")  # of multiple choice
# For each role, ranks of usual names. The best rank that is present must hold a single column.
_USUAL: dict[str, Ranks] = {
    "prompt": (("prompt", "prompts"), ("question", "questions", "query", "input", "prefix")),
    "answer": (_ANSWERS, _EXPECTED, _WRITTEN, ("label",)),
    "text": (("text",), ("sentence", "phrase", "idiom")),
    "group": (("group", "group_id"),),
    "messages": (("messages",), ("conversation", "conversations")),
}
# Options that exclude each other. "none" is --unlabelled.
_EITHER = (
    ("text", "prompt"),
    ("text", "answer"),
    ("messages", "prompt"),
    ("messages", "text"),
    ("choices", "response"),
    ("choices", "label"),
    ("none", "answer"),
    ("none", "label"),
)


class ColumnError(Exception):
    """The columns do not settle the roles. The caller knows the file and adds it."""


@lru_cache(4096)
def fold(name: str) -> str:
    """A column's name without its letter case and its way of joining words."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def chosen_columns(source: DataSource) -> dict[str, str]:
    """The columns that the user named, by role."""
    options = {role: getattr(source, f"{role}_column") for role in ROLES}
    return {role: name for role, name in options.items() if name is not None}


def wants_answers(source: DataSource) -> bool:
    return source.needs_answers and not source.unlabelled


def roles_named(cells: Sequence[str], chosen: Mapping[str, str]) -> int:
    """For how many roles, the group aside, a row has a name: the sign of a header."""
    names = {fold(cell) for cell in cells if len(cell) < 500}
    return sum(
        fold(chosen[role]) in names
        if role in chosen
        else any(name in names for rank in _USUAL.get(role, ()) for name in rank)
        for role in ROLES
        if role != "group"
    )


def assign_roles(columns: Sequence[str], source: DataSource) -> dict[str, str]:
    """Role to column. One of `prompt`, `messages` and `text` is always among them."""
    chosen = chosen_columns(source)
    _check_options(chosen, source)
    roles = {role: named_column(columns, name, f"--{role}-column") for role, name in chosen.items()}
    free = [column for column in columns if column not in roles.values()]
    if not source.needs_answers:
        roles.pop("answer", None)
    _check_distinct(roles)
    roles |= _usual(free, "group") if "group" not in roles else {}
    # A text is cut before its last word only where nothing else is asked of it.
    cuts = wants_answers(source) and not roles.keys() & {"response", "label", "choices"}
    if not roles.keys() & {"prompt", "text", "messages"}:
        roles |= (
            _usual(free, "prompt")
            or _usual(free, "text")
            or _usual(free, "messages")
            or _usual(free, "prompt", [["context"]])
        )
    if wants_answers(source) and "answer" not in roles and not (cuts and "text" in chosen):
        roles |= _usual_answer(free, roles)
    if "text" in roles and (not cuts or "answer" in roles):
        text = roles.pop("text")
        # Beside a label or an output, a text may as well be a sentence to complete.
        if not cuts or "answer" in chosen or fold(roles["answer"]) in _ANSWERS:
            roles["prompt"] = text
    _check_complete(columns, roles, source)
    return roles


def _usual_answer(free: Sequence[str], roles: Mapping[str, str]) -> dict[str, str]:
    if "label" in roles:  # they decide, and an answer is only kept beside them
        with suppress(ColumnError):
            return _usual(free, "answer", (_ANSWERS, _EXPECTED))
        return {}
    if "choices" in roles:
        return _usual(free, "answer", (_ANSWERS, _KEYS, _EXPECTED, ("label",)))
    if roles.keys() & {"response", "messages"}:  # a `label` may as well judge the response
        return _usual(free, "answer", (_ANSWERS, _EXPECTED, _WRITTEN))
    return _usual(free, "answer")


def _check_options(chosen: Mapping[str, str], source: DataSource) -> None:
    given = {role: f"--{role}-column" for role in chosen}
    given |= {"none": "--unlabelled"} if source.unlabelled else {}
    for first, second in _EITHER:
        if first in given and second in given:
            raise ColumnError(f"give {given[first]} or {given[second]}, not both")
    if source.label_means == "wrong" and "label" not in chosen:
        raise ColumnError("--label-means says what the labels mean; name them with --label-column")
    if source.answer_separator == "":
        raise ColumnError("--answer-separator is empty; give what stands between two answers")


def _check_distinct(roles: Mapping[str, str]) -> None:
    seen: dict[str, str] = {}
    for role, column in roles.items():
        if role != "group" and seen.setdefault(column, role) != role:
            raise ColumnError(f"--{seen[column]}-column and --{role}-column name the same column")


def _check_complete(columns: Sequence[str], roles: Mapping[str, str], source: DataSource) -> None:
    missing = [] if roles.keys() & {"prompt", "text", "messages"} else ["prompt"]
    answering = {"answer", "text", *(("response", "messages") if source.as_shots else ("label",))}
    if wants_answers(source) and not roles.keys() & answering:
        missing.append("answer")
    if not missing:
        return
    hint = "choose with --prompt-column and --answer-column, "
    hint += "or --text-column to predict a text's last word"
    if not wants_answers(source) or ("label" in roles and "prompt" in missing):
        hint = "choose it with --prompt-column or --messages-column"
    elif missing == ["answer"]:
        hint = "choose it with --answer-column"
        if roles.keys() & {"response", "messages"}:
            hint += ", or with --label-column one that says whether each given answer is correct"
        elif "choices" not in roles and _lists_choices(columns):
            hint += ", and the choices with --choices-column"
        elif "messages" in map(fold, columns):
            hint += ", or read the conversations with --messages-column"
        hint += "; --unlabelled runs without answers"
    raise ColumnError(f"no {' or '.join(missing)} column among {listing(columns)}; {hint}")


def _lists_choices(columns: Sequence[str]) -> str | None:
    return next((one for one in columns if fold(one) in ("choices", "options", "endings")), None)


def column_warnings(
    columns: Sequence[str], roles: Mapping[str, str], source: DataSource
) -> list[str]:
    """Where the names alone may have given a column the wrong role."""
    answer, found = roles.get("answer"), []
    if answer and not source.answer_column and fold(answer) in ("response", "output", "completion"):
        found.append(
            f"the column {answer!r} is taken as the true answer. If it holds a model's answers, "
            "name it with --response-column; if it is the truth, --answer-column says so"
        )
    free = [column for column in columns if column not in roles.values()]
    if "messages" in map(fold, free) and not source.prompt_column and "messages" not in roles:
        found.append("its conversations are not read; --messages-column messages reads them")
    listed = _lists_choices(free)
    if answer and listed and not source.answer_column and "choices" not in roles:
        found.append(
            f"{answer!r} is read as text; to score the choices in {listed!r}, give --choices-column"
        )
    return found


def named_column(columns: Sequence[str], name: str, option: str) -> str:
    """The column of that name, in any letter case, or else of that number, from 1."""
    if name in columns:
        return name
    if found := _only(
        [column for column in columns if fold(column) == fold(name)], "column", option
    ):
        return found
    if COLUMN_NUMBER.fullmatch(name) and int(name) <= len(columns):
        return columns[int(name) - 1]
    counted = ", and their numbers start at 1" if name.isdecimal() else ""
    raise ColumnError(
        f"no column {name!r} for {option}; the columns are {listing(columns)}{counted}"
    )


def _usual(columns: Sequence[str], role: str, ranks: Ranks = ()) -> dict[str, str]:
    for rank in ranks or _USUAL[role]:
        if found := _only([one for one in columns if fold(one) in rank], role, f"--{role}-column"):
            return {role: found}
    return {}


def _only(candidates: Sequence[str], role: str, option: str) -> str | None:
    if len(candidates) > 1:
        raise ColumnError(
            f"each of {listing(candidates)} could be the {role}; choose with {option}"
        )
    return candidates[0] if candidates else None

"""Which column plays which role: the prompt, the answer, the group and so on."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from reslens.tasks.data.cell_paths import CellPath, parse_path, template_paths
from reslens.tasks.data.source import DataSource, listing

ROLES = (
    "prompt",
    "answer",
    "text",
    "group",
    "messages",
    "response",
    "label",
    "choices",
    "context",
    "spans",
)
LABEL_ROLES = frozenset({"label", "spans"})  # they say whether a given answer is correct
PROMPT_ROLES = frozenset({"prompt", "text", "messages"})
COLUMN_NUMBER = re.compile(r"[1-9]\d?", re.ASCII)

Ranks = Sequence[Sequence[str]]

_ANSWERS = ("answer", "answers")
_EXPECTED = ("expected", "expected_answer", "correct_answer", "target", "targets", "attribute")
_WRITTEN = ("completion", "continuation", "output", "response")
_TRUTHS = ("ground_truth", "ground_truths", "expected_output")
_REFERENCES = ("reference", *_TRUTHS)
_KEYS = ("gold", "answerkey", "answer_key", "answer_idx", "answer_index")  # of multiple choice
# For each role, ranks of usual names. The best rank that is present must hold a single column.
_USUAL: dict[str, Ranks] = {
    "prompt": (("prompt", "prompts"), ("question", "questions", "query", "input", "prefix")),
    "answer": (_ANSWERS, _EXPECTED, _WRITTEN, ("label",)),
    "text": (("text",), ("sentence", "phrase", "idiom")),
    "group": (("group", "group_id"),),
    "messages": (("messages",), ("conversation", "conversations")),
}
_RETRIEVED = (
    *("retrieved_contexts", "retrieved_context", "retrieval_context"),
    *("retrieved_passages", "retrieved_documents", "retrieved_docs", "retrieved_chunks"),
)
_GENERATED = (
    *("generated_answer", "model_answer", "model_response", "model_output"),
    *("generation", "prediction", "completion", "reply", "output"),
)
_RESPONSES = (("response", "actual_output"), _GENERATED)
# The same for a log of retrieval-augmented generation, whose `prompt` may well hold the context.
_USUAL_IN_A_RAG_LOG: dict[str, Ranks] = {
    "prompt": (("question", "user_input"), ("query",), ("input",), ("prompt",)),
    "context": (
        _RETRIEVED,
        ("context", "contexts"),
        ("passages", "passage", "documents", "document", "source_documents", "docs", "chunks"),
        ("knowledge", "article", "evidence"),
    ),
    "response": (*_RESPONSES, ("answer",), ("summary", "result")),
}
# The columns by which the RAG logs of DeepEval, of Ragas and of Ragas before 0.2 are known.
_DEEPEVAL = {"input", "actual_output"}
_TOOL_LOGS = (
    _DEEPEVAL,
    {"user_input", "retrieved_contexts", "response"},
    {"question", "contexts", "answer", "ground_truth"},
    {"question", "contexts", "answer", "ground_truths"},
)
_EXCLUSIVE_OPTIONS = (
    ("--text-column", "--prompt-column"),
    ("--text-column", "--answer-column"),
    ("--messages-column", "--prompt-column"),
    ("--messages-column", "--text-column"),
    ("--choices-column", "--response-column"),
    ("--choices-column", "--label-column"),
    ("--choices-column", "--spans-column"),
    ("--unlabelled", "--spans-column"),
    ("--unlabelled", "--answer-column"),
    ("--unlabelled", "--label-column"),
)


class ColumnError(Exception):
    """The columns do not settle the roles. The caller knows the file and adds it."""


@dataclass(frozen=True)
class RoleCandidates:
    """The columns among which roles are given out."""

    columns: Sequence[str]  # the source's own, as every error lists them
    derived: Sequence[str] = ()  # the paths and lists of columns that options name
    empty: Sequence[str] = ()  # passed over whatever their names, as no row has a value there
    nested: Sequence[str] = ()  # passed over as they hold the objects that the template reads


@lru_cache(4096)
def fold(name: str) -> str:
    """A column's name without its letter case and its way of joining words."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def chosen_columns(source: DataSource) -> dict[str, str]:
    """The columns that the user named, by role."""
    options = {role: getattr(source, f"{role}_column") for role in ROLES}
    return {role: name for role, name in options.items() if name is not None}


def has_answer_column(names: Sequence[str]) -> bool:
    """Whether one of these is a usual name for expected answers."""
    return not {fold(name) for name in names}.isdisjoint([*_ANSWERS, *_EXPECTED, *_KEYS])


def may_be_a_models(column: str) -> bool:
    """Whether this usual name for expected answers is as usual for those that a model wrote."""
    return fold(column) in ("response", "output", "completion")


def wants_answers(source: DataSource) -> bool:
    return source.needs_answers and not source.unlabelled


def is_rag_log(columns: Sequence[str], source: DataSource) -> bool:
    """Whether the usual names of a question, a context and a model's response count."""
    if "response" in source.required_roles:
        return True
    answering = chosen_columns(source).keys() & {"answer", "response", "choices"}
    if answering or source.text_column or source.messages_column or not source.needs_answers:
        return False
    names = set(map(fold, columns))
    return "context" in source.required_roles or any(known <= names for known in _TOOL_LOGS)


def joins_passages_by_bars(columns: Sequence[str]) -> bool:
    """As DeepEval does in a cell of CSV."""
    return set(map(fold, columns)) >= _DEEPEVAL


def roles_named(cells: Sequence[str], chosen: Mapping[str, str]) -> int:
    """For how many roles, the group aside, a row has a name: the sign of a header."""
    names = {fold(cell) for cell in cells if len(cell) < 500}
    count = 0
    for role in ROLES:
        if role != "group" and not names.isdisjoint(_names_for(role, chosen.get(role))):
            count += 1
    return count


@lru_cache(256)
def _names_for(role: str, chosen_name: str | None) -> frozenset[str]:
    if chosen_name is None:
        of_tools = {"prompt": ["user_input"], "answer": ["actual_output"]}
        return frozenset().union(*_USUAL.get(role, ()), of_tools.get(role, ()))
    path = parse_path(chosen_name) or CellPath(chosen_name)
    return frozenset({fold(chosen_name), fold(path.column)})


def find_column(columns: Sequence[str], name: str, option: str) -> str | None:
    """The column of that name, in any letter case, or else of that number, from 1."""
    if name in columns:
        return name
    alike = [column for column in columns if fold(column) == fold(name)]
    if alike:
        return _only(alike, "column", option)
    if COLUMN_NUMBER.fullmatch(name) and int(name) <= len(columns):
        return columns[int(name) - 1]
    return None


def named_path(columns: Sequence[str], name: str, option: str) -> CellPath:
    """The column that an option names, and the way into its cells if it names one."""
    if column := find_column(columns, name, option):
        return CellPath(column)
    path = parse_path(name)
    if path and (column := find_column(columns, path.column, option)):
        return CellPath(column, path.steps)
    message = f"no column {name!r} for {option}; the columns are {listing(columns)}"
    if name.isdecimal():
        message += ", and their numbers start at 1"
    raise ColumnError(message)


def check_options(source: DataSource) -> None:
    given = {f"--{role}-column" for role in chosen_columns(source)}
    if source.unlabelled:
        given.add("--unlabelled")
    for first, second in _EXCLUSIVE_OPTIONS:
        if first in given and second in given:
            raise ColumnError(f"give {first} or {second}, not both")
    if source.label_means == "wrong" and source.label_column is None:
        raise ColumnError("--label-means says what the labels mean; name them with --label-column")
    if source.answer_separator == "":
        raise ColumnError("--answer-separator is empty; give what stands between two answers")


def assign_roles(candidates: RoleCandidates, source: DataSource) -> dict[str, str]:
    """Role to column. Without any of PROMPT_ROLES, the template's fields make the prompt."""
    chosen = chosen_columns(source)
    roles = {}
    for role, name in chosen.items():
        if name in candidates.derived:
            roles[role] = name
        else:
            roles[role] = named_path(candidates.columns, name, f"--{role}-column").column
    taken = {*roles.values(), *candidates.empty, *candidates.nested}
    free = [column for column in candidates.columns if column not in taken]
    if not source.needs_answers:
        roles.pop("answer", None)
    _check_distinct(roles)
    roles |= _rag_roles(free, roles, candidates, source)
    free = [column for column in free if column not in roles.values()]
    if "group" not in roles:
        roles |= _usual(free, "group")
    if PROMPT_ROLES.isdisjoint(roles):
        roles |= _usual_prompt(free, roles, candidates, source)
    lacks_response = roles.keys().isdisjoint({"response", "messages"}) and not source.as_shots
    if roles.keys() & LABEL_ROLES and lacks_response:  # which is what they judge
        roles |= _usual(free, "response", _RESPONSES)

    # A text is cut before its last word only where nothing else is asked of it.
    cuts_text = wants_answers(source) and not roles.keys() & {"response", "choices", *LABEL_ROLES}
    if wants_answers(source) and "answer" not in roles and not (cuts_text and "text" in chosen):
        roles |= _usual_answer(free, roles)
    if "text" in roles and (not cuts_text or "answer" in roles):
        text = roles.pop("text")
        # Beside a label or an output, a text may as well be a sentence to complete.
        if not cuts_text or "answer" in chosen or fold(roles["answer"]) in _ANSWERS:
            roles["prompt"] = text
    _check_complete(candidates, roles, source)
    return roles


def prompt_fields(
    columns: Sequence[str], roles: Mapping[str, str], source: DataSource
) -> list[CellPath]:
    """What stands for the prompt where no column does: the template's fields that ask."""
    paths = _fields_from_columns(columns, roles, source)
    if not PROMPT_ROLES.isdisjoint(roles) or any(path.column not in columns for path in paths):
        return []
    others = {roles.get(role) for role in ("answer", "response", "context", *LABEL_ROLES)}
    return [path for path in paths if path.column not in others]


def _fields_from_columns(
    columns: Sequence[str], roles: Mapping[str, str], source: DataSource
) -> list[CellPath]:
    """The template's fields, without the `{context}` that the context's column fills."""
    paths = template_paths(source.template, columns)
    return [path for path in paths if path.column != "context" or "context" not in roles]


def column_of_choices(columns: Sequence[str]) -> str | None:
    for column in columns:
        if fold(column) in ("choices", "options", "endings"):
            return column
    return None


def _rag_roles(
    free: Sequence[str], roles: Mapping[str, str], candidates: RoleCandidates, source: DataSource
) -> dict[str, str]:
    """Of the question, the context and the response, those that no option names."""
    wanted = set(source.required_roles)
    if is_rag_log(candidates.columns, source):
        wanted |= {"prompt", "response"}
        if not source.required_roles:  # a detector that reads no context is given none
            wanted.add("context")
    if not PROMPT_ROLES.isdisjoint(roles):
        wanted.discard("prompt")
    if "messages" in roles:  # which may end with the response
        wanted.discard("response")
    found: dict[str, str] = {}
    for role, ranks in _USUAL_IN_A_RAG_LOG.items():
        if role in wanted and role not in roles:
            found |= _usual(free, role, ranks)
    return found


def _usual_prompt(
    free: Sequence[str], roles: Mapping[str, str], candidates: RoleCandidates, source: DataSource
) -> dict[str, str]:
    try:
        role = _usual(free, "prompt") or _usual(free, "text") or _usual(free, "messages")
    except ColumnError:
        if prompt_fields(candidates.columns, roles, source):
            return {}
        raise
    role = role or _usual(free, "prompt", [["user_input"], ["context"]])
    if not role and "custom_id" in free:  # a batch's input file
        return _usual(free, "messages", [["body", "params"]])
    return role


def _usual_answer(free: Sequence[str], roles: Mapping[str, str]) -> dict[str, str]:
    if roles.keys() & LABEL_ROLES:  # they decide, and an answer is only kept beside them
        with suppress(ColumnError):
            return _usual(free, "answer", (_ANSWERS, _EXPECTED))
        return {}
    if "choices" in roles:
        return _usual(free, "answer", (_ANSWERS, _KEYS, _EXPECTED, ("label",)))
    if any(fold(column) in _WRITTEN for column in free):  # which may be what a model wrote
        return _usual(free, "answer", (_ANSWERS, _EXPECTED, _TRUTHS, (*_WRITTEN, "reference")))
    if roles.keys() & {"response", "messages"}:  # a `label` may as well judge the response
        return _usual(free, "answer", (_ANSWERS, _EXPECTED, _REFERENCES))
    return _usual(free, "answer")


def _check_distinct(roles: Mapping[str, str]) -> None:
    role_of: dict[str, str] = {}
    for role, column in roles.items():
        if role == "group":
            continue
        if column in role_of:
            options = f"--{role_of[column]}-column and --{role}-column"
            raise ColumnError(f"{options} name the same column")
        role_of[column] = role


def _check_complete(
    candidates: RoleCandidates, roles: Mapping[str, str], source: DataSource
) -> None:
    columns = candidates.columns
    present = roles.keys() | ({"response"} if "messages" in roles else set())
    missing = [role for role in source.required_roles if role not in present]
    if missing:
        options = " and ".join(f"--{role}-column" for role in missing)
        raise ColumnError(f"{_absence(missing, candidates)}; choose with {options}")
    if PROMPT_ROLES.isdisjoint(roles) and not prompt_fields(columns, roles, source):
        _check_template(columns, roles, source)
        if "context" not in roles:  # which may be all that a summary was asked of
            missing.append("prompt")
    answering = {"answer", "text"} | ({"response", "messages"} if source.as_shots else LABEL_ROLES)
    if wants_answers(source) and answering.isdisjoint(roles):
        missing.append("answer")
    if missing:
        remedy = _remedy(missing, columns, roles, source)
        if missing == ["answer"] and "response" in roles:
            given = f"{roles['response']!r} holds the given ones"
            cause = f"no column of expected answers among {listing(columns)}, as {given}"
            raise ColumnError(f"{cause}; {remedy}")
        raise ColumnError(f"{_absence(missing, candidates)}; {remedy}")


def _absence(missing: Sequence[str], candidates: RoleCandidates) -> str:
    cause = f"no {' or '.join(missing)} column among {listing(candidates.columns)}"
    if candidates.empty:
        cause += f", as no row has a value in {listing(candidates.empty)}"
    return cause


def _check_template(columns: Sequence[str], roles: Mapping[str, str], source: DataSource) -> None:
    for path in _fields_from_columns(columns, roles, source):
        if path.column != "prompt" and path.column not in columns:
            message = f"no column {path.column!r} for --template"
            raise ColumnError(f"{message}; the columns are {listing(columns)}")


def _remedy(
    missing: Sequence[str], columns: Sequence[str], roles: Mapping[str, str], source: DataSource
) -> str:
    if "prompt" in missing:
        if "custom_id" in columns and ("response" in columns or "result" in columns):
            return "a batch's output holds no prompts, so join it to the input by custom_id"
        if not wants_answers(source) or roles.keys() & LABEL_ROLES:
            return "choose it with --prompt-column or --messages-column"
        return (
            "choose with --prompt-column and --answer-column, "
            "or --text-column to predict a text's last word"
        )
    remedy = "choose it with --answer-column"
    if roles.keys() & {"response", "messages"}:
        remedy += ", or with --label-column one that says whether each given answer is correct"
    elif "choices" not in roles and column_of_choices(columns):
        remedy += ", and the choices with --choices-column"
    elif "messages" in map(fold, columns):
        remedy += ", or read the conversations with --messages-column"
    return f"{remedy}; --unlabelled runs without answers"


def _usual(columns: Sequence[str], role: str, ranks: Ranks = ()) -> dict[str, str]:
    for rank in ranks or _USUAL[role]:
        matches = [column for column in columns if fold(column) in rank]
        if matches:
            return {role: _only(matches, role, f"--{role}-column")}
    return {}


def _only(matches: Sequence[str], role: str, option: str) -> str:
    if len(matches) > 1:
        raise ColumnError(f"each of {listing(matches)} could be the {role}; choose with {option}")
    return matches[0]

"""Settling how a table is read: the roles, with the paths that options name and empty columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from reslens.tasks.data.cell_paths import CellPath, object_at, template_paths, value_at
from reslens.tasks.data.columns import (
    LABEL_ROLES,
    PROMPT_ROLES,
    ColumnError,
    RoleCandidates,
    assign_roles,
    check_options,
    chosen_columns,
    fold,
    named_path,
    prompt_fields,
)
from reslens.tasks.data.source import (
    DataSource,
    SourceRow,
    SourceTable,
    check_columns,
    listing,
    refusal,
)
from reslens.tasks.data.values import is_filled

_ROWS_PAST_LIMIT = 1000  # looked at before a column counts as empty


@dataclass(frozen=True)
class ColumnLayout:
    table: SourceTable  # with a further column for each path, or list of columns, in an option
    roles: dict[str, str]  # role -> column
    paths: Mapping[str, CellPath]  # where each column that a path made comes from
    prompt_fields: Sequence[CellPath]  # they make the prompt where no column is it
    empty_columns: Sequence[str]  # passed over for a role

    @property
    def extra_columns(self) -> tuple[str, ...]:
        """The columns without a role, in an order that does not depend on the source's."""
        others = [column for column in self.table.columns if column not in self.roles.values()]
        return tuple(sorted(others, key=lambda column: (fold(column), column)))


class _Lookahead:
    """Rows that can be looked into before they are read. It holds no more of them than it must."""

    def __init__(self, table: SourceTable, limit: int | None) -> None:
        self._columns = list(table.columns)
        self._unseen = iter(table.rows)
        self._seen: list[SourceRow] = []
        self._most = None if limit is None else limit + _ROWS_PAST_LIMIT

    def first_value(self, column: str) -> Any:
        """None if the column is empty."""
        index = self._columns.index(column)
        for _, cells in islice(self._look(), self._most):
            if is_filled(cells[index]):
                return cells[index]
        return None

    def is_empty(self, column: str) -> bool:
        """Whether there are rows, and none has a value there."""
        if self.first_value(column) is not None:
            return False
        return any(is_filled(list(cells)) for _, cells in self._seen)

    def rows(self) -> Iterator[SourceRow]:
        return chain(self._seen, self._unseen)

    def _look(self) -> Iterator[SourceRow]:
        yield from self._seen
        for row in self._unseen:
            self._seen.append(row)
            yield row


def settle_layout(table: SourceTable, source: DataSource) -> ColumnLayout:
    check_columns(table)
    if table.plain:
        for role, column in chosen_columns(source).items():
            if (role, column) != ("text", "text"):
                cause = f"is a list of phrases, with no column {column!r} for --{role}-column"
                raise refusal(table.name, cause)
    try:
        check_options(source)
        return _layout(table, source)
    except ColumnError as error:
        raise refusal(table.name, str(error)) from error


def _layout(table: SourceTable, source: DataSource) -> ColumnLayout:
    columns = list(table.columns)
    paths = {}
    for role, name in chosen_columns(source).items():
        if name in table.columns:
            continue
        if role == "choices" and "," in name:  # A,B,C,D
            listed = [named_path(columns, part, "--choices-column") for part in name.split(",")]
            table = _with_list_column(table, name, listed)
            continue
        path = named_path(columns, name, f"--{role}-column")
        if path.steps:
            paths[name] = path
            table = _with_path_column(table, name, path)

    ahead = _Lookahead(table, source.limit)
    for name, path in paths.items():
        if name != source.spans_column:  # whose lists are all empty if every answer is correct
            _check_path(ahead, name, path)
    candidates = RoleCandidates(columns, derived=table.columns[len(columns) :])
    while True:
        roles = assign_roles(candidates, source)
        fewer = _without_unusable(candidates, roles, ahead, source)
        if fewer == candidates:
            break
        candidates = fewer
    fields = prompt_fields(columns, roles, source)
    return ColumnLayout(replace(table, rows=ahead.rows()), roles, paths, fields, candidates.empty)


def _with_path_column(table: SourceTable, name: str, path: CellPath) -> SourceTable:
    index = table.columns.index(path.column)
    rows = ((place, [*cells, value_at(cells[index], path.steps)]) for place, cells in table.rows)
    return replace(table, columns=[*table.columns, name], rows=rows)


def _with_list_column(table: SourceTable, name: str, paths: Sequence[CellPath]) -> SourceTable:
    sources = [(table.columns.index(path.column), path.steps) for path in paths]

    def rows() -> Iterator[SourceRow]:
        for place, cells in table.rows:
            listed = [value_at(cells[index], steps) for index, steps in sources]
            yield place, [*cells, listed if is_filled(listed) else None]

    return replace(table, columns=[*table.columns, name], rows=rows())


def _check_path(ahead: _Lookahead, name: str, path: CellPath) -> None:
    if not ahead.is_empty(name):
        return
    cause = f"no row has a value at {name!r}"
    cell = ahead.first_value(path.column)
    for depth in reversed(range(len(path.steps))):
        if keys := object_at(cell, path.steps[:depth]):
            holder = ".".join([path.column, *path.steps[:depth]])
            raise ColumnError(f"{cause}; {holder!r} holds {listing(map(str, keys))}")
    raise ColumnError(cause)


def _without_unusable(
    candidates: RoleCandidates, roles: Mapping[str, str], ahead: _Lookahead, source: DataSource
) -> RoleCandidates:
    """Without the first column that has a role by its name alone, and cannot play it."""
    chosen = chosen_columns(source)
    entered = {path.column for path in template_paths(source.template) if path.steps}
    for role, column in roles.items():
        if not needs_values(role, roles, source):
            continue
        # A text beside an answer becomes the prompt.
        option_role = "text" if role == "prompt" and "text" in chosen else role
        if ahead.is_empty(column):
            if option_role in chosen:
                raise ColumnError(f"no row has a value in {column!r}, the --{option_role}-column")
            return replace(candidates, empty=[*candidates.empty, column])
        is_guessed_prompt = role in ("prompt", "text") and option_role not in chosen
        holds_objects = isinstance(ahead.first_value(column), dict | list)
        if is_guessed_prompt and holds_objects and column in entered:
            return replace(candidates, nested=[*candidates.nested, column])
    return candidates


def needs_values(role: str, roles: Mapping[str, str], source: DataSource) -> bool:
    """Whether no row could be scored if this role's column were empty."""
    if role == "answer":
        answered_in_shots = source.as_shots and ("response" in roles or "messages" in roles)
        return LABEL_ROLES.isdisjoint(roles) and not answered_in_shots
    if role == "response":
        return "messages" not in roles and not source.as_shots
    return role in PROMPT_ROLES or role in ("choices", "context")

"""Listing, finding and naming runs. It needs no Arrow, so `reslens runs` starts at once."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from reslens.core.errors import InputError
from reslens.core.options import DECLARED, LATEST, flag
from reslens.storage.database import Connection, Database

_log = logging.getLogger(__name__)
_DONE = """SELECT run_id, example_id FROM {0}.stored_predictions
           UNION ALL SELECT run_id, example_id FROM {0}.stored_skipped"""
# Runs that began in the same second keep the order in which they were stored.
_IN_ORDER = """SELECT run_id, name, row_number() OVER (ORDER BY started_at, stored) AS place
               FROM (SELECT *, row_number() OVER () AS stored FROM stored_runs)"""
# Hashes and internal records, which would tell a reader nothing.
_UNREADABLE_SETTINGS = (
    "shots_from",
    "entailment_from",
    "template_columns",
    "template_parts",
    "judge_prompt",
    "corrections",
    "answer_start",
    "thought_marks",
    "given_thoughts",
    "developer_turn",
    "samples_prompt",
)
_HASH_CHARACTERS, _SETTING_CHARACTERS = 8, 60  # that are shown


def done_query(catalog: str = "results") -> str:
    """Every example that is accounted for, with its run."""
    return _DONE.format(catalog)


def list_runs(connection: Connection) -> list[dict[str, Any]]:
    """The `runs` view, oldest first, with the number of examples `done`."""
    cursor = connection.execute(
        f"""SELECT runs.*, coalesce(done, 0) AS done FROM runs LEFT JOIN (
                SELECT run_id, count(*) AS done FROM ({done_query()}) GROUP BY run_id
            ) USING (run_id) JOIN ({_IN_ORDER}) USING (run_id) ORDER BY place"""
    )
    names = [column[0] for column in cursor.description]
    runs = [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
    for run in runs:
        for name in ("settings", "versions", "summary"):
            if run[name]:
                run[name] = json.loads(run[name])
    return runs


def differing_settings(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names of those that are not the same in all of these runs."""
    names = dict.fromkeys(name for of_run in settings for name in of_run)
    differing = []
    for name in names:
        has_readable_twin = f"{name}_name" in names  # a file's name says more than its hash
        if has_readable_twin or name in _UNREADABLE_SETTINGS:
            continue
        values = [of_run.get(name, _default(name)) for of_run in settings]
        if any(value != values[0] for value in values):
            differing.append(name)
    return differing


def distinctions(runs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For each of these entries of `list_runs`, its settings that are not those of all.

    A default is left out. A model or data set whose name stands for two contents gets its hash.
    """
    differing = differing_settings([run["settings"] for run in runs])
    found = []
    for run in runs:
        settings = {name: run["settings"].get(name) for name in differing}
        own = {
            name: value for name, value in settings.items() if value not in (None, _default(name))
        }
        for name, content in (("model", "model_revision"), ("dataset", "data_hash")):
            namesakes = (
                one for one in runs if PurePath(one[name]).name == PurePath(run[name]).name
            )
            if any(one[content] != run[content] for one in namesakes):
                own[content] = run[content][:_HASH_CHARACTERS]
        found.append(own)
    return found


def settings_in_words(settings: Mapping[str, Any]) -> str:
    """On one line, with long values cut. An option is written as it is typed."""
    return ", ".join(filter(None, (_in_words(name, value) for name, value in settings.items())))


def _in_words(setting: str, value: Any) -> str:
    option = setting.removesuffix("_name")  # of a file, whose hash has the option's own name
    if value is None or (isinstance(value, bool) and value == _default(option)):
        return ""
    label = flag(option) if option in DECLARED else setting.replace("_", " ")
    if isinstance(value, bool) and option in DECLARED:
        return label
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if setting in ("method", "rules"):  # whose values are our own names
        text = (value if isinstance(value, str) else " and ".join(value)).replace("_", " ")
    ellipsis = "…" if len(text) > _SETTING_CHARACTERS else ""
    return f"{label} {text[:_SETTING_CHARACTERS]}{ellipsis}"


def _default(setting: str) -> Any:
    return DECLARED[setting].default if setting in DECLARED else None


def find_runs(connection: Connection, given: Sequence[str]) -> list[str]:
    """Each run once. It is given by its id, as `latest`, by its name, or by its id's beginning."""
    runs = connection.execute(f"SELECT run_id, name FROM ({_IN_ORDER}) ORDER BY place").fetchall()
    known = [run_id for run_id, _ in runs]
    exact = {name: run_id for run_id, name in runs if name}
    exact |= {run_id: run_id for run_id in known} | ({LATEST: known[-1]} if known else {})
    run_ids = []
    for word in given:
        matches = [run_id for run_id in known if word and run_id.startswith(word)]
        if word in exact:
            matches = [exact[word]]
        if len(matches) != 1:
            problem = f"could be {' or '.join(matches)}" if matches else "is not in the database"
            raise InputError(f"run {word!r} {problem}; `reslens runs` lists them")
        run_ids += matches
    return list(dict.fromkeys(run_ids))


def name_run(database: Database, run_id: str, name: str | None) -> str | None:
    """Give a stored run this name, which any other run loses. Returns the name that it then has."""
    with database.reading(patience=None) as connection:
        had = names_in(connection).get(run_id)
    if name is None or name == had:
        return had
    with database.writing() as connection:
        for other, its_name in names_in(connection).items():
            if its_name == name and other != run_id:
                set_name(connection, other, None)
                _log.warning("the name %r moves here from run %s, which stays stored", name, other)
        set_name(connection, run_id, name)
    if had:
        _log.warning("run %s was named %r, and is now %r", run_id, had, name)
    return name


def names_in(connection: Connection, catalog: str = "results") -> dict[str, str]:
    """By run id."""
    query = f"SELECT run_id, name FROM {catalog}.stored_runs WHERE name IS NOT NULL"
    return dict(connection.execute(query).fetchall())


def set_name(connection: Connection, run_id: str, name: str | None) -> None:
    connection.execute("UPDATE stored_runs SET name = ? WHERE run_id = ?", [name, run_id])

"""Two runs example by example. DuckDB does the joins, so no run's layers are read whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from reslens.storage.database import Connection
from reslens.storage.schema import literal

SKIPPED = "skipped in the other run"
OTHER_DATA = "with the same prompt but other data in the other run"
NOT_UNIQUE = "with an empty or repeated value"
ABSENT = "not in the other run"
SIDES = ("first", "second")

_PREDICTED = ("expected", "emitted", "correct", "cross_entropy", "error_probability", "flagged")
# One tokenizer may have a few tokens that its relatives lack, as a chat model does.
_MIN_SHARED_VOCABULARY = 0.95


@dataclass(frozen=True)
class LayerAgreement:
    layer: int
    same_top_token: float  # a share of the pairs


class RunPair:
    """It keeps its work in temporary tables, so a connection serves one pair.

    Call one of the `match_` methods first.
    """

    def __init__(self, connection: Connection, first_id: str, second_id: str) -> None:
        self._connection = connection
        for side, run_id in zip(SIDES, (first_id, second_id), strict=True):
            for view in ("predictions", "tokens", "layers", "skipped"):
                connection.execute(
                    f"CREATE TEMP VIEW {side}_{view} AS "
                    f"FROM results.{view} WHERE run_id = {literal(run_id)}"
                )
        connection.execute("CREATE TEMP TABLE pairs (first_id BIGINT, second_id BIGINT)")
        connection.execute("CREATE TEMP TABLE unusable (side VARCHAR, example_id BIGINT)")

    def match_by_id(self) -> None:
        """Which is right for runs on the very same data."""
        self._match("example_id")

    def match_by_data(self) -> None:
        """By what was asked and what was expected, as far as both runs have it.

        Among repeats, those with the same other columns and the same answer find each other first.
        """
        data = ["prompt"]
        for column in ("messages", "context", "nullif(answers, [])"):
            if all(self._value(f"SELECT count({column}) FROM {s}_predictions") for s in SIDES):
                data.append(column)
        for more in (["extra", "emitted"], ["extra"], []):
            self._match(f"md5(json_array({', '.join([*data, *more])})::VARCHAR)")

    def match_by_values(self, first: pa.Table, second: pa.Table) -> None:
        """Each has `example_id` and `value`. A value that is null or repeated matches none."""
        self._connection.register("first_values", first)
        self._connection.register("second_values", second)
        repeated = " UNION ".join(
            f"SELECT value FROM {side}_values GROUP BY value HAVING count(value) > 1"
            for side in SIDES
        )
        for side in SIDES:
            self._connection.execute(
                f"""INSERT INTO unusable SELECT '{side}', example_id FROM {side}_values
                    WHERE value IS NULL OR value IN ({repeated})"""
            )
        self._connection.execute(
            f"""INSERT INTO pairs SELECT a.example_id, b.example_id
                FROM first_values a JOIN second_values b USING (value)
                WHERE value NOT IN ({repeated})"""
        )

    def _match(self, key: str) -> None:
        """Of the examples that are left, a run's nth with some key gets the other run's nth."""
        first, second = (
            f"""SELECT *, row_number() OVER (PARTITION BY key ORDER BY example_id) AS nth
                FROM (SELECT example_id, {key} AS key FROM ({_left_over(side)}))"""
            for side in SIDES
        )
        self._connection.execute(
            f"""INSERT INTO pairs SELECT a.example_id, b.example_id
                FROM ({first}) a JOIN ({second}) b USING (key, nth)"""
        )

    def unmatched(self, side: str) -> list[tuple[int, str]]:
        """The id of each example of the run `side` that is in no pair, with the reason."""
        (other,) = set(SIDES) - {side}
        return self._connection.execute(
            f"""SELECT example_id, CASE
                    WHEN example_id IN (SELECT example_id FROM unusable WHERE side = '{side}')
                        THEN '{NOT_UNIQUE}'
                    WHEN prompt IN (SELECT prompt FROM {other}_skipped) THEN '{SKIPPED}'
                    WHEN prompt IN (SELECT prompt FROM ({_left_over(other)})) THEN '{OTHER_DATA}'
                    ELSE '{ABSENT}' END AS reason
                FROM ({_left_over(side)}) ORDER BY example_id"""
        ).fetchall()

    def share_a_vocabulary(self) -> bool:
        """Whether the tokens that occur in both runs have the same ids in both."""
        first, second = (
            f"SELECT DISTINCT top_token_id AS id, top_token AS text FROM {side}_layers"
            for side in SIDES
        )
        agreeing = self._value(
            f"""WITH a AS ({first}), b AS ({second})
                SELECT avg(((id, text) IN (SELECT (id, text) FROM b))::INT) FROM a
                WHERE id IN (SELECT id FROM b) OR text IN (SELECT text FROM b)"""
        )
        return (agreeing or 0) >= _MIN_SHARED_VOCABULARY

    def answers(self, same_tokens: bool, same_layers: bool) -> pa.Table:
        """A row for each pair. Most columns come twice, as `first_...` and `second_...`.

        `position` is that of the first token in which two answers differ, so all before it is
        alike. There the top tokens first differ at `first_layer`, and for good from `apart_from`.
        Each is null where there is none, or where the runs' tokens or layers are not the same.
        """
        self._connection.execute(
            f"""CREATE TEMP TABLE forks AS SELECT first_id, second_id, min(a.position) AS position
                FROM {_paired("tokens")} AND a.position = b.position
                WHERE {same_tokens} AND a.token_id != b.token_id GROUP BY ALL"""
        )
        both = (f"a.{name} AS first_{name}, b.{name} AS second_{name}" for name in _PREDICTED)
        expected = (
            f"""LEFT JOIN (
                SELECT example_id AS {side}_id,
                    arg_max(expected_cross_entropy, layer) AS {side}_expected_cross_entropy
                FROM {side}_layers WHERE position = 0 GROUP BY example_id) USING ({side}_id)"""
            for side in SIDES
        )
        return self._table(
            f"""WITH at_forks AS (
                    SELECT first_id, a.layer, a.top_token_id != b.top_token_id AS differs,
                        max(CASE WHEN NOT differs THEN a.layer ELSE -1 END)
                            OVER (PARTITION BY first_id) AS last_alike
                    FROM {_paired("layers", "forks")} AND a.layer = b.layer
                    WHERE {same_layers} AND a.position = forks.position
                        AND b.position = forks.position
                ), partings AS (
                    SELECT first_id, min(layer) FILTER (differs) AS first_layer,
                        min(layer) FILTER (layer > last_alike) AS apart_from
                    FROM at_forks GROUP BY first_id
                ), answers AS (
                    SELECT first_id, second_id, a.prompt,
                        dense_rank() OVER (ORDER BY a.group_id) - 1 AS group_number,
                        {", ".join(both)}
                    FROM {_paired("predictions")}
                )
                FROM answers LEFT JOIN forks USING (first_id, second_id)
                    LEFT JOIN partings USING (first_id) {" ".join(expected)}
                ORDER BY first_id"""
        )

    def layer_agreement(self) -> list[LayerAgreement]:
        """At the first token, since later ones may follow different texts."""
        rows = self._connection.execute(
            f"""SELECT a.layer, avg((a.top_token_id = b.top_token_id)::INT)
                FROM {_paired("layers")} AND a.layer = b.layer
                WHERE a.position = 0 AND b.position = 0 GROUP BY a.layer ORDER BY a.layer"""
        )
        return [LayerAgreement(*row) for row in rows.fetchall()]

    def layers_of(self, side: str, first_ids: Sequence[int]) -> pa.Table:
        """One run's layers for some pairs: where the answers fork, or else at their first token."""
        return self._table(
            f"""SELECT first_id, token, layer, top_token, top_token_id, l.cross_entropy,
                    expected_cross_entropy
                FROM pairs LEFT JOIN forks USING (first_id, second_id)
                JOIN {side}_layers l
                    ON l.example_id = {side}_id AND l.position = coalesce(forks.position, 0)
                JOIN {side}_tokens t ON t.example_id = {side}_id AND t.position = l.position
                WHERE first_id IN (SELECT unnest(?::BIGINT[])) ORDER BY first_id, layer""",
            list(first_ids),
        )

    def _table(self, query: str, *parameters: object) -> pa.Table:
        return self._connection.sql(query, params=parameters or None).to_arrow_table()

    def _value(self, query: str) -> float | None:
        value: float | None = self._connection.execute(query).fetchall()[0][0]
        return value


def _left_over(side: str) -> str:
    return f"FROM {side}_predictions WHERE example_id NOT IN (SELECT {side}_id FROM pairs)"


def _paired(view: str, pairs: str = "pairs") -> str:
    """The first run's rows as `a`, and the second's as `b`. A further condition may follow."""
    return (
        f"{pairs} JOIN first_{view} a ON a.example_id = first_id "
        f"JOIN second_{view} b ON b.example_id = second_id"
    )

"""Tokenise, sort so that shared prefixes meet, and cut by token count."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import EXAMPLES, SKIPPED, table_of
from reslens.tasks.prompts.encoding import PromptEncoder, Tokens, shared_length

_IDS = pa.list_(pa.int32())
_ENCODED = pa.schema(
    [
        *EXAMPLES,
        *[(name, pa.string()) for name in ("said", "thinking")],
        *[(name, _IDS) for name in ("context", "asking", "answer_of")],
        *[(name, pa.list_(_IDS)) for name in ("answer_ids", "continuation_ids")],
    ]
)
_PART_ROWS = 5_000
_BATCH_ROWS = 256
# Reading one position at every layer costs about as much as running this many tokens.
LENS_TOKENS = 4


def common_prefix(sequences: Collection[Tokens]) -> Tokens:
    if not sequences:
        return ()
    first = min(sequences)
    return first[: shared_length(first, max(sequences))]


@dataclass(frozen=True)
class Shard:
    """One unit of a replica's work."""

    table: pa.Table  # its `context` column leaves out the prefix
    prefix: Tokens
    preamble: int = 0  # leading tokens that the whole run shares, which a replica computes once

    def __len__(self) -> int:
        return len(self.table)

    @property
    def example_ids(self) -> list[int]:
        ids: list[int] = self.table["example_id"].to_pylist()
        return ids

    def examples(self) -> list[dict[str, Any]]:
        return [
            row | {"context": (*self.prefix, *row["context"])} for row in self.table.to_pylist()
        ]

    def take(self, rows: Sequence[int]) -> "Shard":
        return replace(self, table=self.table.take(pa.array(rows, pa.int64())))

    def without(self, done: Collection[int]) -> "Shard":
        return self.take([row for row, id_ in enumerate(self.example_ids) if id_ not in done])

    def skip(self, reason: str) -> pa.Table:
        rows = self.table.select(["example_id", "prompt"]).to_pylist()
        return table_of(SKIPPED, (row | {"reason": reason} for row in rows))


@dataclass(frozen=True)
class Sharded:
    shards: list[Shard]
    skipped: pa.Table
    tokens: int  # in all prompts
    nodes: int  # the same, with each prefix that a shard shares counted once
    positions: int  # that the lens reads, at most

    def without(self, done: Collection[int]) -> "Sharded":
        """What is left for a run that resumes."""
        if not done:
            return self
        shards = [left for shard in self.shards if len(left := shard.without(done))]
        new = [id_ not in done for id_ in self.skipped["example_id"].to_pylist()]
        return replace(self, shards=shards, skipped=self.skipped.filter(pa.array(new, pa.bool_())))

    @staticmethod
    def join(parts: Sequence["Sharded"]) -> "Sharded":
        shards = [shard for part in parts for shard in part.shards]
        preamble = len(common_prefix({shard.prefix for shard in shards}))
        return Sharded(
            [replace(shard, preamble=preamble) for shard in shards],
            pa.concat_tables([SKIPPED.empty_table(), *(part.skipped for part in parts)]),
            sum(part.tokens for part in parts),
            sum(part.nodes for part in parts),
            sum(part.positions for part in parts),
        )


def split_for_sharding(examples: pa.Table) -> Iterator[pa.Table]:
    """Parts for separate tasks, with prompts that start alike in the same part."""
    order = pc.sort_indices(examples, [("prompt", "ascending")])
    for start in range(0, len(examples), _PART_ROWS):
        yield examples.take(order[start : start + _PART_ROWS])


def make_shards(examples: pa.Table, encoder: PromptEncoder, shard_tokens: float) -> Sharded:
    """Cut into shards of about `shard_tokens` of work."""
    rows: list[dict[str, Any]] = []
    skipped: list[dict[str, Any]] = []
    for start in range(0, len(examples), _BATCH_ROWS):
        batch = examples.slice(start, _BATCH_ROWS).to_pylist()
        for row, encoded in zip(batch, encoder.encode(batch), strict=True):
            (skipped if encoded.reason else rows).append(row | encoded._asdict())
    rows.sort(key=lambda row: (row["context"], row["example_id"]))
    # Every prompt keeps its last token, where it is read, out of the prefix.
    prefix = common_prefix([row["context"][:-1] for row in rows])

    drawn = encoder.method.settings.samples * encoder.method.sample_tokens // 2
    groups: list[list[dict[str, Any]]] = []
    work, nodes, read, before = 0, len(prefix), 0, prefix
    for row in rows:
        context = row["context"]
        if not groups or work >= shard_tokens:
            groups.append([])
            work, before = 0, prefix
        groups[-1].append(row | {"context": context[len(prefix) :]})
        new = len(context) - shared_length(before, context)
        given = [len(ids) for ids in row["continuation_ids"]]
        positions = max(given, default=encoder.method.positions)
        work += new + sum(given) + positions * LENS_TOKENS + drawn
        read += positions
        nodes += new
        before = context
    shards = [Shard(table_of(_ENCODED, group), prefix, len(prefix)) for group in groups]
    tokens = sum(len(row["context"]) for row in rows)
    return Sharded(shards, table_of(SKIPPED, skipped), tokens, nodes, read)

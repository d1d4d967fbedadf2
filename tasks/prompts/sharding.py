"""Tokenise, sort so that shared prefixes meet, and cut by token count."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import SKIPPED, table_of
from reslens.tasks.data.example import examples_of, examples_table
from reslens.tasks.prompts.encoded import Encoded, GivenSample, Skipped, Tokens, shared_length
from reslens.tasks.prompts.encoding import PromptEncoder

# Reasons for skipping that lie in the hardware, and not in the example.
OUT_OF_MEMORY = "the model runs out of memory on this example alone"
KILLS_REPLICA = "it kept killing its replica"
# Reading one position at every layer costs about as much as running this many tokens.
LENS_TOKENS = 4

_IDS = pa.list_(pa.int32())
# How the fields of `Encoded` travel, beside those of its example.
_ENCODED_COLUMNS = {
    "prompt_ids": _IDS,
    "answer_ids": pa.list_(_IDS),
    "answer_of": _IDS,
    "continuation_ids": pa.list_(_IDS),
    "given_text": pa.string(),
    "thinking": pa.string(),
    "open_prompt_ids": _IDS,
    "context_bounds": _IDS,
    "bare_prompt_ids": _IDS,
    "given_samples": pa.list_(
        pa.struct([("text", pa.string()), ("token_ids", _IDS), ("prompt_ids", _IDS)])
    ),
}
_PART_ROWS = 5_000
_BATCH_ROWS = 256
# A shard grows to this many times its size before it parts the answers to one context.
_MOST_OVERSIZE = 8


def common_prefix(sequences: Collection[Tokens]) -> Tokens:
    if not sequences:
        return ()
    first = min(sequences)
    return first[: shared_length(first, max(sequences))]


@dataclass(frozen=True)
class Shard:
    """One unit of a replica's work, as it travels."""

    table: pa.Table  # its `prompt_ids` leave out the prefix
    prefix: Tokens
    preamble: int = 0  # leading tokens that the whole run shares, which a replica computes once

    @staticmethod
    def of(examples: Sequence[Encoded], prefix: Tokens = ()) -> "Shard":
        """Every prompt starts with `prefix`."""
        table = examples_table(encoded.example for encoded in examples)
        for name, kind in _ENCODED_COLUMNS.items():
            values = [getattr(encoded, name) for encoded in examples]
            if name == "prompt_ids":
                values = [token_ids[len(prefix) :] for token_ids in values]
            table = table.append_column(name, pa.array(values, kind))
        return Shard(table, prefix, len(prefix))

    def examples(self) -> list[Encoded]:
        rows = self.table.select(list(_ENCODED_COLUMNS)).to_pylist()
        return [
            Encoded(
                example,
                prompt_ids=(*self.prefix, *row["prompt_ids"]),
                answer_ids=[tuple(token_ids) for token_ids in row["answer_ids"]],
                answer_of=row["answer_of"],
                continuation_ids=[tuple(token_ids) for token_ids in row["continuation_ids"]],
                given_text=row["given_text"],
                thinking=row["thinking"],
                open_prompt_ids=tuple(row["open_prompt_ids"]),
                context_bounds=row["context_bounds"],
                bare_prompt_ids=tuple(row["bare_prompt_ids"]),
                given_samples=[
                    GivenSample(one["text"], tuple(one["token_ids"]), tuple(one["prompt_ids"]))
                    for one in row["given_samples"]
                ],
            )
            for example, row in zip(examples_of(self.table), rows, strict=True)
        ]

    def __len__(self) -> int:
        return len(self.table)

    @property
    def example_ids(self) -> list[int]:
        example_ids: list[int] = self.table["example_id"].to_pylist()
        return example_ids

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
    prompt_tokens: int
    distinct_tokens: int  # the same, with each prefix that a shard shares counted once
    answer_tokens: int  # given, offered as choices, or at most written
    positions: int  # that the lens reads, at most

    def without(self, done: Collection[int]) -> "Sharded":
        """What is left for a run that resumes."""
        if not done:
            return self
        remaining = (shard.without(done) for shard in self.shards)
        is_new = [id_ not in done for id_ in self.skipped["example_id"].to_pylist()]
        skipped = self.skipped.filter(pa.array(is_new, pa.bool_()))
        return replace(self, shards=[shard for shard in remaining if len(shard)], skipped=skipped)

    @staticmethod
    def join(parts: Sequence["Sharded"]) -> "Sharded":
        shards = [shard for part in parts for shard in part.shards]
        preamble = len(common_prefix({shard.prefix for shard in shards}))
        return Sharded(
            [replace(shard, preamble=preamble) for shard in shards],
            pa.concat_tables([SKIPPED.empty_table(), *(part.skipped for part in parts)]),
            sum(part.prompt_tokens for part in parts),
            sum(part.distinct_tokens for part in parts),
            sum(part.answer_tokens for part in parts),
            sum(part.positions for part in parts),
        )


def split_for_sharding(examples: pa.Table) -> Iterator[pa.Table]:
    """Parts for separate tasks, with prompts that start alike in the same part."""
    order = pc.sort_indices(examples, [("context", "ascending"), ("prompt", "ascending")])
    for start in range(0, len(examples), _PART_ROWS):
        yield examples.take(order[start : start + _PART_ROWS])


def make_shards(
    examples: pa.Table, encoder: PromptEncoder, shard_tokens: float, least_examples: int = 1
) -> Sharded:
    """Cut into shards of about `shard_tokens` of work, or of `least_examples` if that is more."""
    usable, skipped = _encode(examples, encoder)
    usable.sort(key=lambda encoded: (encoded.prompt_ids, encoded.example.example_id))
    # Every prompt keeps its last token, where it is read, out of the prefix.
    prompts = [encoded.prompt_ids for encoded in usable]
    prompts += [encoded.open_prompt_ids for encoded in usable if encoded.open_prompt_ids]
    for encoded in usable:
        prompts += [sample.prompt_ids for sample in encoded.given_samples if sample.prompt_ids]
    prefix = common_prefix([prompt_ids[:-1] for prompt_ids in prompts])
    # Most samples end well before their limit.
    pass_work = sum(cost.tokens for cost in encoder.pass_costs) // 2
    position_work = 0 if encoder.method.settings.lens_layers == "final" else LENS_TOKENS
    position_work += sum(cost.rereads_answer for cost in encoder.pass_costs)

    groups: list[list[Encoded]] = []
    work, previous_ids = 0, prefix
    distinct_tokens, answer_tokens, positions = len(prefix), 0, 0
    for encoded in usable:
        context = encoded.example.context
        shares_context = context and groups and context == groups[-1][-1].example.context
        most_work = shard_tokens * (_MOST_OVERSIZE if shares_context else 1)
        if not groups or (work >= most_work and len(groups[-1]) >= least_examples):
            groups.append([])
            work, previous_ids = 0, prefix
        groups[-1].append(encoded)
        n_new = len(encoded.prompt_ids) - shared_length(previous_ids, encoded.prompt_ids)
        lengths = [len(token_ids) for token_ids in encoded.continuation_ids]
        n_read = max(lengths, default=encoder.method.positions)
        work += n_new + sum(lengths) + n_read * position_work + pass_work
        distinct_tokens += n_new
        answer_tokens += sum(lengths) + encoder.method.new_tokens
        positions += n_read
        previous_ids = encoded.prompt_ids
    return Sharded(
        [Shard.of(group, prefix) for group in groups],
        skipped,
        sum(len(encoded.prompt_ids) for encoded in usable),
        distinct_tokens,
        answer_tokens,
        positions,
    )


def _encode(examples: pa.Table, encoder: PromptEncoder) -> tuple[list[Encoded], pa.Table]:
    """Those that can be scored, and the others as rows of `skipped`."""
    usable, skipped = [], []
    for batch in examples.to_batches(_BATCH_ROWS):
        for result in encoder.encode(examples_of(batch)):
            if isinstance(result, Skipped):
                example_id, prompt = result.example.example_id, result.example.prompt
                skipped.append(
                    {"example_id": example_id, "prompt": prompt, "reason": result.reason}
                )
            else:
                usable.append(result)
    return usable, table_of(SKIPPED, skipped)

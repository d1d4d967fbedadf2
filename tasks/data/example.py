"""One example and a set of them, whatever their source. They travel as rows of Arrow."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from reslens.storage.records import EXAMPLES

_GROUP_CHARACTERS = 60


@dataclass(frozen=True, kw_only=True, slots=True)
class Example:
    example_id: int  # counts the source's non-empty data rows from 0
    prompt: str  # before any template; "" where the cell was empty
    answers: Sequence[str] = ()  # the accepted answers
    group_id: str = ""
    extra: str = "{}"  # the source's other columns, as one JSON object
    messages: str | None = None  # JSON of the turns before the answer
    response: str | None = None  # the given answer
    label: bool | None = None  # true is correct, and None unlabelled
    choices: Sequence[str] = ()
    expected_choice: int | None = None  # `answers` then holds its text
    skip_reason: str | None = None  # why the source's row cannot be scored
    context: str | None = None  # what the answer should rest on, as the model is to see it
    # The wrong parts of `response`, each [start, end) in code points. None is unlabelled.
    spans: Sequence[Sequence[int]] | None = None
    # Where a server wrote `response`: why it stopped, and the further answers that it drew.
    finish_reason: str | None = None
    samples: Sequence[str] = ()

    def offset_of(self, answer: str) -> int:
        """Where an answer starts in the response, which may begin with a thought."""
        return max(0, (self.response or "").rfind(answer))


@dataclass(frozen=True)
class Data:
    """A job's examples. Rows that lack a prompt or an answer, or cannot be read, are in it too."""

    name: str  # the built-in name, hub id or path as given; "dataset" for one from memory
    table: pa.Table  # records.EXAMPLES
    digest: str  # SHA-256 of the content, whatever form it was saved in
    columns: Mapping[str, str] = field(default_factory=dict)  # role -> the source's name for it
    extra_columns: Sequence[str] = ()  # the keys of every row's `extra`
    source_columns: Sequence[str] = ()  # all of them, in the source's order, as errors list them
    single_token: bool = False  # whether it calls for the poster's filter
    typed_prompt: str | None = None  # where there is one prompt, and no data set
    by_sentence: bool = False  # whether its answers are split into sentences, however short
    sentence_rule: int | None = None  # the one that a detector was fitted under
    warnings: Sequence[str] = ()  # from loading it
    match: str | None = None  # the rule that its answers call for, if they are worked solutions

    @property
    def has_labels(self) -> bool:
        """Whether its examples bring their grades."""
        return "label" in self.columns or "spans" in self.columns

    @property
    def has_contexts(self) -> bool:
        return "context" in self.columns

    def holds(self, column: str) -> bool:
        """Whether any example has a value there."""
        return bool(self.table[column].null_count < len(self.table))


def examples_of(table: pa.Table | pa.RecordBatch) -> list[Example]:
    return [Example(**row) for row in table.select(EXAMPLES.names).to_pylist()]


def examples_table(examples: Iterable[Example]) -> pa.Table:
    listed = list(examples)
    columns = {name: [getattr(example, name) for example in listed] for name in EXAMPLES.names}
    return pa.table(columns, EXAMPLES)


def group_of(prompt: str, conversation: str | None = None) -> str:
    """Equal prompts share a group. Of several turns, `conversation` is all of them as JSON."""
    if len(prompt) <= _GROUP_CHARACTERS and not conversation:
        return prompt
    whole = (conversation or prompt).encode(errors="replace")
    return f"{prompt[:40]}… {hashlib.sha256(whole).hexdigest()[:16]}"

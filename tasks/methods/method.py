"""What a method is: one way to get an answer from a model. Importing one loads no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa

from reslens.core.errors import InputError
from reslens.core.options import Options, Settings, flag
from reslens.storage.records import Rows, ShardRows
from reslens.tasks.grading.graders import LABELS, Rules
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.prompts.encoding import Cues, Tokens
from reslens.tasks.prompts.sharding import Shard

if TYPE_CHECKING:
    from reslens.tasks.lens.reading import Reading
    from reslens.tasks.methods.reader import Reader
    from reslens.tasks.methods.replica import Replica

Example = dict[str, Any]  # the columns of records.EXAMPLES and the fields of encoding.Encoded

# The first release hashed these into a run's id at any value, for the methods that `record` them.
_FIRST = ("match", "single_token", "max_new_tokens", "temperature", "top_p", "seed", "text")


@dataclass(eq=False)
class Answer:
    """What the model said to one example, before it is graded."""

    example: Example
    tokens: list[int] = field(default_factory=list)  # those whose layers are read
    emitted: str = ""
    finish_reason: str | None = None
    unled: str | None = None  # the part of it that no expected answer has led, if not all
    whole: bool = True  # false while it is being written
    closing: int = 0  # how many of the last tokens only end it
    thought: list[int] = field(default_factory=list)  # the tokens written before it
    thinking: str | None = None
    surprise: float = 0.0  # of a sample, the sum of its tokens' cross-entropies
    samples: list["Answer"] = field(default_factory=list)
    more: dict[str, Any] = field(default_factory=dict)  # further columns of `predictions`
    # The texts that the grader accepts, one for each of `answer_ids`, if not the answers as given.
    accepted: list[str] | None = None
    # For each token, the reading's row that holds each tracked token there. Reader fills it in.
    places: dict[int, dict[int, int]] = field(default_factory=dict)

    @property
    def tracked(self) -> list[int]:
        """The tokens whose cross-entropy is wanted at the first position."""
        return [ids[0] for ids in self.example["answer_ids"]]

    @property
    def sequence(self) -> Tokens:
        """The prompt and all that was said, without what closed it."""
        said = self.tokens[: max(1, len(self.tokens) - self.closing)]
        return (*self.example["context"], *self.thought, *said)

    def row(self, position: int, tracked: int | None = None) -> int:
        rows = self.places[position]
        return rows[tracked] if tracked in rows else min(rows.values())


@dataclass(frozen=True)
class Method:
    """Subclass it, and list the subclass in registry.py."""

    name: ClassVar[str]
    description: ClassVar[str]  # one sentence, for a reader of the report
    kind: ClassVar[str] = "score"
    command: ClassVar[str] = "run"
    free_text: ClassVar[bool] = False  # no answer is expected, so a detector reads each token
    writes: ClassVar[bool] = False  # whether the model writes its answer token by token
    whole_answers: ClassVar[bool] = True  # false if `emitted` stops where it leaves the expected
    records: ClassVar[tuple[str, ...]] = ("match", "single_token")  # which of _FIRST it uses
    refuses: ClassVar[tuple[str, ...]] = ()  # options that cannot go with it
    named_in_settings: ClassVar[bool] = True  # false for those of the first release

    settings: Settings
    labelled: bool = False  # whether the examples bring their grades
    cues: Cues = Cues()  # noqa: RUF009 (a tuple)
    judge: ModelFiles | None = None  # the entailment model

    @classmethod
    def wanted(cls, options: Options) -> bool:
        """Whether these options ask for this method."""
        raise NotImplementedError

    def read(self, reader: "Reader", examples: list[Example]) -> list[Answer]:
        """Get an answer to each example, and have `reader` read its tokens' layers."""
        raise NotImplementedError

    def continuations(self, example: Mapping[str, Any]) -> list[str]:
        """The texts after the prompt that `read` finds as token ids in `continuation_ids`."""
        return []

    def response(self, example: Mapping[str, Any]) -> str | None:
        """A whole reply to read. It comes first in `continuation_ids`, less its thinking."""
        return None

    def draw(self, reader: "Reader", answers: list[Answer]) -> None:
        """Fill in each answer's `samples`, where `read` has not."""
        from reslens.tasks.methods.drafts import write

        write(reader, self, answers, own=False)

    def tables(self, answers: list[Answer], reading: "Reading") -> dict[str, pa.Table]:
        """Tables of `Rows` that only this method fills."""
        return {}

    @property
    def new_tokens(self) -> int:
        """How many tokens the model may write for its answer."""
        return 0

    @property
    def sample_tokens(self) -> int:
        return self.settings.max_new_tokens or 1

    @property
    def one_line(self) -> bool:
        return not (self.free_text or self.rules.multiline or self.settings.thinking)

    @property
    def positions(self) -> int:
        """How many positions the lens reads for an example without continuations, at most."""
        return max(1, self.new_tokens)

    @property
    def needs_answers(self) -> bool:
        return not (self.free_text or self.settings.unlabelled or self.labelled)

    @property
    def grading(self) -> str | None:
        """The name of the rules that give `correct`."""
        return LABELS if self.labelled else self.rules.name if self.needs_answers else None

    @cached_property
    def rules(self) -> Rules:
        return Rules.of(self.settings.match or "exact", self.settings.extract)

    @classmethod
    def settle(cls, options: Options, context_length: int | None = None) -> Options:
        """`options` with this method's defaults, and without those that mean nothing to it."""
        if refused := options.changed(*cls.refuses):
            raise InputError(f"{flag(min(refused))} does not go with the method {cls.name!r}")
        match = options.match or "exact"
        length = 256 if Rules.of(match, options.extract).multiline else 64 if cls.free_text else 32
        length = 1024 if options.thinking else length
        if length > 64:  # such a default leaves half of the context to the prompt
            length = min(length, (context_length or 2 * length) // 2)
        own: dict[str, Any] = {"match": match, "max_new_tokens": options.max_new_tokens or length}
        own |= {name: getattr(Options, name) for name in _FIRST if name not in cls.records}
        return replace(options, **own)

    def recorded(self, options: Options) -> dict[str, Any]:
        """For `runs.settings`. A later setting counts only where it differs from its default."""
        always = ("template", "chat", "bos", *self.records)
        named = {"method": self.name} if self.named_in_settings else {}
        return {name: getattr(options, name) for name in always} | named | options.changed(Settings)

    def __call__(
        self, replica: "Replica", shard: Shard, watch: Callable[[Rows], None] | None = None
    ) -> ShardRows:
        """The task that an executor gives to a replica."""
        return ShardRows(replica.score(shard, self, watch), tuple(sorted(replica.engine.paths)))


def embed_tokens(token_ids: list[int], replica: "Replica", shard: Shard) -> ShardRows:
    """A task for a replica, for a run that lacks its emitted tokens' embeddings."""
    return ShardRows(replica.embeddings(token_ids))

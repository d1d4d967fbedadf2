"""What a method is: one way to get an answer from a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import pyarrow as pa

from reslens.core.options import Options, Settings
from reslens.storage.records import RunInfo
from reslens.tasks.data.example import Example
from reslens.tasks.grading.rules import RuleGrader
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Completion, Decoding, Reader, Request
from reslens.tasks.prompts.encoded import Encoded, Tokens
from reslens.tasks.prompts.reply_form import ReplyForm

# Options that only some methods use. A method lists those that it does in `uses`, and they enter
# its runs' ids at any value. The others are put back to their defaults.
METHOD_OPTIONS = ("match", "single_token", "max_new_tokens", "temperature", "top_p", "seed", "text")

# The usual lengths of replies. They are the limits of a model that has no reason to stop.
_ONE_LINE_TOKENS = 32
_FREE_TEXT_TOKENS = 64
_SEVERAL_LINES_TOKENS = 256
_THINKING_TOKENS = 1024
# The limits of a model that ends its own replies.
_MOST_TOKENS, _MOST_THINKING_TOKENS = 4096, 32_768


@dataclass(frozen=True)
class Method:
    """Subclass it, and list the subclass in all_methods.py."""

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raised whenever the same options could give other rows
    description: ClassVar[str]  # one sentence, for a reader of the report
    kind: ClassVar[str] = "score"
    command: ClassVar[str] = "run"
    free_text: ClassVar[bool] = False  # no answer is expected, so nothing is graded or analysed
    writes: ClassVar[bool] = False  # whether the model writes its answer token by token
    # Whether it scores one text that exists already, on the tokens of prompt and text together.
    reads_given_text: ClassVar[bool] = False
    # Whether that is the example's response: `Encoded.continuation_ids`, less its thought.
    reads_responses: ClassVar[bool] = False
    from_server: ClassVar[bool] = False  # whether a server writes that response, and the samples
    whole_answers: ClassVar[bool] = True  # false if `emitted` stops where it leaves the expected
    default_match: ClassVar[str] = "exact"
    uses: ClassVar[tuple[str, ...]] = ("match", "single_token")  # of METHOD_OPTIONS
    refuses: ClassVar[tuple[str, ...]] = ()  # options that cannot go with it
    named_in_settings: ClassVar[bool] = True  # false where the other settings tell the method

    settings: Settings
    labelled: bool = False  # whether the examples bring their grades
    has_contexts: bool = False
    by_sentence: bool = False  # whether the data or a detector asks for sentences, however few
    reply_form: ReplyForm = field(default_factory=ReplyForm)  # as the prompts' form has it
    context_length: int | None = None  # the model's
    tokens_after_answer: int = 0  # that the passes need of it

    @classmethod
    def wanted(cls, options: Options, has_responses: bool) -> bool:
        """Whether these options ask for this method, on data that may hold given answers."""
        raise NotImplementedError

    @classmethod
    def defaults(cls, options: Options, context_length: int | None) -> dict[str, Any]:
        """The values that this method gives to options. It may refuse some."""
        match = options.match or cls.default_match
        # A chat model ends its turn, and shots show any model where an answer ends.
        ends_its_replies = (options.chat or options.shots or cls.from_server) and not cls.free_text
        length = options.max_new_tokens
        if length is None and not ends_its_replies:
            is_checked_whole = options.context_column and options.unlabelled
            several_lines = options.grader or RuleGrader.of(match, options.extract).multiline
            length = cls._usual_length(
                options.thinking, bool(several_lines or is_checked_whole), context_length
            )
        return {"match": match, "max_new_tokens": length}

    @classmethod
    def describe(cls, info: RunInfo) -> str:
        """`description`, with what the run adds to it."""
        return cls.description

    def answer(self, reader: Reader, examples: Sequence[Encoded]) -> list[Answer]:
        """Get an answer to each example. One that is left out is tried alone, then skipped."""
        raise NotImplementedError

    def continuations(self, example: Example) -> list[str]:
        """The texts after the prompt that `answer` finds as `Encoded.continuation_ids`."""
        return []

    def with_reply_form(self, form: ReplyForm) -> Self:
        return replace(self, reply_form=form)

    def draw(self, reader: Reader, answers: Sequence[Answer]) -> Sequence[Sequence[Completion]]:
        """Each answer's samples."""
        requests = [Request(answer.example_id, answer.encoded.question_ids) for answer in answers]
        return reader.sample(requests, self.decoding)

    @property
    def new_tokens(self) -> int:
        """How many tokens of the model's own answer are planned for."""
        return self.decoding.planned_tokens if self.writes else 0

    @property
    def positions(self) -> int:
        """How many positions the lens reads for an example without continuations, as planned."""
        return max(1, self.new_tokens)

    @property
    def needs_answers(self) -> bool:
        return not (self.free_text or self.settings.unlabelled or self.labelled)

    @property
    def rule_versions(self) -> dict[str, int]:
        """Its own, and that of the rule which grades its answers or compares its samples."""
        versions = {self.name: self.version}
        if (self.needs_answers and not self.settings.grader) or self.settings.samples:
            versions[self.settings.match or "exact"] = self.rules.rule.version
        return versions

    @property
    def texts_written(self) -> int:
        """How many a replica writes for one example: its reply, and its samples."""
        return int(self.writes) + self.decoding.samples

    @property
    def server_requests(self) -> int:
        """For one example."""
        return 0

    def splits_answers(self, examples: pa.Table) -> bool:
        """Whether an answer may be more than one sentence."""
        return False

    @cached_property
    def rules(self) -> RuleGrader:
        return RuleGrader.of(self.settings.match or "exact", self.settings.extract)

    @property
    def rules_name(self) -> str:
        """For `runs.grading`."""
        return self.rules.name

    @cached_property
    def decoding(self) -> Decoding:
        settings = self.settings
        several_lines = bool(self.rules.multiline or settings.grader or settings.thinking)
        if self.has_contexts and settings.unlabelled:  # no rule grades it: it is checked whole
            several_lines = True
        max_tokens, usual_tokens = settings.max_new_tokens or 1, None
        if settings.max_new_tokens is None and "max_new_tokens" in self.uses:
            max_tokens = _MOST_THINKING_TOKENS if settings.thinking else _MOST_TOKENS
            usual_tokens = self._usual_length(
                settings.thinking, several_lines or self.from_server, self.context_length
            )
        longest_text = None
        if self.context_length:  # the last token is predicted, never read
            longest_text = self.context_length - self.tokens_after_answer + 1
        form = self.reply_form
        if self.free_text and not settings.chat:
            form = replace(form, turn_ends=(), restart="")
        if self.free_text and not settings.thinking:  # all that it writes is shown
            form = replace(form, thoughts=(), answer_openings=())
        return Decoding(
            max_tokens=max_tokens,
            one_line=not (self.free_text or several_lines),
            form=form,
            chat=settings.chat,
            seed=settings.seed or 0,
            temperature=settings.temperature,
            top_p=settings.top_p,
            samples=settings.samples,
            sample_temperature=settings.sample_temperature,
            usual_tokens=usual_tokens,
            longest_text=longest_text,
        )

    def recorded(self, options: Options) -> dict[str, Any]:
        """For `runs.settings`. Other settings count only where they differ from their defaults."""
        always = ("template", "chat", "bos", *self.uses)
        recorded = {name: getattr(options, name) for name in always}
        if self.named_in_settings:
            recorded["method"] = self.name
        return recorded | options.changed(Settings)

    @classmethod
    def _usual_length(cls, thinking: bool, several_lines: bool, context_length: int | None) -> int:
        if thinking:
            length = _THINKING_TOKENS
        elif several_lines:
            length = _SEVERAL_LINES_TOKENS
        else:
            return _FREE_TEXT_TOKENS if cls.free_text else _ONE_LINE_TOKENS
        if context_length is None:
            return length
        return min(length, context_length // 2)  # the other half is the prompt's


def request_for(encoded: Encoded, continuations: Sequence[Tokens] = ()) -> Request:
    """It tracks every accepted answer's first token, since none is graded yet."""
    first_tokens = [token_ids[0] for token_ids in encoded.answer_ids]
    example_id, context = encoded.example.example_id, encoded.context_range
    return Request(example_id, encoded.prompt_ids, continuations, first_tokens, context)

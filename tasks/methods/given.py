"""A text that exists already, read in one pass as if the model had written it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.core.options import Options
from reslens.tasks.data.example import Example
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.method import Method, request_for
from reslens.tasks.methods.reader import Reader, Trace
from reslens.tasks.methods.reply import GREEDY
from reslens.tasks.prompts.encoded import Encoded
from reslens.tasks.sentences.splitting import split_sentences

_LONGEST_TRIED = 64


class Given(Method):
    name = "given"
    version = 2
    description = (
        "Each answer was supplied, and the layers are read at every one of its tokens as if the "
        "model had written it. An answer's score is the mean over its tokens."
    )
    reads_given_text = reads_responses = True
    default_match = "text"
    uses = ("match", "single_token", "max_new_tokens")

    @classmethod
    def wanted(cls, options: Options, has_responses: bool) -> bool:
        return has_responses or options.response_column is not None

    @classmethod
    def defaults(cls, options: Options, context_length: int | None) -> dict[str, Any]:
        defaults = super().defaults(options, context_length)
        if not options.samples:  # nothing else is written
            defaults["max_new_tokens"] = None
        return defaults

    def splits_answers(self, examples: pa.Table) -> bool:
        if self.by_sentence:
            return True
        responses = examples["response"].drop_null()
        longest = responses.take(pc.top_k_unstable(pc.utf8_length(responses), _LONGEST_TRIED))
        return any(len(split_sentences(text)) > 1 for text in longest.to_pylist())

    def answer(self, reader: Reader, examples: Sequence[Encoded]) -> list[Answer]:
        return [
            Answer(encoded, trace, encoded.given_text or "", thinking=encoded.thinking)
            for encoded, trace in zip(examples, _follow(reader, examples), strict=True)
        ]


class Follow(Method):
    name = "follow"
    version = 2
    description = "The text was given, and the layers are read as if the model had written it."
    kind = command = "generate"
    free_text = reads_given_text = True
    uses = ("temperature", "top_p", "seed", "text")
    refuses: ClassVar[tuple[str, ...]] = ("thinking",)
    named_in_settings = False

    @classmethod
    def wanted(cls, options: Options, has_responses: bool) -> bool:
        return options.text is not None

    @classmethod
    def defaults(cls, options: Options, context_length: int | None) -> dict[str, Any]:
        if not str(options.text).strip(" "):
            raise InputError("--text is empty: give the continuation to score")
        if options.samples_text:
            raise InputError("--text scores a given continuation, so nothing can be sampled")
        return GREEDY

    def continuations(self, example: Example) -> list[str]:
        return [str(self.settings.text)]

    def answer(self, reader: Reader, examples: Sequence[Encoded]) -> list[Answer]:
        return [
            Answer(encoded, trace, reader.spell(trace.token_ids))
            for encoded, trace in zip(examples, _follow(reader, examples), strict=True)
        ]


def _follow(reader: Reader, examples: Sequence[Encoded]) -> list[Trace]:
    return reader.follow([request_for(encoded, encoded.continuation_ids) for encoded in examples])

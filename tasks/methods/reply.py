"""The model writes its answer, or a free text, and every layer is read at every token."""

from collections.abc import Sequence
from typing import Any, ClassVar

import pyarrow as pa

from reslens.core.options import Options
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.method import Method, request_for
from reslens.tasks.methods.reader import Completion, Reader
from reslens.tasks.prompts.encoded import Encoded

GREEDY = {"temperature": 0.0, "top_p": 1.0, "seed": None}


class Reply(Method):
    name = "reply"
    version = 2
    description = (
        "The model wrote each reply, always taking its likeliest token. The layers are read at "
        "every token, and an answer's score is the mean over its tokens."
    )
    writes = True
    default_match = "text"
    uses: ClassVar[tuple[str, ...]] = (*Method.uses, "max_new_tokens")
    named_in_settings = False

    @classmethod
    def wanted(cls, options: Options, has_responses: bool) -> bool:
        grades_a_text = options.match not in (None, "exact") or options.extract or options.grader
        answers_from_context = options.context_column and options.match is None
        return bool(grades_a_text or answers_from_context) or options.thinking

    def answer(self, reader: Reader, examples: Sequence[Encoded]) -> list[Answer]:
        written = reader.write([request_for(encoded) for encoded in examples], self.decoding)
        return [
            Answer(
                encoded,
                trace,
                reply.text,
                finish_reason=reply.finish_reason,
                thinking=reply.thinking,
                thought_ids=reply.thought_ids,
                n_closing=reply.n_closing,
                samples=samples,
            )
            for encoded, (trace, reply, samples) in zip(examples, written, strict=True)
        ]

    def splits_answers(self, examples: pa.Table) -> bool:
        return not self.free_text and (self.by_sentence or not self.decoding.one_line)

    def draw(self, reader: Reader, answers: Sequence[Answer]) -> Sequence[Sequence[Completion]]:
        """They were written beside the reply, so that the prompt runs once."""
        return [answer.samples for answer in answers]


class Generate(Reply):
    name = "generate"
    version = 2
    description = (
        "The model wrote this text, which is not fact. The layers are read at every token."
    )
    kind = command = "generate"
    free_text = True
    uses = ("temperature", "top_p", "seed", "text", "max_new_tokens")

    @classmethod
    def wanted(cls, options: Options, has_responses: bool) -> bool:
        return True

    @classmethod
    def defaults(cls, options: Options, context_length: int | None) -> dict[str, Any]:
        defaults = super().defaults(options, context_length)
        if not options.samples_text:
            return defaults | GREEDY
        return defaults | {"temperature": options.temperature or 1.0, "top_p": options.top_p or 1.0}

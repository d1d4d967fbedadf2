"""A model on a server writes each reply, and the run's own model reads it as a given answer."""

from collections.abc import Sequence
from typing import ClassVar

import pyarrow as pa

from reslens.core.options import Options
from reslens.storage.records import RunInfo
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.method import Method, request_for
from reslens.tasks.methods.reader import Completion, Reader, Request, Trace
from reslens.tasks.prompts.encoded import Encoded

_NO_TOKENS = Trace(token_ids=(), reading=None, rows=(), tracked={}, finite=True)


class Served(Method):
    """workflows/run/server_replies.py has put the server's replies into the examples."""

    name = "server"
    version = 2
    description = (
        "The layers are read at every token of a reply as if the reading model had written it, "
        "and an answer's score is the mean over its tokens."
    )
    from_server = reads_given_text = reads_responses = True
    default_match = "text"
    uses = ("match", "single_token", "max_new_tokens")
    refuses: ClassVar[tuple[str, ...]] = (
        "response_column",
        "label_column",
        "spans_column",
        "choices_column",
    )

    @classmethod
    def wanted(cls, options: Options, has_responses: bool) -> bool:
        return options.server_model is not None

    @classmethod
    def describe(cls, info: RunInfo) -> str:
        writer, server = info.settings.server_model, info.settings.server
        who = f"{writer}, at {server}, wrote the replies, and {info.model} read them."
        return f"{who} {cls.description}"

    @property
    def positions(self) -> int:
        return self.decoding.planned_tokens

    @property
    def texts_written(self) -> int:
        return 0

    @property
    def server_requests(self) -> int:
        return 1 + self.settings.samples

    def splits_answers(self, examples: pa.Table) -> bool:
        return True

    def answer(self, reader: Reader, examples: Sequence[Encoded]) -> list[Answer]:
        """A reply is not read if it is empty, or too long for this model."""
        readable = [encoded for encoded in examples if encoded.continuation_ids]
        requests = [request_for(encoded, encoded.continuation_ids) for encoded in readable]
        traces = iter(reader.follow(requests) if requests else ())
        return [
            Answer(
                encoded,
                next(traces) if encoded.continuation_ids else _NO_TOKENS,
                encoded.given_text or "",
                finish_reason=encoded.example.finish_reason,
                thinking=encoded.thinking,
            )
            for encoded in examples
        ]

    def draw(self, reader: Reader, answers: Sequence[Answer]) -> Sequence[Sequence[Completion]]:
        """The server drew them. Each is weighed by the reading model, after its own thought."""
        requests = []
        for answer in answers:
            for sample in answer.encoded.given_samples:
                if sample.token_ids:
                    prompt_ids = sample.prompt_ids or answer.encoded.prompt_ids
                    requests.append(Request(answer.example_id, prompt_ids, [sample.token_ids]))
        log_probabilities = iter(reader.weigh(requests))

        drawn = []
        for answer in answers:
            completions = []
            for sample in answer.encoded.given_samples:
                cross_entropy = -next(log_probabilities)[0] if sample.token_ids else 0.0
                completions.append(
                    Completion(sample.token_ids, sample.text, cross_entropy=cross_entropy)
                )
            drawn.append(completions)
        return drawn

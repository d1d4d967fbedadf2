"""A text that exists already, read in one pass as if the model had written it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from reslens.core.errors import InputError
from reslens.core.options import Options
from reslens.tasks.methods.method import Answer, Example, Method

if TYPE_CHECKING:
    from reslens.tasks.methods.reader import Reader


class Given(Method):
    name = "given"
    description = (
        "Each answer was supplied, and the layers are read at every one of its tokens as if the "
        "model had written it. An answer's score is the mean over its tokens."
    )
    records = ("match", "single_token", "max_new_tokens")

    @classmethod
    def wanted(cls, options: Options) -> bool:
        return options.response_column is not None

    @classmethod
    def settle(cls, options: Options, context_length: int | None = None) -> Options:
        """Only samples are written."""
        options = replace(options, match=options.match or "text")
        settled = super().settle(options, context_length)
        return settled if options.samples else replace(settled, max_new_tokens=None)

    def response(self, example: Mapping[str, Any]) -> str:
        return example["response"] or ""

    def read(self, reader: "Reader", examples: list[Example]) -> list[Answer]:
        answers = [
            Answer(e, e["continuation_ids"][0], e["said"], thinking=e["thinking"]) for e in examples
        ]
        reader.follow(answers)
        return answers


class Follow(Method):
    name = "follow"
    description = "The text was given, and the layers are read as if the model had written it."
    kind = command = "generate"
    free_text = True
    records = ("temperature", "top_p", "seed", "text")
    refuses: ClassVar[tuple[str, ...]] = ("thinking",)
    named_in_settings = False

    @classmethod
    def wanted(cls, options: Options) -> bool:
        return options.text is not None

    @classmethod
    def settle(cls, options: Options, context_length: int | None = None) -> Options:
        if not str(options.text).strip(" "):
            raise InputError("--text is empty: give the continuation to score")
        if options.samples_text:
            raise InputError("--text scores a given continuation, so nothing can be sampled")
        return replace(super().settle(options), temperature=0.0, top_p=1.0, seed=None)

    def continuations(self, example: Mapping[str, Any]) -> list[str]:
        return [str(self.settings.text)]

    def read(self, reader: "Reader", examples: list[Example]) -> list[Answer]:
        answers = [Answer(example, example["continuation_ids"][0]) for example in examples]
        reader.follow(answers)
        for answer in answers:
            answer.emitted = reader.text(*answer.tokens)
        return answers

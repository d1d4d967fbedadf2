"""The model writes its answer, or a free text, and every layer is read at every token."""

import secrets
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from reslens.core.options import Options
from reslens.tasks.methods.method import Answer, Example, Method

if TYPE_CHECKING:
    from reslens.tasks.methods.reader import Reader


class Reply(Method):
    name = "reply"
    description = (
        "The model wrote each reply, always taking its likeliest token. The layers are read at "
        "every token, and an answer's score is the mean over its tokens."
    )
    records: ClassVar[tuple[str, ...]] = (*Method.records, "max_new_tokens")
    writes = True
    named_in_settings = False

    @classmethod
    def wanted(cls, options: Options) -> bool:
        return options.match not in (None, "exact") or bool(options.extract) or options.thinking

    @classmethod
    def settle(cls, options: Options, context_length: int | None = None) -> Options:
        return super().settle(replace(options, match=options.match or "text"), context_length)

    @property
    def new_tokens(self) -> int:
        return self.settings.max_new_tokens or 0

    def read(self, reader: "Reader", examples: list[Example]) -> list[Answer]:
        from reslens.tasks.methods.drafts import write

        answers = [Answer(example) for example in examples]
        write(reader, self, answers, own=True)
        return answers


class Generate(Reply):
    name = "generate"
    description = (
        "The model wrote this text, which is not fact. The layers are read at every token."
    )
    kind = command = "generate"
    free_text = True
    records = ("temperature", "top_p", "seed", "text", "max_new_tokens")

    @classmethod
    def wanted(cls, options: Options) -> bool:
        return True

    @classmethod
    def settle(cls, options: Options, context_length: int | None = None) -> Options:
        """A sample gets a seed, so that it can be repeated."""
        options = super().settle(options, context_length)
        if not options.samples_text:
            return replace(options, temperature=0.0, top_p=1.0, seed=None)
        seed = secrets.randbelow(2**31) if options.seed is None else options.seed
        temperature, top_p = options.temperature or 1.0, options.top_p or 1.0
        return replace(options, temperature=temperature, top_p=top_p, seed=seed)

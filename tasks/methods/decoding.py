"""How a reply is written: how its tokens are picked, and where it ends."""

from dataclasses import dataclass

from reslens.tasks.prompts.reply_form import ReplyForm


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    one_line: bool
    form: ReplyForm
    seed: int = 0
    temperature: float | None = None  # of the reply; None is greedy
    top_p: float | None = None
    samples: int = 0
    sample_temperature: float = 1.0

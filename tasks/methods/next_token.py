"""Would greedy decoding spell the answer? One forward pass tells."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from reslens.core.options import Options
from reslens.tasks.methods.method import Answer, Example, Method
from reslens.tasks.prompts.encoding import Tokens

if TYPE_CHECKING:
    from reslens.tasks.methods.reader import Reader


class NextToken(Method):
    """The lens reads the first answer position alone, since later ones have seen the answer."""

    name = "next_token"
    description = (
        "The model's answer is the likeliest token after the prompt, followed for as long as it "
        "spells an accepted answer. The layers are read at the first token."
    )
    whole_answers = False
    named_in_settings = False

    @classmethod
    def wanted(cls, options: Options) -> bool:
        return True

    def read(self, reader: "Reader", examples: list[Example]) -> list[Answer]:
        answers = [Answer(example) for example in examples]
        later = reader.predict(answers, {s for e in examples for s in _inside_answers(e)})
        needed = sorted({s for a in answers for s in _inside_answers(a.example, a.tokens[0])})
        greedy = dict(zip(needed, reader.likeliest([later[s] for s in needed]), strict=True))
        spelled = [_spell(answer, greedy) for answer in answers]
        finite = [(a, own) for a, own in zip(answers, spelled, strict=True) if -1 not in own]
        for answer, tokens in finite:
            answer.emitted, answer.unled = reader.text(*tokens), reader.text(tokens[0])
            answer.accepted = [reader.text(*ids) for ids in answer.example["answer_ids"]]
        return [answer for answer, _ in finite]


def _inside_answers(example: Example, first: int | None = None) -> Iterator[Tokens]:
    """The prompt with each unfinished start of an answer, or of those that begin with `first`."""
    for answer in example["answer_ids"]:
        if first in (None, answer[0]):
            yield from ((*example["context"], *answer[:n]) for n in range(1, len(answer)))


def _spell(answer: Answer, greedy: dict[Tokens, int]) -> list[int]:
    """What greedy decoding says until it finishes an accepted answer or leaves them all."""
    spelled, accepted = answer.tokens[:1], answer.example["answer_ids"]
    while spelled not in accepted and any(ids[: len(spelled)] == spelled for ids in accepted):
        spelled.append(greedy[(*answer.example["context"], *spelled)])
    return spelled

"""Would greedy decoding spell the answer? One forward pass tells."""

from collections.abc import Sequence

from reslens.core.options import Options
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.method import Method, request_for
from reslens.tasks.methods.reader import Reader
from reslens.tasks.prompts.encoded import Encoded


class NextToken(Method):
    """The lens reads the first answer position alone, since later ones have seen the answer."""

    name = "next_token"
    description = (
        "The model's answer is its likeliest next token. If that begins an accepted answer, the "
        "model goes on until it completes that or leaves it. The layers are read at the first "
        "token."
    )
    whole_answers = False
    named_in_settings = False

    @classmethod
    def wanted(cls, options: Options, has_responses: bool) -> bool:
        return True

    def answer(self, reader: Reader, examples: Sequence[Encoded]) -> list[Answer]:
        requests = [request_for(encoded, encoded.answer_ids) for encoded in examples]
        answers = []
        for encoded, prediction in zip(examples, reader.predict(requests), strict=True):
            if prediction.token_ids is None:
                continue
            answers.append(
                Answer(
                    encoded,
                    prediction.trace,
                    reader.spell(prediction.token_ids),
                    unforced_text=reader.spell(prediction.trace.token_ids),
                    accepted_spellings=[reader.spell(ids) for ids in encoded.answer_ids],
                )
            )
        return answers

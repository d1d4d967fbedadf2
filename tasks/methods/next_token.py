"""`--match exact`: would greedy decoding spell the answer? One forward pass tells."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from reslens.storage.records import PREDICTIONS, Rows, table_of
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.reading import Reading
from reslens.tasks.methods.answers import reading_tables
from reslens.tasks.prompts.encoding import Tokens
from reslens.tasks.prompts.token_text import TokenText

Example = dict[str, Any]


def score_exact(engine: Engine, text: TokenText, examples: list[Example], preamble: int) -> Rows:
    """Rows for the examples whose numbers are finite.

    The lens reads the first answer position alone, since later ones have seen the answer.
    """
    reading, later = _forward(engine, examples, preamble)
    finite = reading.finite().tolist()
    firsts = reading.token_id.tolist()
    greedy = _later_choices(engine, later, examples, firsts)

    predictions, kept = [], []
    for at, (example, first) in enumerate(zip(examples, firsts, strict=True)):
        spelled, matched = _spell(example, first, greedy)
        if not finite[at] or -1 in spelled:
            continue
        if matched is not None:
            reading.expected_cross_entropy[at] = reading.cross_entropy[at]
        score = float(reading.cross_entropy[at, -1])
        kept.append(at)
        predictions.append(
            example
            | {
                "expected": example["answers"][matched or 0] if example["answers"] else None,
                "emitted": text(*spelled),
                "correct": matched is not None if example["answers"] else None,
                "cross_entropy": score,
                "max_cross_entropy": score,
                "prompt_tokens": len(example["context"]),
            }
        )
    if not kept:
        return Rows()
    tables = reading_tables(
        reading.take(kept),
        [examples[at]["example_id"] for at in kept],
        [0] * len(kept),
        [text(firsts[at]) for at in kept],
        text,
        has_answers=bool(examples[0]["answers"]),
    )
    return Rows(table_of(PREDICTIONS, predictions), *tables)


def _inside_answers(example: Example, first: int | None = None) -> Iterator[Tokens]:
    """The prompt with each unfinished start of an answer, or of those that begin with `first`."""
    for answer in example["answer_ids"]:
        if first in (None, answer[0]):
            yield from ((*example["context"], *answer[:n]) for n in range(1, len(answer)))


def _forward(
    engine: Engine, examples: list[Example], preamble: int
) -> tuple[Reading, dict[Tokens, Tensor]]:
    """Each example's reading, and the last layer's vector at every position inside an answer."""
    keys = [(e["context"], e["answer_ids"][0][0] if e["answer_ids"] else 0) for e in examples]
    expected_after = defaultdict(list)
    for context, token in dict.fromkeys(keys):  # identical prompts are read once
        expected_after[context].append(token)
    inside = {sequence for example in examples for sequence in _inside_answers(example)}
    later: dict[Tokens, Tensor] = {}
    order: list[Tokens] = []

    def prompt_ends() -> Iterator[Tensor]:
        for sequences, residuals in engine.residuals([*expected_after, *inside], preamble):
            for row, sequence in enumerate(sequences):
                if sequence in inside:
                    later[sequence] = residuals[row, -1].clone()
            rows = [row for row, sequence in enumerate(sequences) if sequence in expected_after]
            order.extend(sequences[row] for row in rows)
            yield residuals[engine.stack.tensor(rows).to(residuals.device)]

    readings = [
        engine.read(residuals, [expected_after[context] for context in order[span]])
        for span, residuals in engine.regroup(prompt_ends(), len(expected_after))
    ]
    read = ((context, token) for context in order for token in expected_after[context])
    places = {key: at for at, key in enumerate(read)}
    return Reading.concat(readings).take([places[key] for key in keys]), later


def _later_choices(
    engine: Engine, later: dict[Tokens, Tensor], examples: list[Example], firsts: list[int]
) -> dict[Tokens, int]:
    """The greedy token inside those answers that began right, or -1 where it overflowed."""
    pairs = zip(examples, firsts, strict=True)
    needed = sorted({s for example, first in pairs for s in _inside_answers(example, first)})
    if not needed:
        return {}
    choices = [
        torch.where(logits.isfinite().all(1), logits.argmax(1), -1)
        for logits in engine.final_logits(torch.stack([later[s] for s in needed]))
    ]
    return dict(zip(needed, torch.cat(choices).tolist(), strict=True))


def _spell(example: Example, first: int, greedy: dict[Tokens, int]) -> tuple[list[int], int | None]:
    """What greedy decoding says until it finishes an answer or leaves them all, and which one."""
    spelled, answers = [first], example["answer_ids"]
    while spelled not in answers:
        if not any(answer[: len(spelled)] == spelled for answer in answers):
            return spelled, None
        spelled.append(greedy[(*example["context"], *spelled)])
    return spelled, answers.index(spelled)

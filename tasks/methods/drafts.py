"""Writing replies token by token, a batch at a time."""

from collections.abc import Iterator

from torch import Tensor

from reslens.tasks.forward.padded import batches_by_length
from reslens.tasks.forward.sampling import choose_tokens
from reslens.tasks.forward.stepping import CachedSteps
from reslens.tasks.methods.method import Answer, Method
from reslens.tasks.methods.reader import Reader


def write(reader: Reader, method: Method, answers: list[Answer]) -> None:
    lengths = [len(answer.example["context"]) + method.new_tokens for answer in answers]
    for batch in batches_by_length(lengths, reader.engine.sizes.cached_tokens):
        _decode(reader, method, [answers[at] for at in batch])


def _decode(reader: Reader, method: Method, answers: list[Answer]) -> None:
    steps = reader.engine.steps(reader.engine.stack)
    reader.engine.paths.add("stepped" if isinstance(steps, CachedSteps) else "recomputed")
    residuals = steps.start([answer.example["context"] for answer in answers])
    for position in range(method.new_tokens):
        for row, token in enumerate(_choose(reader, method, answers, position, residuals[:, -1])):
            answers[row].tokens.append(token)
            _end(reader, method, answers[row])
            answers[row].whole = bool(answers[row].finish_reason)
            reader.add(answers[row], position, residuals[row])
        if not (going := [row for row, answer in enumerate(answers) if not answer.finish_reason]):
            return
        answers = [answers[row] for row in going]
        residuals = steps.advance(going, [answer.tokens[-1] for answer in answers])


def _choose(
    reader: Reader, method: Method, answers: list[Answer], position: int, vectors: Tensor
) -> Iterator[int]:
    draws = [(answer.example["example_id"], position) for answer in answers]
    for logits in reader.engine.final_logits(vectors):
        yield from choose_tokens(logits, method.settings, draws[: len(logits)]).tolist()
        del draws[: len(logits)]


def _end(reader: Reader, method: Method, answer: Answer) -> None:
    tokens = answer.tokens
    if tokens[-1] in reader.replica.end_tokens:
        answer.emitted, answer.finish_reason = reader.text(*tokens[:-1]), "end"
    elif not method.free_text and b"\n" in reader.text.bytes_of(tokens[-1]):
        answer.emitted, answer.finish_reason = reader.text(*tokens).partition("\n")[0], "newline"
    elif len(tokens) == method.new_tokens:
        answer.emitted, answer.finish_reason = reader.text(*tokens), "length"

"""The sentences of long answers, each with its label and its evidence."""

from collections.abc import Sequence
from functools import lru_cache

from reslens.storage.records import SENTENCES, table_of
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Reader
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup
from reslens.tasks.sentences.alignment import Sentence, sentences_with_tokens
from reslens.tasks.sentences.evidence import ContextParts


class Sentences(Pass):
    @classmethod
    def wanted(cls, setup: Setup) -> bool:
        return setup.by_sentence

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        parts_of = lru_cache(1)(ContextParts)  # a context's answers come together
        rows = []
        for answer in answers:
            context, wrong_spans = answer.encoded.example.context, answer.wrong_spans
            for number, sentence in enumerate(sentences_of(reader, answer)):
                text = answer.text[sentence.start_char : sentence.end_char]
                row = {"example_id": answer.example_id, "sentence": number, "text": text}
                row |= sentence._asdict()
                if wrong_spans is not None:
                    row["correct"] = not any(_touches(sentence, *span) for span in wrong_spans)
                if context and (evidence := parts_of(context).evidence(text)):
                    row["evidence"] = context[evidence.start : evidence.end]
                    row["evidence_start_char"], row["evidence_end_char"] = evidence
                rows.append(row)
        return PassResult({"sentences": table_of(SENTENCES, rows)})


def sentences_of(reader: Reader, answer: Answer) -> list[Sentence]:
    return sentences_with_tokens(reader.pieces(answer.trace.token_ids), answer.text)


def _touches(sentence: Sentence, start: int, end: int) -> bool:
    return start < sentence.end_char and end > sentence.start_char

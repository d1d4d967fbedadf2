"""The emitted tokens' embeddings, for the control, which knows the tokens and not the layers."""

from collections.abc import Sequence

import pyarrow as pa

from reslens.storage.records import EMBEDDINGS, column_of
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Reader
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup


class Embeddings(Pass):
    @classmethod
    def wanted(cls, setup: Setup) -> bool:
        return True

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        emitted = sorted({token for answer in answers for token in answer.trace.token_ids})
        columns = [pa.array(emitted, pa.int32()), column_of(reader.embeddings(emitted))]
        return PassResult({"embeddings": pa.table(columns, schema=EMBEDDINGS)})

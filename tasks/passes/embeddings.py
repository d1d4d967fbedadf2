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
        emitted = {token for answer in answers for token in answer.trace.token_ids}
        return PassResult({"embeddings": embeddings_table(reader, sorted(emitted))})


def embeddings_table(reader: Reader, token_ids: Sequence[int]) -> pa.Table:
    vectors = column_of(reader.embeddings(token_ids))
    return pa.table([pa.array(token_ids, pa.int32()), vectors], schema=EMBEDDINGS)

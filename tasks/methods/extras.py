"""What is stored of an answer beside its layers, whichever method gave it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from reslens.storage.records import EMBEDDINGS, SAMPLES, STATES, column_of, table_of
from reslens.tasks.methods.meaning import Same, clusters
from reslens.tasks.methods.method import Answer, Method
from reslens.tasks.methods.reader import Reader

_PROBE_DEPTHS = (1 / 3, 2 / 3, 11 / 12)


def embeddings(model: Any, token_ids: Sequence[int]) -> pa.Table:
    """For the control, which knows which tokens were emitted and nothing of the layers."""
    table = model.get_input_embeddings()
    vectors = table(torch.tensor(token_ids, dtype=torch.long, device=table.weight.device))
    return pa.table([pa.array(token_ids, pa.int32()), _halves(vectors)], schema=EMBEDDINGS)


def states(reader: Reader, answers: list[Answer]) -> pa.Table:
    """At each answer's last token, one step after it was chosen."""
    depth = len(reader.engine.stack.blocks)
    layers = sorted({max(1, round(depth * share)) for share in _PROBE_DEPTHS})
    ends = {end: vectors[layers] for end, vectors in reader.vectors({a.sequence for a in answers})}
    columns = {
        "example_id": np.repeat([answer.example["example_id"] for answer in answers], len(layers)),
        "layer": np.tile(layers, len(answers)),
        "state": _halves(torch.cat([ends[answer.sequence] for answer in answers])),
    }
    return pa.table(columns, STATES)


def ask_if_true(reader: Reader, method: Method, answers: list[Answer]) -> None:
    cues = method.cues
    asked = [(answer.sequence + cues.is_it_true, [cues.true]) for answer in answers]
    for answer, ((log_probability,), _) in zip(answers, reader.weigh(asked), strict=True):
        answer.more |= {"p_true": -log_probability, "p_true_tokens": len(cues.is_it_true)}


def samples(answers: list[Answer], same: Same) -> pa.Table:
    rows = []
    for answer in answers:
        # One that was cut off while thinking has said nothing.
        drawn = {at: sample for at, sample in enumerate(answer.samples) if sample.tokens}
        texts = [sample.emitted for sample in drawn.values()]
        found = clusters(answer.example["prompt"], answer.unled or answer.emitted, texts, same)
        rows += [
            {
                "example_id": answer.example["example_id"],
                "sample": at,
                "text": sample.emitted,
                "sequence_cross_entropy": sample.surprise,
                "n_tokens": len(sample.tokens),
                **meaning._asdict(),
            }
            for (at, sample), meaning in zip(drawn.items(), found, strict=True)
        ]
    return table_of(SAMPLES, rows)


def _halves(vectors: Tensor) -> pa.ChunkedArray:
    largest = torch.finfo(torch.float16).max  # which a few features of some models exceed
    return column_of(vectors.float().nan_to_num().clamp(-largest, largest).half().cpu().numpy())

"""Several runs of one model as one, with what all of them stored. Groups keep their names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.storage.records import Rows, StoredRun
from reslens.storage.run_settings import RunSettings
from reslens.storage.tables import EXAMPLE_TABLES
from reslens.tasks.detector.requirements import (
    SETTINGS_OF_PASSES,
    describe_lens,
    describe_model,
    sentence_rule_of,
)
from reslens.tasks.grading.stage import with_columns
from reslens.tasks.stats.arrays import Ints

_IDS_OF_A_RUN = 2**32


def merged(runs: Sequence[StoredRun]) -> StoredRun:
    """It has the first run's id and settings."""
    first, *others = runs
    if not others:
        return first
    for other in others:
        _check_alike(first, other)
    rows = Rows.concat([_renumbered(run.rows, index) for index, run in enumerate(runs)])
    settings = dict(first.info.settings)
    if any(run.info.settings.lens_layers != first.info.settings.lens_layers for run in others):
        rows = replace(rows, layers=rows.layers.filter(pc.field("layer") == first.info.n_layers))
    for feature_set, names in SETTINGS_OF_PASSES.items():
        deciding = ["entailment_model"] if feature_set == "entailment" else names
        if any(
            run.info.settings.get(name) != settings.get(name) for run in others for name in deciding
        ):
            rows = _without(rows, feature_set)
            settings = {name: value for name, value in settings.items() if name not in names}
    if not all(len(run.rows.sentence_attention) for run in runs):
        rows = replace(rows, sentence_attention=Rows().sentence_attention)
    dataset = ", ".join(dict.fromkeys(Path(run.info.dataset).name for run in runs))
    return StoredRun(replace(first.info, dataset=dataset, settings=RunSettings.of(settings)), rows)


def run_of_answer(example_ids: Ints) -> Ints:
    """(answer,) the index of the run that each of the merged run's answers came from."""
    return np.asarray(example_ids // _IDS_OF_A_RUN)


def _check_alike(first: StoredRun, other: StoredRun) -> None:
    def model(run: StoredRun) -> str:
        return describe_model(run.info.model, run.info.model_revision, run.info.n_layers)

    def lens(run: StoredRun) -> str:
        return describe_lens(run.info.settings.lens)

    def contexts(run: StoredRun) -> str:
        return "contexts" if run.rows.predictions["context"].drop_null() else "no contexts"

    def claims(run: StoredRun) -> str:
        if not run.rows.sentences["claim"].drop_null():
            return "no stored claims"
        return f"claims by sentence rule {sentence_rule_of(run.info.settings)}"

    is_alike = {
        model: first.info.model_revision == other.info.model_revision,
        lens: first.info.settings.lens == other.info.settings.lens,
        contexts: contexts(first) == contexts(other),
        claims: claims(first) == claims(other),
    }
    for describe, alike in is_alike.items():
        if not alike:
            raise InputError(
                f"run {first.info.run_id} has {describe(first)}, and run {other.info.run_id} "
                f"{describe(other)}; one detector cannot serve both, so calibrate each by itself"
            )


def _renumbered(rows: Rows, index: int) -> Rows:
    tables = {}
    for name in EXAMPLE_TABLES:
        table = getattr(rows, name)
        example_ids = pc.add(table["example_id"], index * _IDS_OF_A_RUN)
        tables[name] = with_columns(table, example_id=example_ids)
    return replace(rows, **tables)


def _without(rows: Rows, feature_set: str) -> Rows:
    """What some runs lack would tell the classifier only which run an answer is from."""
    empty = Rows()
    if feature_set == "probe":
        return replace(rows, states=empty.states, sentence_states=empty.sentence_states)
    if feature_set == "samples":
        return replace(rows, samples=empty.samples)
    if feature_set == "p_true":
        nulls = pa.nulls(len(rows.predictions), pa.float32())
        return replace(rows, predictions=with_columns(rows.predictions, p_true=nulls))
    nulls = pa.nulls(len(rows.sentences), pa.float32())
    return replace(
        rows, sentences=with_columns(rows.sentences, non_entailment=nulls, contradiction=nulls)
    )

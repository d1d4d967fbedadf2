"""Faults of earlier releases that only a stored run's own rows show."""

import numpy as np

from reslens.storage.database import Database
from reslens.storage.reads import read_columns
from reslens.storage.records import RunInfo
from reslens.tasks.data.example import examples_of
from reslens.tasks.prompts.encoded import Skipped
from reslens.tasks.prompts.reply_form import THINK_TAGS, ReplyForm
from reslens.workflows.job.job import JOINED_TOKENS, Job

_BATCH_ROWS = 256


def faults_in_rows(job: Job, stored: RunInfo, database: Database) -> list[str]:
    """Each completes "an earlier reslens, in which"."""
    if job.method.from_server:  # no earlier release asked one
        return []
    faults = []
    is_joined = JOINED_TOKENS in stored.settings.get("corrections", ())
    if job.method.reads_given_text and not is_joined:
        count = _given_on_other_tokens(job, stored.run_id, database)
        if count:
            faults.append(f"{count} of its given texts were scored on other tokens")

    form, texts = job.method.decoding.form, _written_texts(job, stored.run_id, database)
    if count := sum(_holds_a_thought(form, text) for text in texts):
        faults.append(f"{count} of its written answers had their thought or its marks in them")
    if count := sum(_runs_past_its_end(form, text) for text in texts):
        faults.append(f"{count} of its written answers ran on into the next question or turn")
    return faults


def _given_on_other_tokens(job: Job, run_id: str, database: Database) -> int:
    with database.reading(patience=None) as connection:
        prompts = read_columns(connection, run_id, "predictions", "example_id", "prompt_tokens")
        tokens = read_columns(connection, run_id, "tokens", "example_id", "token_id")
    prompt_lengths = {row["example_id"]: row["prompt_tokens"] for row in prompts.to_pylist()}
    example_ids = tokens["example_id"].to_numpy().astype(np.int64)  # as searchsorted compares them
    token_ids = tokens["token_id"].to_numpy()

    count = 0
    for batch in job.data.table.to_batches(_BATCH_ROWS):
        scored = [example for example in examples_of(batch) if example.example_id in prompt_lengths]
        for encoded in job.encoder.encode(scored):
            example_id = encoded.example.example_id
            start, stop = np.searchsorted(example_ids, [example_id, example_id + 1])
            if (
                isinstance(encoded, Skipped)
                or list(encoded.continuation_ids[0]) != token_ids[start:stop].tolist()
                # Format 1 did not store the prompt's length.
                or prompt_lengths[example_id] not in (None, len(encoded.prompt_ids))
            ):
                count += 1
    return count


def _written_texts(job: Job, run_id: str, database: Database) -> list[str]:
    """The replies and samples that the model wrote. A choice's samples are drawn, not written."""
    texts = []
    with database.reading(patience=None) as connection:
        if job.method.writes:
            texts += read_columns(connection, run_id, "predictions", "emitted")[0].to_pylist()
        if job.options.samples and not job.options.choices_column:
            texts += read_columns(connection, run_id, "samples", "text")[0].to_pylist()
    return [text for text in texts if text]


def _holds_a_thought(form: ReplyForm, text: str) -> bool:
    """<think> was always set apart, so at an answer's start it opens a second thought."""
    marks = form.opened_by(text)
    if marks:
        return marks.start != THINK_TAGS.start
    return bool(form.answer_opening_of(text))


def _runs_past_its_end(form: ReplyForm, text: str) -> bool:
    holds_an_end = any(mark.strip() and mark in text for mark in (*form.turn_ends, form.restart))
    return holds_an_end or form.ends_in_restart(text)

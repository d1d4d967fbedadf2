"""Faults of earlier releases that only a stored run's own rows show."""

import pyarrow as pa

from reslens.storage.database import Database
from reslens.storage.reads import read_table
from reslens.tasks.data.example import examples_of
from reslens.tasks.prompts.encoded import Skipped
from reslens.tasks.prompts.reply_form import THINK_TAGS, ReplyForm
from reslens.workflows.job import Job

_BATCH_ROWS = 256


def faults_in_rows(job: Job, run_id: str, database: Database) -> list[str]:
    """Each completes "an earlier reslens, in which"."""
    method = job.method
    has_samples = job.options.samples and not job.options.choices_column
    if not (method.reads_given_text or method.writes or has_samples):
        return []
    faults = []
    with database.reading(patience=None) as connection:
        predictions = read_table(connection, run_id, "predictions")
        written = read_table(connection, run_id, "samples")["text"].to_pylist()
        tokens = read_table(connection, run_id, "tokens") if method.reads_given_text else None
    if tokens is not None and (count := _given_on_other_tokens(job, predictions, tokens)):
        faults.append(f"{count} of its given texts were scored on other tokens")
    if method.writes:
        written += predictions["emitted"].to_pylist()

    form = method.decoding.form
    texts = [text for text in written if text]
    if count := sum(_holds_a_thought(form, text) for text in texts):
        faults.append(f"{count} of its written answers had their thought or its marks in them")
    if count := sum(_runs_past_its_end(form, text) for text in texts):
        faults.append(f"{count} of its written answers ran on into the next question or turn")
    return faults


def _given_on_other_tokens(job: Job, predictions: pa.Table, tokens: pa.Table) -> int:
    example_ids = predictions["example_id"].to_pylist()
    prompt_lengths = dict(zip(example_ids, predictions["prompt_tokens"].to_pylist(), strict=True))
    stored_ids: dict[int, list[int]] = {}
    for example_id, token_id in zip(
        tokens["example_id"].to_pylist(), tokens["token_id"].to_pylist(), strict=True
    ):
        stored_ids.setdefault(example_id, []).append(token_id)

    count = 0
    for batch in job.data.table.to_batches(_BATCH_ROWS):
        scored = [example for example in examples_of(batch) if example.example_id in stored_ids]
        for encoded in job.encoder.encode(scored):
            example_id = encoded.example.example_id
            if (
                isinstance(encoded, Skipped)
                or list(encoded.continuation_ids[0]) != stored_ids[example_id]
                # Format 1 did not store the prompt's length.
                or prompt_lengths[example_id] not in (None, len(encoded.prompt_ids))
            ):
                count += 1
    return count


def _holds_a_thought(form: ReplyForm, text: str) -> bool:
    """<think> was always set apart, so at an answer's start it opens a second thought."""
    marks = form.opened_by(text)
    if marks:
        return marks.start != THINK_TAGS.start
    return bool(form.answer_opening_of(text))


def _runs_past_its_end(form: ReplyForm, text: str) -> bool:
    return any(mark.strip() and mark in text for mark in (*form.turn_ends, form.restart))

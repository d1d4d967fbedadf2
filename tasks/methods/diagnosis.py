"""Signs that a run's grades measure its settings, and not the model."""

import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import StoredRun
from reslens.tasks.chat_api.server import REFUSED
from reslens.tasks.grading.submission import CUT_OFF, LOOP
from reslens.tasks.methods.all_methods import method_of

_MANY = 0.1  # of the answers


@dataclass(frozen=True)
class Diagnosis:
    cut_off: int  # replies that reached their limit, or were stopped in a loop
    empty: int
    warnings: list[str]  # which name the likely causes


def diagnose(run: StoredRun) -> Diagnosis:
    predictions, settings = run.rows.predictions, run.info.settings
    replies = predictions.filter(predictions["finish_reason"].is_valid())
    cut_off = replies.filter(pc.field("finish_reason").isin(CUT_OFF))
    n_empty = _n_empty(replies.filter(pc.field("finish_reason") != REFUSED))
    n_left_empty = n_empty - _n_empty(cut_off.filter(pc.field("n_tokens") == 0))
    warnings = [] if method_of(run.info).free_text else _cut_off_warnings(run, replies)
    if n_left_empty > _MANY * len(replies):
        remedy = "ask for the answer in --template or --shots" if settings.chat else "try --chat"
        warnings.append(
            f"{n_left_empty:,} of {len(replies):,} replies are empty: the model takes the "
            f"prompt as finished; {remedy}."
        )
    warnings += _server_warnings(run, replies)
    grades = predictions["correct"].drop_null()
    if len(grades) and not pc.any(grades).as_py():
        warnings.append(f"No answer is correct. {_why_none_is_correct(run, bool(warnings))}")
    return Diagnosis(len(cut_off), n_empty, warnings)


def _cut_off_warnings(run: StoredRun, replies: pa.Table) -> list[str]:
    at_limit = replies.filter(pc.field("finish_reason") == "length")
    n_thinking = _n_empty(at_limit.filter(pc.field("n_tokens") == 0))
    warnings = []
    if len(at_limit) > _MANY * len(replies) or n_thinking:
        settings = run.info.settings
        if limit := settings.max_new_tokens:
            where, remedy = f"{limit:,} tokens", "; raise --max-new-tokens"
        else:
            limit = method_of(run.info)(settings).decoding.max_tokens
            other = "the server's own limit" if settings.server_model else "the context's end"
            where, remedy = f"{limit:,} tokens or at {other}", ""
        early = f", {n_thinking:,} of them while thinking" if n_thinking else ""
        warnings.append(
            f"{len(at_limit):,} of {len(replies):,} replies were cut off at {where}{early}, and "
            f"may lack their answer{remedy}."
        )
    if (n_loops := _count(replies["finish_reason"], LOOP)) > _MANY * len(replies):
        warnings.append(
            f"{n_loops:,} of {len(replies):,} replies kept repeating themselves, and were stopped."
        )
    return warnings


def _server_warnings(run: StoredRun, replies: pa.Table) -> list[str]:
    predictions, settings = run.rows.predictions, run.info.settings
    warnings = []
    if n_refused := _count(replies["finish_reason"], REFUSED):
        warnings.append(
            f"The server refused {n_refused:,} of {len(replies):,} prompts. A refusal is graded as "
            f"any reply is, and its finish_reason is '{REFUSED}'."
        )
    unscored = replies.filter(pc.field("n_tokens") == 0)
    if settings.server_model and (n_too_long := len(unscored) - _n_empty(unscored)):
        warnings.append(
            f"{n_too_long:,} of {len(replies):,} replies are past {run.info.model}'s context "
            "length. They count in the accuracy and have no scores; a --model with a longer one "
            "reads them without asking the server again."
        )
    if settings.server_model and _samples_repeat_replies(run):
        warnings.append(
            "Every sample repeats its reply, so the signals from samples say nothing. The server "
            "may ignore the temperature, as `transformers serve` does for a model whose "
            "generation_config.json lacks do_sample."
        )
    if settings.judge_model:
        judged = predictions.filter(pc.list_value_length(pc.field("answers")) > 0)
        if n_unread := judged["correct"].null_count:
            warnings.append(
                f"{n_unread:,} of {len(judged):,} verdicts of the judge are missing, or could not "
                "be read as yes or no, so those answers are unlabelled."
            )
    return warnings


def _samples_repeat_replies(run: StoredRun) -> bool:
    predictions, samples = run.rows.predictions, run.rows.samples
    rows = pc.index_in(samples["example_id"], predictions["example_id"])
    return bool(pc.all(pc.equal(samples["text"], predictions["emitted"].take(rows))).as_py())


def _n_empty(replies: pa.Table) -> int:
    return _count(pc.utf8_trim_whitespace(replies["emitted"]), "")


def _count(column: pa.ChunkedArray, value: object) -> int:
    return pc.sum(pc.equal(column, value)).as_py() or 0


def _why_none_is_correct(run: StoredRun, explained: bool) -> str:
    settings = run.info.settings
    rules = (run.info.grading or "").partition(" ")[0]
    expected = [text or "" for text in run.rows.predictions["expected"][:200].to_pylist()]

    def most(pattern: str) -> bool:
        return 2 * sum(bool(re.search(pattern, text)) for text in expected) > len(expected)

    if rules == "labels":
        return "Every label says wrong; check --label-column and --label-means."
    if rules == "judge":
        return "The judge calls every answer wrong; check --answer-column and --judge-model."
    if rules == "grader":
        return "--grader calls every answer wrong."
    if rules in ("exact", "text") and most(r"####|\\boxed|\\fbox"):
        return (
            "The answers are worked solutions; --match number grades by their final number, and "
            "--match math by their final formula."
        )
    if rules != "math" and most(r"\\(?:[dt]?frac|sqrt|pi)"):
        return "The answers are formulas; --match math compares them by algebra."
    if rules in ("number", "math") and not most(r"[\d\\^=+]"):
        return "The expected answers hold no number; use --match text."
    if explained:
        return "The warning before is the likely cause."
    if settings.extract:
        return "--extract may pick nothing, or the wrong part, of the replies."
    if rules == "exact":
        return (
            "--match exact wants the answer as the very next words; try --match text, --shots, "
            "or --chat for a chat model."
        )
    return "Check the columns and the prompt, which --dry-run shows."

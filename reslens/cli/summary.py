"""What a run prints when it ends."""

import textwrap
from dataclasses import asdict
from typing import Any

from reslens.core.escaping import visible
from reslens.core.terminal import note, say, say_json, say_table, short_path
from reslens.storage.run_summary import Auc, RunSummary, SentenceSummary
from reslens.workflows.job.run_result import Plan, RunResult, columns_in_words

_NEXT_LINE = "\n" + " " * 12  # under the text of a labelled line


def as_json(result: RunResult) -> dict[str, Any]:
    fields = asdict(result)
    summary: dict[str, Any] = fields.pop("summary")
    return fields | summary


def show_results(results: list[RunResult], json: bool, is_sweep: bool) -> None:
    if json:
        say_json([as_json(result) for result in results] if is_sweep else as_json(results[0]))
    elif results[0].status == "planned":
        say("\n\n".join(_block(r, _plan_lines(Plan(**r.summary), r.columns)) for r in results))
    elif len(results) == 1:
        say(_block(results[0], _run_lines(_summary_of(results[0])) | place_lines(results[0])))
    else:
        _show_sweep(results)


def place_lines(result: RunResult) -> dict[str, str]:
    report = {"report": f"{short_path(result.report)}, with the figures"} if result.report else {}
    return {"database": short_path(result.db)} | report


def labelled(lines: dict[str, str]) -> str:
    return "\n".join(f"  {label:<9} {text}" for label, text in lines.items())


def _block(result: RunResult, lines: dict[str, str]) -> str:
    state = ", complete already" if result.reused else ""
    return visible(f"{result.model} on {result.dataset} (run {result.run_id}{state})") + (
        f"\n{labelled(lines)}"
    )


def wrapped(text: str) -> str:
    return _NEXT_LINE.join(textwrap.wrap(text, 86, break_on_hyphens=False))


def _skip_lines(counts: dict[str, int]) -> dict[str, str]:
    reasons = "; ".join(f"{why} ({n:,})" for why, n in counts.items())
    return {"skipped": wrapped(reasons)} if reasons else {}


def _summary_of(result: RunResult) -> RunSummary:
    return RunSummary.from_json(result.summary)


def _run_lines(summary: RunSummary) -> dict[str, str]:
    lines = {"examples": f"{summary.scored:,} scored, {summary.skipped:,} skipped"}
    lines |= _skip_lines(summary.skip_reasons)
    if writer := summary.written_by:
        lines["writer"] = visible(f"{writer}, on the server; the model above read its replies")
    if summary.tokens is not None:
        lines["tokens"] = f"{summary.tokens:,} generated"
    if summary.unlabelled:
        lines["examples"] += f", {summary.unlabelled:,} without a label"
    if summary.cut_off or summary.empty:
        lines["replies"] = f"{summary.cut_off:,} cut off by --max-new-tokens"
        lines["replies"] += f", {summary.empty:,} empty"
    if summary.n_labelled:
        lines |= _finding_lines(summary)
    if summary.sentences:
        lines |= _sentence_lines(summary.sentences)
    lines |= _detector_lines(summary)
    if summary.warnings:
        lines["warning"] = _NEXT_LINE.join(map(wrapped, summary.warnings))
    return lines


def _detector_lines(summary: RunSummary) -> dict[str, str]:
    lines = {}
    if summary.detector:
        lines["detector"] = summary.detector.message
    elif summary.flagged is not None:
        lines["detector"] = f"{summary.flagged:,} flagged"
    elif summary.detector_source:
        lines["detector"] = "it has no threshold, so it gives error_probability and flags nothing"
    if summary.detector_signals:
        *earlier, last = summary.detector_signals
        kept = ", ".join(earlier)
        lines["earlier"] = f"The views scores and metrics keep {kept} beside this one, {last}."
    if summary.detector_source and summary.detector_source.caveats:
        lines["but"] = "; ".join(summary.detector_source.caveats)
    return {label: wrapped(visible(text)) for label, text in lines.items()}


def _finding_lines(summary: RunSummary) -> dict[str, str]:
    lines = {"accuracy": f"{summary.accuracy:.3f} ({summary.n_correct:,} correct)"}
    if summary.spacing_note:
        lines["accuracy"] = wrapped(visible(f"{lines['accuracy']}. {summary.spacing_note}"))
    if summary.auc is None:
        lines["AUC"] = wrapped(f"none. {summary.auc_note}")
    else:
        caveat = f". {summary.interval_note}" if summary.interval_note else ""
        lines["AUC"] = wrapped(f"{_auc(summary)}, by the final layer's cross-entropy{caveat}")
    findings = {
        "settling": summary.settling,
        "layers": summary.layers,
        "probe": summary.probe,
        "attention": summary.attention,
        "exit": summary.early_exit,
    }
    lines |= {label: wrapped(finding.text) for label, finding in findings.items() if finding}
    if summary.evaluated:
        lines["yours"] = _NEXT_LINE.join(
            wrapped(visible(f"{name}: AUC {_auc(evaluation)}. {evaluation.verdict}"))
            for name, evaluation in summary.evaluated.items()
        )
    audit = summary.audit
    lines["data"] = (
        f"{audit.groups:,} groups, {audit.duplicate_prompts:,} repeated prompts, "
        f"{audit.conflicting_prompts:,} with conflicting answers"
    )
    return lines


def _sentence_lines(sentences: SentenceSummary) -> dict[str, str]:
    parts = []
    if n_labelled := sentences.n_correct + sentences.n_wrong:
        parts.append(f"{sentences.n_wrong:,} of {n_labelled:,} are wrong.")
    if sentences.auc is not None:
        scorer = sentences.classifier or "the final layer's cross-entropy"
        parts.append(f"AUC {_auc(sentences)}, by {scorer}.")
    elif sentences.classifier:
        parts.append(f"Each has an error_probability, by {sentences.classifier}.")
    if sentences.flagged is not None:
        parts.append(f"{sentences.flagged:,} are flagged.")
    paragraphs = [" ".join(parts) or "They have scores. Labels or a --detector give probabilities."]
    paragraphs += [verdict.text for verdict in sentences.verdicts.values()]
    return {"sentences": _NEXT_LINE.join(map(wrapped, paragraphs))}


def _auc(ranked: Auc, label: str = "95% interval ") -> str:
    if ranked.auc is None:
        return "none"
    if ranked.auc_low is None:
        return f"{ranked.auc:.4f}"
    return f"{ranked.auc:.4f} ({label}{ranked.auc_low:.3f} to {ranked.auc_high:.3f})"


def _plan_lines(plan: Plan, columns: dict[str, str]) -> dict[str, str]:
    lines = {"columns": wrapped(visible(columns_in_words(columns)))} if columns else {}
    lines |= {
        "model": f"{plan.parameters:,} parameters in {plan.dtype}",
        "prompts": f"{plan.prompts:,}, and {plan.skipped:,} to skip",
        **_skip_lines(plan.skip_reasons),
        "tokens": wrapped(_planned_tokens(plan)),
        "shards": f"{plan.shards:,}",
        "replicas": f"up to {plan.replicas}, each with {plan.replica}",
        **_writing_lines(plan.rows_at_once),
        **_offloading_lines(plan.weight_passes),
        "stored": _planned_rows(plan),
    }
    if plan.server_requests:
        lines["server"] = f"up to {plan.server_requests:,} requests for replies and samples"
    lines |= {"not here": wrapped(plan.problem)} if plan.problem else {}
    if example := plan.example:
        seen = "".join(f"\n{'':12}| {line}" for line in example["prompt"].split("\n"))
        lines["example"] = f"{example['example_id']}, as the model sees it:{seen}"
        for name, texts in {"given": example["given"], "expected": example["expected"]}.items():
            lines |= {name: ", ".join(map(repr, texts))} if texts else {}
        if example["label"] is not None:
            lines["label"] = "correct" if example["label"] else "wrong"
    return lines


def _writing_lines(rows: int | None) -> dict[str, str]:
    if rows is None:
        return {"writes": "as many rows at once as a GPU holds; give --gpu-memory to count them"}
    if rows == 0:
        return {}
    count = "1 row" if rows == 1 else f"about {rows:,} rows"
    return {"writes": f"{count} at once on each replica"}


def _offloading_lines(passes: dict[str, int] | None) -> dict[str, str]:
    if passes is None:
        return {}
    parts = [f"{passes['checks']} for a replica's checks", f"{passes['reading']:,} to read"]
    if passes["writing"]:
        parts.append(f"{passes['writing']:,} to write, if replies reach their limit")
    total = f"about {sum(passes.values()):,} passes over the weights on disk"
    return {"offloads": wrapped(f"{total}: {', '.join(parts)}")}


def _planned_tokens(plan: Plan) -> str:
    distinct = f"{plan.distinct_tokens:,} with shared prefixes run once"
    if plan.total_tokens == plan.tokens:
        return f"{plan.tokens:,}; {distinct}"
    parts = [f"{plan.tokens:,} in prompts ({distinct})"]
    if plan.answer_tokens:
        parts.append(f"{plan.answer_tokens:,} in answers")
    if plan.pass_tokens:
        parts.append(f"{plan.pass_tokens:,} in samples and other passes")
    return f"up to {plan.total_tokens:,}: {', '.join(parts)}"


def _planned_rows(plan: Plan) -> str:
    rows = f"up to {plan.rows:,} layer rows"
    if plan.pass_rows:
        rows += f" and {plan.pass_rows:,} of samples or states"
    if plan.pass_bytes:
        rows += f" ({plan.pass_bytes / 2**20:,.1f} MB)"
    return wrapped(f"{rows}, about {plan.bytes / 2**20:,.1f} MB")


def _figures(summary: RunSummary) -> list[Any]:
    """Of a run's row in a sweep."""
    signal, ranked = summary.headline
    return [
        summary.scored,
        "" if summary.accuracy is None else f"{summary.accuracy:.3f}",
        _auc(ranked, ""),
        "" if ranked.auc is None else signal,
        summary.layers.outcome.replace("_", " ") if summary.layers else "",
    ]


def _show_sweep(results: list[RunResult]) -> None:
    rows = []
    for result in results:
        figures = ["", "", "failed", "", ""] if result.error else _figures(_summary_of(result))
        rows.append([result.run_id, result.model, result.dataset, *figures])
    names = ["run", "model", "dataset", "scored", "accuracy", "AUC (95% interval)", "by", "layers"]
    say_table(names, rows)
    for result in results:
        for warning in _summary_of(result).warnings:
            note(f"warning: run {result.run_id}: {warning}")
    lines = {"database": short_path(results[0].db)}
    if results[0].comparison:
        lines["report"] = f"{short_path(results[0].comparison)}, and each run's in <run>/"
    say(f"\n{labelled(lines)}")

"""What a run prints when it ends."""

from dataclasses import asdict
from typing import Any

from reslens.core.escaping import visible
from reslens.core.terminal import note, say, say_json, say_table, short_path
from reslens.storage.run_summary import RunSummary
from reslens.tasks.report.summary_text import (
    auc_text,
    headline_signal,
    labelled,
    run_lines,
    skip_lines,
    wrapped,
)
from reslens.workflows.job.run_result import Plan, RunResult, columns_in_words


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
        say(_block(results[0], run_lines(_summary_of(results[0])) | place_lines(results[0])))
    else:
        _show_sweep(results)


def place_lines(result: RunResult) -> dict[str, str]:
    report = {"report": f"{short_path(result.report)}, with the figures"} if result.report else {}
    return {"database": short_path(result.db)} | report


def _block(result: RunResult, lines: dict[str, str]) -> str:
    return f"{result.heading}\n{labelled(lines)}"


def _summary_of(result: RunResult) -> RunSummary:
    return RunSummary.from_json(result.summary)


def _plan_lines(plan: Plan, columns: dict[str, str]) -> dict[str, str]:
    lines = {"columns": wrapped(visible(columns_in_words(columns)))} if columns else {}
    lines |= {
        "model": f"{plan.parameters:,} parameters in {plan.dtype}",
        "prompts": f"{plan.prompts:,}, and {plan.skipped:,} to skip",
        **skip_lines(plan.skip_reasons),
        **_reply_lines(plan.reply_tokens),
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


def _reply_lines(tokens: dict[str, int] | None) -> dict[str, str]:
    if tokens is None:
        return {}
    counted = f"counted below at {tokens['planned']:,} tokens each"
    return {"replies": f"{counted}, though one may run to {tokens['most']:,}"}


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
        parts.append(f"{passes['writing']:,} to write, if replies are as long as counted")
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
    _, ranked = summary.headline
    return [
        summary.scored,
        "" if summary.accuracy is None else f"{summary.accuracy:.3f}",
        auc_text(ranked, ""),
        "" if ranked.auc is None else headline_signal(summary),
        summary.layers.outcome.replace("_", " ") if summary.layers else "",
    ]


def _show_sweep(results: list[RunResult]) -> None:
    rows = []
    for result in results:
        figures = ["", "", "failed", "", ""] if result.error else _figures(_summary_of(result))
        rows.append([result.run_id, result.model, result.dataset, *figures])
    names = ["run", "model", "dataset", "scored", "accuracy", "AUC (95% interval)", "by", "layers"]
    if any(result.name for result in results):
        names.append("name")
        rows = [[*row, result.name or ""] for row, result in zip(rows, results, strict=True)]
    say_table(names, rows)
    for result in results:
        for warning in _summary_of(result).warnings:
            note(f"warning: run {result.run_id}: {warning}")
    lines = {"database": short_path(results[0].db)}
    if results[0].comparison:
        lines["report"] = f"{short_path(results[0].comparison)}, and each run's in <run>/"
    say(f"\n{labelled(lines)}")

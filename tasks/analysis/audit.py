"""What in a run's data and grades could mislead."""

from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import StoredRun
from reslens.storage.run_summary import Audit

_CASES_SHOWN = 3


def audit(predictions: pa.Table) -> Audit:
    """The same question is another prompt with another context, or in another conversation."""
    asked = predictions.select(["prompt", "context", "messages"]).to_pydict().values()
    prompts = list(zip(*asked, strict=True))
    occurrences = Counter(prompts)
    repeated = [row for row, prompt in enumerate(prompts) if occurrences[prompt] > 1]
    rows = predictions.select(["answers", "group_id"]).take(pa.array(repeated, pa.int64()))
    # By prompt.
    accepted: dict[object, list[set[str]]] = defaultdict(list)
    groups: dict[object, set[str]] = defaultdict(set)
    for index, row in zip(repeated, rows.to_pylist(), strict=True):
        groups[prompts[index]].add(row["group_id"])
        if row["answers"]:
            accepted[prompts[index]].append({answer.strip() for answer in row["answers"]})
    group_sizes = Counter(predictions["group_id"].to_pylist())
    return Audit(
        duplicate_prompts=len(prompts) - len(occurrences),
        conflicting_prompts=sum(not set.intersection(*answers) for answers in accepted.values()),
        groups=len(group_sizes),
        largest_group=max(group_sizes.values(), default=0),
        prompts_across_groups=sum(len(names) > 1 for names in groups.values()),
    )


def wrong_by_a_space(run: StoredRun) -> pa.Table:
    """Exact matching wants the space before a word too, which `expected` is stored without."""
    predictions = run.rows.predictions
    if (run.info.grading or "").partition(" ")[0] != "exact":
        return predictions[:0]
    emitted, expected = (
        pc.utf8_trim_whitespace(pc.field(name)) for name in ("emitted", "expected")
    )
    return predictions.filter(~pc.field("correct") & (emitted == expected))


def describe_spacing(run: StoredRun) -> str | None:
    answers = wrong_by_a_space(run)
    if not len(answers):
        return None
    cases = []
    for row in answers[:_CASES_SHOWN].to_pylist():
        emitted, word = row["emitted"][:60], row["expected"].strip()[:60]
        expected = f"␣{word}" if emitted == emitted.strip() else word
        cases.append(f"“{emitted.replace(' ', '␣')}” for “{expected}” (#{row['example_id']})")
    count = "1 is" if len(answers) == 1 else f"{len(answers):,} are"
    more = ", and more" if len(answers) > _CASES_SHOWN else ""
    return f"{count} wrong by a space alone: {', '.join(cases)}{more}."

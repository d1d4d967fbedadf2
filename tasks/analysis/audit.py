"""What in a run's data and grades could mislead."""

from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import StoredRun
from reslens.storage.run_summary import Audit

_CASES_SHOWN = 3


def audit(predictions: pa.Table) -> Audit:
    prompts = predictions["prompt"].to_pylist()
    occurrences = Counter(prompts)
    is_repeated = pa.array([occurrences[prompt] > 1 for prompt in prompts], pa.bool_())
    repeated = predictions.select(["prompt", "answers", "group_id"]).filter(is_repeated)
    # By prompt.
    accepted: dict[str, list[set[str]]] = defaultdict(list)
    groups: dict[str, set[str]] = defaultdict(set)
    for row in repeated.to_pylist():
        groups[row["prompt"]].add(row["group_id"])
        if row["answers"]:
            accepted[row["prompt"]].append({answer.strip() for answer in row["answers"]})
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

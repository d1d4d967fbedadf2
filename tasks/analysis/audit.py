"""What in a run's data could mislead."""

from collections import Counter, defaultdict

import pyarrow as pa

from reslens.tasks.analysis.results import Audit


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

"""What in a run's data and grades could mislead."""

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import StoredRun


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
    (first,) = answers[:1].to_pylist()
    emitted, word = first["emitted"][:60], first["expected"].strip()[:60]
    expected = f" {word}" if emitted == emitted.strip() else word
    count = "1 answer is" if len(answers) == 1 else f"{len(answers):,} answers are"
    shown = [text.replace(" ", "␣") for text in (emitted, expected)]
    return (
        f"{count} wrong by a space alone: example {first['example_id']} has “{shown[0]}” for "
        f"“{shown[1]}”."
    )

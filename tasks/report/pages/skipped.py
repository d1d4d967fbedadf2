"""What a page says of the examples that were not scored."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

MAX_REASONS, MAX_ROWS = 20, 200


@dataclass(frozen=True)
class Skipped:
    total: int
    reasons: list[tuple[str, int]]  # commonest first
    rows: list[dict[str, Any]]  # the first few


def list_skipped(table: pa.Table) -> Skipped:
    reasons = Counter(table["reason"].to_pylist()).most_common(MAX_REASONS)
    if rest := len(table) - sum(count for _, count in reasons):
        reasons.append(("other reasons", rest))
    return Skipped(len(table), reasons, table.slice(0, MAX_ROWS).to_pylist())

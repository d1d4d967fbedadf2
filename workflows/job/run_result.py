"""What a run returns."""

import base64
import html
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

import pyarrow as pa

from reslens.core.escaping import visible
from reslens.storage.database import Database
from reslens.storage.query import view_of_run
from reslens.storage.records import RunInfo
from reslens.storage.run_summary import RunSummary
from reslens.storage.runs import name_run
from reslens.tasks.report.summary_text import labelled, run_lines

# A notebook shows the first of these that the run has.
_MAIN_FIGURES = ("sentence_roc", "cross_entropy_by_layer", "final_distribution", "token_layers")


@dataclass(frozen=True)
class RunResult:
    run_id: str
    model: str
    dataset: str
    status: str  # "complete"; in a sweep also "failed", and with dry_run "planned"
    db: Path
    summary: dict[str, Any] = field(default_factory=dict)  # the headline numbers, or the plan
    report: Path | None = None
    comparison: Path | None = None  # a sweep's page
    reused: bool = False  # it was complete already
    error: str | None = None
    columns: dict[str, str] = field(default_factory=dict)  # for each role, the column chosen for it
    name: str | None = None

    @staticmethod
    def of(info: RunInfo, status: str, database: Database, **more: Any) -> "RunResult":
        return RunResult(info.run_id, info.model, info.dataset, status, database.path, **more)

    def named(self, name: str | None) -> "RunResult":
        """Give the stored run this name. Without one, it keeps any that it has."""
        return replace(self, name=name_run(Database(self.db), self.run_id, name))

    def table(self, view: str) -> pa.Table:
        """This run's rows of a view, such as "predictions" or "layers"."""
        return view_of_run(Database(self.db), view, self.run_id)

    @property
    def heading(self) -> str:
        facts = [f"run {self.run_id}", self.name and f"named {self.name}"]
        facts.append("complete already" if self.reused else None)
        return visible(f"{self.model} on {self.dataset} ({', '.join(filter(None, facts))})")

    def _repr_html_(self) -> str | None:
        """A plan or a failure has no report, and is shown as any record is."""
        if self.report is None:
            return None
        lines = labelled(run_lines(RunSummary.from_json(self.summary)))
        text = html.escape(visible(f"{self.heading}\n{lines}", keep="\n"))
        shown = f'<pre style="overflow-x:auto">{text}</pre>'
        figures = (self.report.with_name(f"{stem}.png") for stem in _MAIN_FIGURES)
        if figure := next(filter(Path.is_file, figures), None):
            source = f"data:image/png;base64,{base64.b64encode(figure.read_bytes()).decode()}"
            alt = figure.stem.replace("_", " ")
            shown += f'<img src="{source}" alt="{alt}" style="max-width:100%;max-height:360px">'
        return shown


class PlannedExample(TypedDict):
    """As the model would see it."""

    example_id: int
    prompt: str
    expected: list[str]
    given: list[str]
    label: bool | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a dry run finds. Its fields are the keys of `RunResult.summary`."""

    parameters: int
    dtype: str | None
    prompts: int
    skipped: int
    skip_reasons: dict[str, int]
    tokens: int  # in prompts
    distinct_tokens: int  # of those, with shared prefixes counted once
    answer_tokens: int
    pass_tokens: int
    total_tokens: int
    shards: int
    replicas: int
    replica: str  # in words, what each has
    replica_memory: int
    replica_cpus: float
    replica_gpus: float
    # Where the model ends its own replies: the length that the counts take, and the most.
    reply_tokens: dict[str, int] | None
    rows_at_once: int | None  # 0 if nothing is written, and None on an unknown card
    weight_passes: dict[str, int] | None  # over offloaded weights, by their purpose
    rows: int  # of `layers`
    pass_rows: int
    pass_bytes: int
    bytes: int
    server_requests: int
    problem: str | None  # why it cannot run here
    example: PlannedExample | None  # the first


def columns_in_words(columns: Mapping[str, str]) -> str:
    return ", ".join(f"{role} from column {name!r}" for role, name in columns.items())

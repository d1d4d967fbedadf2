"""The numbers of `reslens table`: a column for each run, or for each slice of one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from reslens.core.errors import InputError
from reslens.tasks.analysis.paired_signals import METRICS, Counts, Paired, in_usual_order
from reslens.tasks.analysis.results import MetricsRow
from reslens.tasks.analysis.slices import Slicing
from reslens.tasks.data.source import listing
from reslens.tasks.report.compared_runs import Compared
from reslens.tasks.report.signal_metrics import answer_metrics
from reslens.tasks.stats.estimates import Estimate

GAIN = "gain"  # in AUC, over the control
TABLE_METRICS = (*METRICS, GAIN)


@dataclass(frozen=True)
class TableContents:
    """What a table shows."""

    signals: Sequence[str] = ()  # each may list several, with commas; none stands for all
    metric: str = "auc"
    against: str | None = None

    def among(self, runs: Sequence[Compared]) -> "TableContents":
        """With one signal in each place, all of which some run has."""
        present: set[str] = set()
        for run in runs:
            present.update(answer_metrics(run.metrics, run.info.n_layers))
        signals = []
        for given in self.signals:
            names = [given] if given in present else given.split(",")
            signals += [known_signal(name, present, "--signals") for name in names]
        against = self.against
        return replace(
            self,
            signals=list(dict.fromkeys(signals)) or in_usual_order(present),
            against=None if against is None else known_signal(against, present, "--against"),
        )


def judged_signals(runs: Sequence[Compared], contents: TableContents) -> list[str]:
    """The rows of a table of gains."""
    return [signal for signal in contents.signals if any(signal in run.gains for run in runs)]


def known_signal(name: str, present: Collection[str], option: str) -> str:
    for spelling in (name, name.strip()):
        if spelling in present:
            return spelling
    known = listing(in_usual_order(present), most=60)
    raise InputError(f"{option}: there is no signal {listing([name])}; there are {known}")


@dataclass(frozen=True)
class Column:
    heading: str
    contents: TableContents
    paired: Paired | None  # None for a run of the first release, which stored no scores
    stored: dict[str, MetricsRow] | None = None  # for a whole run, its rows of `metrics`
    scope: str = "all"  # as in the view `slices`

    def estimate(self, signal: str) -> Estimate | None:
        """What the database holds, where it does. It has an interval for the AUC alone."""
        if self.stored is not None:
            row, metric = self.stored.get(signal), self.contents.metric
            if row is None or (value := getattr(row, metric)) is None:
                return None
            if metric == "auc":
                return Estimate(value, row.auc_low, row.auc_high)
            if self.paired is None:
                return Estimate(value)
        return self.paired.estimate(signal) if self.paired else None

    def difference(self, signal: str) -> Estimate | None:
        against = self.contents.against
        if self.paired is None or against is None or signal == against:
            return None
        return self.paired.difference(signal, against)

    @cached_property
    def best(self) -> set[str]:
        return self.paired.best(self.contents.signals) if self.paired else set()

    def counts(self, signal: str = "cross_entropy") -> Counts:
        if self.stored and signal in self.stored:
            return Counts(self.stored[signal].n_correct, self.stored[signal].n_wrong)
        return self.paired.counts(signal) if self.paired else Counts(0, 0)


def run_column(heading: str, run: Compared, contents: TableContents) -> Column:
    paired = Paired(run.answers, contents.metric) if run.answers else None
    return Column(heading, contents, paired, answer_metrics(run.metrics, run.info.n_layers))


def slice_columns(run: Compared, slicing: Slicing, contents: TableContents) -> list[Column]:
    """All answers, within values, and each value. Only an AUC can be pooled within values."""
    columns = [run_column("all", run, contents)]
    if contents.metric == "auc":
        within = f"within {slicing.column}"
        columns.append(Column(within, contents, slicing.within, scope="within"))
    for value, paired in slicing.by_value.items():
        if contents.metric != paired.metric:
            paired = Paired(paired.answers, contents.metric)
        columns.append(Column(value, contents, paired, scope="value"))
    return columns

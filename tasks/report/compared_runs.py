"""The runs of a comparison: each one's part and training step, their names, and their links."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage import runs as stored_runs
from reslens.storage.records import RunInfo
from reslens.storage.run_summary import RunSummary, Verdict
from reslens.tasks.report.wording import counted, last_part, setting, short_names
from reslens.tasks.stats.differences import Change, change_of_share
from reslens.tasks.stats.estimates import Estimate

if TYPE_CHECKING:
    from reslens.tasks.analysis.paired_signals import LabelledScores
    from reslens.tasks.analysis.slices import Slicing

# checkpoint-500, pythia-160m@step1000, global_step_40, iter_0001000, intermediate-step-50K-105b
_STEP = re.compile(
    r"(?<![a-z])(?:checkpoint|ckpt|(?:global_)?step|iter)[-_=]?(?P<number>\d{1,12})(?P<k>k\b)?",
    re.IGNORECASE,
)

_MAX_LABEL_SETTINGS = 30  # characters
GRADE_COLUMNS = ("example_id", "group_id", "correct")
_END_OF_HEADER = re.compile(rb'(<nav aria-label="Comparisons">.*?</nav>)?</header>')


@dataclass(frozen=True)
class Checkpoint:
    training: str  # a short name, which no other training of the comparison has
    step: int


def checkpoints_of(models: Sequence[str]) -> list[Checkpoint | None]:
    """None for a name without a step, and for all unless some training has two steps.

    Names that are the same up to their step belong to one training.
    """
    stems: dict[str, str] = {}
    steps: dict[str, int] = {}
    for model in models:
        if matches := list(_STEP.finditer(model)):
            last = matches[-1]
            stems[model] = model[: last.start()].rstrip("/@-_").removeprefix("./")
            steps[model] = int(last["number"]) * (1000 if last["k"] else 1)
    points = {(stems[model], steps[model]) for model in steps}
    if len(points) == len(set(stems.values())):
        return [None] * len(models)
    names = _short_names(list(dict.fromkeys(stems.values())))
    return [
        Checkpoint(names[stems[model]], steps[model]) if model in steps else None
        for model in models
    ]


def _short_names(stems: Sequence[str]) -> dict[str, str]:
    """A page is passed on, so it names one folder at most, and only to tell trainings apart."""
    if len(stems) == 1:
        return {stems[0]: ""}
    names = [last_part(stem) for stem in stems]
    if "" in names or len(set(names)) < len(names):
        names = [f"training {number}" for number in range(1, len(stems) + 1)]
    return dict(zip(stems, names, strict=True))


Headline = Literal["accuracy", "auc", "gain"]  # what a comparison draws of each run


@dataclass(frozen=True)
class Compared:
    info: RunInfo
    summary: RunSummary
    metrics: pa.Table  # records.METRICS
    checkpoint: Checkpoint | None = None  # from `with_checkpoints`
    answers: "LabelledScores | None" = None  # for paired tests
    slicing: "Slicing | None" = None  # with `--by`
    gains: dict[str, Verdict] = field(default_factory=dict)  # by signal, with `--metric gain`
    grades: pa.Table | None = None  # GRADE_COLUMNS of its predictions, for a course's trend

    def estimate(self, measure: Headline) -> Estimate | None:
        summary, layers = self.summary, self.summary.layers
        value, low, high = {
            "accuracy": (summary.accuracy, None, None),
            "auc": (summary.auc, summary.auc_low, summary.auc_high),
            "gain": (layers.gain, layers.gain_low, layers.gain_high) if layers else (None,) * 3,
        }[measure]
        return None if value is None else Estimate(value, low, high)

    @property
    def model_identity(self) -> tuple[str, str]:
        """Tells models apart, though their folders have one name."""
        return self.info.model, self.info.model_revision

    @property
    def data_identity(self) -> tuple[str, str]:
        return self.info.dataset, self.info.data_hash


@dataclass(frozen=True)
class Trend:
    """How accuracy changes up to a course's last checkpoint, on the examples that both graded."""

    latest: Change  # from the one before it
    overall: Change | None  # from the first, if that is another


@dataclass(frozen=True)
class Course:
    """One training's checkpoints, on the same data with the same settings, in order of step."""

    name: str  # empty if the comparison has no other
    steps: Sequence[int]
    runs: Sequence[Compared]

    def trend(self) -> Trend | None:
        if len(self.runs) < 2:
            return None
        first, previous, last = self.runs[0], self.runs[-2], self.runs[-1]
        latest = _change_of_accuracy(previous, last)
        overall = None if first is previous else _change_of_accuracy(first, last)
        return Trend(latest, overall) if latest else None


def _change_of_accuracy(earlier: Compared, later: Compared) -> Change | None:
    if earlier.grades is None or later.grades is None:
        return None
    rows = pc.index_in(later.grades["example_id"], earlier.grades["example_id"])
    correct = earlier.grades["correct"].take(rows), later.grades["correct"]
    before, after = (column.cast(pa.float64()).to_numpy() for column in correct)
    groups = pc.index_in(later.grades["group_id"], later.grades["group_id"].unique()).to_numpy()
    return change_of_share(before, after, groups)


def with_checkpoints(runs: Sequence[Compared]) -> list[Compared]:
    """Call it while the models' names still have their folders."""
    checkpoints = checkpoints_of([run.info.model for run in runs])
    return [
        replace(run, checkpoint=its_checkpoint)
        for run, its_checkpoint in zip(runs, checkpoints, strict=True)
    ]


def courses_of(runs: Sequence[Compared]) -> list[Course]:
    """None unless the runs are of checkpoints."""
    stepped = [(run.checkpoint, run) for run in runs if run.checkpoint]
    settings = differing_settings([run for _, run in stepped])
    members: dict[object, list[tuple[Checkpoint, Compared]]] = {}
    for checkpoint, run in sorted(stepped, key=lambda pair: pair[0].step):
        # A fitted lens belongs to one checkpoint, so its name does not start another course.
        values = [setting(run.info.settings.get(name)) for name in settings if name != "lens_name"]
        key = (checkpoint.training, run.data_identity, bool(run.info.settings.lens), *values)
        members.setdefault(key, []).append((checkpoint, run))

    firsts = [pairs[0] for pairs in members.values()]
    first_runs = [run for _, run in firsts]
    names = [checkpoint.training for checkpoint, _ in firsts]
    datasets = short_names([run.info.dataset for run in first_runs])
    if len(set(datasets)) > 1:
        pairs = zip(names, datasets, strict=True)
        names = [f"{name} on {dataset}" if name else dataset for name, dataset in pairs]
    names = _told_apart(names, first_runs, _distinct_settings)
    names = _told_apart(names, first_runs, lambda run, _: run.info.run_id)
    return [
        Course(
            name.strip(),
            [checkpoint.step for checkpoint, _ in its_runs],
            [run for _, run in its_runs],
        )
        for name, its_runs in zip(names, members.values(), strict=True)
    ]


def count_models(runs: Sequence[Compared]) -> int:
    return len({run.model_identity for run in runs})


def have_one_size(runs: Sequence[Compared]) -> bool:
    return len({run.info.parameters for run in runs}) == 1


def run_labels(runs: Sequence[Compared], always_model: bool = False) -> list[str]:
    """Model, data set and lens, as they differ. Where that is not enough, settings or the id."""
    models = short_names([run.info.model for run in runs])
    for index, run in enumerate(runs):
        training = run.checkpoint.training if run.checkpoint else ""
        if training not in models[index]:
            models[index] = f"{training}/{models[index]}"
    datasets = short_names([run.info.dataset for run in runs])
    if len(set(datasets)) == 1:
        labels = models
    elif count_models(runs) == 1 and not always_model:
        labels = datasets
    else:
        labels = [f"{model} on {dataset}" for model, dataset in zip(models, datasets, strict=True)]

    lenses = [run.info.settings.lens_name for run in runs]
    if len(set(lenses)) > 1:
        for index, lens in enumerate(lenses):
            if lens:
                labels[index] += f", {lens}"

    labels = _told_apart(labels, runs, _distinct_settings)
    return _told_apart(labels, runs, lambda run, _: run.info.run_id)


def differing_settings(runs: Sequence[Compared]) -> list[str]:
    return stored_runs.differing_settings([run.info.settings for run in runs])


def own_settings(run: Compared, others: Sequence[Compared]) -> str:
    """In words, its settings that are not the same in all of `others`."""
    own = {name: run.info.settings.get(name) for name in differing_settings(others)}
    return stored_runs.settings_in_words(own)


def _told_apart(
    labels: list[str],
    runs: Sequence[Compared],
    distinction: Callable[[Compared, Sequence[Compared]], str],
) -> list[str]:
    """A label that several runs share gains `distinction(run, those runs)`, if there is one."""
    runs_by_label: dict[str, list[Compared]] = {}
    for label, run in zip(labels, runs, strict=True):
        runs_by_label.setdefault(label, []).append(run)
    longer_labels = []
    for label, run in zip(labels, runs, strict=True):
        namesakes = runs_by_label[label]
        addition = distinction(run, namesakes) if len(namesakes) > 1 else ""
        longer_labels.append(f"{label} ({addition})" if addition else label)
    return longer_labels


def _distinct_settings(run: Compared, namesakes: Sequence[Compared]) -> str:
    """Nothing where they are too many for a label."""
    text = own_settings(run, namesakes)
    return text if len(text) <= _MAX_LABEL_SETTINGS else ""


def with_links(page: bytes, run_id: str, tables: Mapping[str, bytes]) -> bytes:
    """A run's page, with a link to each comparison that holds the run and to no other.

    `tables` is the comparison.csv of each folder beside the run's, by the folder's name. The page
    is edited, since a comparison comes after it and drawing it again takes an analysis.
    """
    links = []
    for folder, table in sorted(tables.items()):
        rows = table.splitlines()[1:]
        if any(row.startswith(f"{run_id},".encode()) for row in rows):
            title = f"Comparison of {counted(len(rows), 'run')}"
            links.append(f'<a href="../{quote(folder)}/report.html">{title}</a>')
    nav = f'<nav aria-label="Comparisons">{" ".join(links)}</nav>' if links else ""
    return _END_OF_HEADER.sub(f"{nav}</header>".encode(), page, count=1)

"""Sentences about a run, for a reader who has its page and no manual."""

from collections import Counter
from collections.abc import Sequence

import pyarrow.compute as pc

from reslens.core.options import DECLARED
from reslens.storage.records import RunInfo, StoredRun
from reslens.tasks.grading.graders import describe_grading
from reslens.tasks.report.wording import counted, excerpt, percent

_BUILT_IN_TASKS = {
    "idioms": "The task is to finish an idiom. Each prompt is an English idiom, from a list that "
    "comes with reslens, without its last word.",
    "epie": "The task is to finish an idiom. Each prompt is an English idiom of the EPIE corpus "
    "without its last word.",
    "epie-sentences": "The task is to finish an idiom in context. Each prompt is a sentence of "
    "the EPIE corpus, cut off before the last word of the idiom in it.",
    "epie-formal": "The task is to finish an idiom in context. Each prompt is a sentence of the "
    "EPIE corpus, cut off before the last word of an idiom whose wording can vary.",
}
# The settings that are no option, or whose help would not explain the value that a page shows.
_SETTING_MEANINGS = {
    "bos": "Whether a start token stood before each prompt.",
    "dtype": "The precision that the model computed in.",
    "limit": "How many rows of the data were read; null is all.",
    "match": "The rule that decided whether an answer is correct.",
    "max_new_tokens": "The most tokens that the model could write.",
    "method": "How the answers were got from the model.",
    "shots": "How many worked examples, each a prompt with its answer, stood before each prompt.",
    "shots_from": "A hash of the worked examples.",
    "template": "The text that was put around each prompt; null is none.",
    "template_columns": "The data's own names for the columns that the template uses.",
    "graded_from": "The run whose answers were graded again.",
    "server": "The address of the server that wrote the replies.",
    "server_model": "The model on that server. The run's own model only read its replies.",
    "judge_server": "The address of the judge's server.",
    "judge_prompt": "What the judge was asked, with each answer as JSON in place of {submission}.",
    "lens": "A hash of the fitted lens.",
    "rauq": "If true: each answer's attention was read, for the RAUQ score.",
    "lens_name": "The fitted lens's file.",
    "grader_name": "The function that graded the answers.",
    "entailment_model_name": "The entailment model's name.",
    "entailment_from": "Where the entailment model came from.",
    "rules": "The versions of the rules that made the rows.",
    "entailment_model": "Identifies the model that judged whether two samples mean the same, or "
    "whether a context entails a sentence.",
}
_MAX_REASONS = 20
_NEARLY_ALWAYS = 0.8  # of the answers
_ENOUGH_ANSWERS = 10  # with fewer, it may be chance


def describe_task(info: RunInfo) -> str:
    """What the model was asked to do."""
    task = _BUILT_IN_TASKS.get(
        info.dataset, f"The task is to answer the prompts of the data set {info.dataset}."
    )
    shots = info.settings.shots
    if shots:
        task += (
            f" Before each prompt the model saw {counted(shots, 'shot')}. A shot is a worked "
            "example: another prompt with its right answer."
        )
    return task


def describe_first_example(run: StoredRun) -> str:
    """The task by an instance. Nothing where no answer is expected."""
    predictions = run.rows.predictions
    with_expected = predictions.filter(predictions["expected"].is_valid())
    if not len(with_expected):
        return ""
    prompt = excerpt(with_expected["prompt"][0].as_py(), 200)
    expected = excerpt(with_expected["expected"][0].as_py(), 100)
    return f"For example, the answer expected to “{prompt}” is “{expected.strip()}”."


def describe_setting(name: str) -> str:
    """Nothing for a setting that this version does not know."""
    if name in _SETTING_MEANINGS:
        return _SETTING_MEANINGS[name]
    if name not in DECLARED:
        return ""
    help_text = str(DECLARED[name].metadata["help"])
    if DECLARED[name].default is False:
        return f"If true: {help_text[0].lower()}{help_text[1:]}"
    return help_text


def describe_grading_name(info: RunInfo) -> str:
    """What `runs.grading`, such as "exact 2", stands for."""
    rule, _, version = (info.grading or "").partition(" ")
    if version.isdigit():
        return f"Version {version} of the rule “{rule}”. {describe_grading(info)}"
    return describe_grading(info)


def describe_favourite_answer(run: StoredRun) -> str:
    """A warning if the model nearly always gives one answer, or picks the choice in one place."""
    predictions, choices = run.rows.predictions, run.rows.choices
    if len(predictions) < _ENOUGH_ANSWERS:
        return ""
    emitted = pc.utf8_trim_whitespace(predictions["emitted"]).to_pylist()
    expected = pc.utf8_trim_whitespace(predictions["expected"].drop_null()).to_pylist()
    answer, count = Counter(emitted).most_common(1)[0]
    if answer and count >= _NEARLY_ALWAYS * len(emitted):
        subject = f"The answer is “{excerpt(answer, 60)}”"
        return _favourite(subject, count, len(emitted), expected.count(answer), len(expected))

    chosen_places = choices.filter(choices["chosen"])["choice"].to_pylist()
    expected_places = choices.filter(choices["expected"])["choice"].to_pylist()
    for place, count in Counter(chosen_places).most_common(1):
        if count >= _NEARLY_ALWAYS * len(chosen_places):
            subject = f"The model picks choice number {place + 1}"
            n_expected = expected_places.count(place)
            return _favourite(subject, count, len(chosen_places), n_expected, len(expected_places))
    return ""


def _favourite(subject: str, count: int, total: int, n_expected: int, n_labelled: int) -> str:
    text = f"{subject} in {count:,} of {total:,} examples ({percent(count / total)})"
    if n_labelled:
        text += f", and that is expected in {percent(n_expected / n_labelled)}"
    return f"{text}. Accuracy and AUC may then measure that habit, and not what the model knows."


def count_reasons(reasons: Sequence[str]) -> list[tuple[str, int]]:
    """The commonest reasons for skipping an example, with their counts, and the rest as one."""
    counts = Counter(reasons).most_common(_MAX_REASONS)
    rest = len(reasons) - sum(count for _, count in counts)
    if rest:
        counts.append(("other reasons", rest))
    return counts

"""Which grader a run has, and a user's own function as one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from reslens.core.options import Options
from reslens.core.plugins import Plugin
from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.storage.records import RunInfo
from reslens.tasks.chat_api.asking import ReplyStore
from reslens.tasks.grading.judge import Judge
from reslens.tasks.grading.rules import JUDGE, RuleGrader, describe_rules
from reslens.tasks.grading.submission import Grade, Grader, Submission

LABELS = "labels"  # `runs.grading` where the grades came with the answers
_PLUGIN = "grader"  # `runs.grading` is this and the function's name


@dataclass(frozen=True)
class PluginGrader:
    """`--grader`: a function from (question, reply, accepted answers) to True, False or None."""

    plugin: Plugin
    rules: RuleGrader  # for `--extract`

    @property
    def name(self) -> str:
        return f"{_PLUGIN} {self.plugin.name}"

    @property
    def identities(self) -> dict[str, Any]:
        return {"grader": self.plugin.digest}

    def grade(self, submissions: Sequence[Submission]) -> list[Grade]:
        return [Grade(self._correct(submission)) for submission in submissions]

    def _correct(self, submission: Submission) -> bool | None:
        reply = self.rules.part(submission.reply)
        if reply is None:  # `--extract` picked nothing
            return False
        answers = list(dict.fromkeys(submission.answers))  # two may have one spelling
        correct = self.plugin.call(submission.example_id, submission.question, reply, answers)
        if correct is None:
            return None
        if isinstance(correct, int | float | np.bool_ | np.number) and correct in (0, 1):
            return bool(correct)
        raise self.plugin.bad_result(submission.example_id, correct, "True, False or None")


def grader_for(rules: RuleGrader, options: Options) -> Grader:
    """The user's grader, a judge or the rules. One that lacks its package is refused."""
    if options.grader:
        return PluginGrader(options.grader, rules)
    if options.match == JUDGE:
        return Judge.of(rules, options)
    if rules.rule.check_installed:
        rules.rule.check_installed()
    return rules


def keeping_verdicts(grader: Grader, database: Database, progress: Progress, run_id: str) -> Grader:
    """A judge's verdicts are paid for, so it stores them and looks there first."""
    if isinstance(grader, Judge):
        return replace(grader, store=ReplyStore(database, run_id), progress=progress)
    return grader


def check_grader(grader: Grader) -> None:
    """Before a model is loaded, in vain, for a judge that cannot be asked."""
    if isinstance(grader, Judge):
        grader.check()


def describe_grading(info: RunInfo) -> str:
    """What made a stored run's answers correct, as a sentence."""
    name = info.grading
    if name is None:
        return "The answers are not graded."
    if name == LABELS:
        return "Each answer is correct or wrong as its label says."
    if name == "choices":
        return (
            "An answer is correct if the choice that the model scores highest is the expected one."
        )
    if name.startswith(f"{_PLUGIN} "):
        function = name.removeprefix(f"{_PLUGIN} ")
        return f"An answer is correct if the user's own grader, {function}, says so."
    description = describe_rules(name, info.settings.extract)
    if judge := info.settings.judge_model:
        description += f" The judge was {judge}, at {info.settings.judge_server}."
    return description

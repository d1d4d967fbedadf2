"""What a grader is, and a user's own as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from reslens.core.plugins import Plugin
from reslens.storage.records import RunInfo
from reslens.tasks.grading.rules import RuleGrader, describe_rules
from reslens.tasks.grading.submission import Grade, Submission

LABELS = "labels"  # `runs.grading` where the grades came with the answers
_PLUGIN = "grader"  # `runs.grading` is this and the function's name


class Grader(Protocol):
    """It runs in the driver, on a shard's answers at once, so it may be slow or remote."""

    @property
    def name(self) -> str:
        """For `runs.grading`."""

    def grade(self, submissions: Sequence[Submission]) -> list[Grade]: ...


@dataclass(frozen=True)
class PluginGrader:
    """`--grader`: a function from (question, reply, accepted answers) to True, False or None."""

    plugin: Plugin
    rules: RuleGrader  # for `--extract`

    @property
    def name(self) -> str:
        return f"{_PLUGIN} {self.plugin.name}"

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


def grader_for(rules: RuleGrader, plugin: Plugin | None) -> Grader:
    """The user's grader, or else the rules, which are refused if they lack a package."""
    if plugin:
        return PluginGrader(plugin, rules)
    if rules.rule.check_installed:
        rules.rule.check_installed()
    return rules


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
    return describe_rules(name, info.settings.get("extract"))

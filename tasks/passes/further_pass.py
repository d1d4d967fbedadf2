"""What a pass is: more work that a replica does on answers that it has."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import pyarrow as pa
from numpy.typing import ArrayLike

from reslens.core.options import Options
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.method import Method
from reslens.tasks.methods.reader import Reader
from reslens.tasks.models.facts import ModelFacts
from reslens.tasks.prompts.encoded import PassCost
from reslens.tasks.prompts.encoding import PromptEncoder


@dataclass(frozen=True)
class Setup:
    """What is known of a run before any weights load."""

    options: Options
    method: Method
    encoder: PromptEncoder
    facts: ModelFacts
    has_contexts: bool
    by_sentence: bool  # whether its answers are split into sentences
    sentence_rule: int


@dataclass(frozen=True)
class PassResult:
    """What a pass stores."""

    tables: Mapping[str, pa.Table] = field(default_factory=dict)  # by their names in `Rows`
    # Columns of `predictions`, each with a value for every answer.
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    token_columns: Mapping[str, ArrayLike] = field(default_factory=dict)  # likewise for `tokens`
    # Counts are summed over the run, and each sentence is then shown once, with {count} filled in.
    warnings: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Pass:
    """Subclass it, and list the subclass in all_passes.py. It travels to each replica."""

    option: ClassVar[str]  # the one that asks for it
    version: ClassVar[int] = 1  # raised whenever the same options could give other rows

    @classmethod
    def wanted(cls, setup: Setup) -> bool:
        return bool(setup.options.changed(cls.option))

    @classmethod
    def prepare(cls, setup: Setup) -> Self:
        """Runs once, on the driver: tokenise, find files, and refuse what cannot work."""
        return cls()

    @property
    def cost(self) -> PassCost:
        return PassCost()

    @property
    def model_bytes(self) -> int:
        """Of a second model that it has the replica load. A replica holds only one such."""
        return 0

    @property
    def identities(self) -> Mapping[str, Any]:
        """For the run's id: what decides its numbers and no option's value shows."""
        return {}

    @property
    def rule_versions(self) -> dict[str, int]:
        return {type(self).__name__: self.version}

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        """There is at least one answer, and each has a token."""
        raise NotImplementedError

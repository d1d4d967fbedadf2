"""What classifiers learn from: units, with their labels, groups, features and vectors."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from reslens.tasks.classify.classifiers import Classifier
from reslens.tasks.classify.features import Features, features_of
from reslens.tasks.classify.probes import mean_embeddings
from reslens.tasks.passes.states import usual_layers
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Bools, Floats, Ints
from reslens.tasks.stats.linear import Vectors

MAX_PROBED_LAYERS = 6


@dataclass(frozen=True)
class Units:
    """A unit without a label is neither wrong nor correct.

    Folds, subsets and the verdict's resamples are drawn from `order` and `groups`. Both follow
    from what the units hold, so neither the data's order nor its groups' names changes a verdict.
    """

    traces: Traces
    labelled: Bools
    wrong: Bools
    groups: Ints  # numbered from 0
    order: Ints  # the units' indices, sorted by their content
    features: dict[str, Features]  # by set
    embeddings: Vectors | None
    states: dict[int, Vectors]  # by layer
    attention: Vectors | None
    # Sentences whose label is their answer's. Of such wrong ones, only some are at fault.
    inherits_label: Bools
    # If answers have these, classifiers are fitted to them, and an answer's probability follows.
    sentences: "Units | None" = None

    @staticmethod
    def of(traces: Traces) -> "Units":
        """Each with the group of its answer, and with its label unless it has one of its own."""
        correct = traces.by_answer("correct")
        inherits_label = np.zeros(len(traces), bool)
        if traces.sentences is not None:
            sentence_correct = traces.by_sentence("correct")
            inherits_label = np.isnan(sentence_correct) & ~np.isnan(correct)
            correct = np.where(inherits_label, correct, sentence_correct)
        content = _rank_by_content(traces, correct)
        groups = groups_by_content(traces.rows.predictions)[traces.prediction_rows]
        return Units(
            traces=traces,
            labelled=~np.isnan(correct),
            wrong=correct == 0,
            groups=groups,
            order=np.lexsort((content, groups)),
            features=features_of(traces),
            embeddings=mean_embeddings(traces),
            states=traces.states(),
            attention=traces.attention(),
            inherits_label=inherits_label,
        )

    @staticmethod
    def of_answers(traces: Traces) -> "Units":
        """With a context or with spans, they are judged by their sentences."""
        answers = Units.of(traces)
        if traces.has("predictions.context") or traces.has("sentences.correct"):
            return answers.through_sentences()
        return answers

    def through_sentences(self) -> "Units":
        """These answers with their sentences, if the run stored any."""
        if self.sentences is not None or not len(self.traces.rows.sentences):
            return self
        return replace(self, sentences=Units.of(self.traces.sentence_by_sentence()))

    def with_own_labels(self) -> "Units":
        """What scores are measured against. An inherited label serves only to learn from."""
        has_own_label = ~self.inherits_label
        return replace(
            self, labelled=self.labelled & has_own_label, wrong=self.wrong & has_own_label
        )

    def labelled_only_in(self, chosen: Bools) -> "Units":
        """As if the other units, and their sentences, had no labels."""
        sentences = self.sentences
        if sentences:
            sentences = sentences.labelled_only_in(chosen[sentences.traces.answer_of_unit])
        labelled, wrong = self.labelled & chosen, self.wrong & chosen
        return replace(self, labelled=labelled, wrong=wrong, sentences=sentences)

    @property
    def fitted(self) -> "Units":
        """The units that classifiers are fitted to."""
        return self.sentences or self

    @property
    def probed_states(self) -> dict[int, Vectors]:
        """What classifiers read. Each layer takes 25 fits in each draw of the folds.

        So of many layers they read those nearest to the usual three, and `--probe-layers all` has
        the verdict of `--probe`.
        """
        if len(self.states) <= MAX_PROBED_LAYERS:
            return self.states
        stored = np.array(list(self.states))
        usual = usual_layers(self.traces.n_layers)
        nearest = [int(stored[np.abs(stored - layer).argmin()]) for layer in usual]
        return {layer: self.states[layer] for layer in nearest}

    def supports(self, classifier: Classifier) -> bool:
        """Whether the run stored all that it reads."""
        is_stored = {
            "control": self.embeddings is not None,
            "trajectory": self.traces.inner_layers,
            "probe": bool(self.fitted.states),
            "attention": self.fitted.attention is not None,
        }
        return all(is_stored.get(name, True) for name in classifier.feature_sets)


def groups_by_content(predictions: pa.Table) -> Ints:
    """(row,) its group, numbered by the prompts, answers and labels that the groups hold.

    Groups that tie hold the same, so it does not matter which comes first.
    """
    members = defaultdict(list)
    names = predictions["group_id"].to_pylist()
    texts = [predictions[column].fill_null("").to_pylist() for column in ("prompt", "emitted")]
    labels = predictions["correct"].cast(pa.int8()).fill_null(-1).to_pylist()
    for name, *content in zip(names, *texts, labels, strict=True):
        members[name].append(content)
    in_order = sorted(members, key=lambda name: sorted(members[name]))
    numbers = {name: number for number, name in enumerate(in_order)}
    return np.array([numbers[name] for name in names], np.int64)


def _rank_by_content(traces: Traces, correct: Floats) -> Ints:
    """(unit,) its rank by prompt, tokens and label. Scores would vary with the batches."""
    prompts = traces.rows.predictions["prompt"].take(traces.prediction_rows).to_pylist()
    labels = np.nan_to_num(correct, nan=-1).tolist()
    contents = list(zip(prompts, traces.token_ids_by_unit(), labels, strict=True))
    ranks = {content: rank for rank, content in enumerate(sorted(set(contents)))}
    return np.array([ranks[content] for content in contents], np.int64)

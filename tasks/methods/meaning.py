"""Which of a question's answers mean the same: by the run's grader, or by an entailment model."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from reslens.core.errors import InputError
from reslens.tasks.grading.graders import Rules
from reslens.tasks.models.model_files import ModelFiles

Pair = tuple[str, str]
# For a question and pairs of its answers: whether each pair means the same, and how nearly.
Same = Callable[[str, Sequence[Pair]], list[tuple[bool, float]]]

_QUESTION_CHARACTERS = 400  # from its end; an entailment model reads a few hundred tokens
_BATCH = 16


class Meaning(NamedTuple):
    cluster: int
    agrees: bool
    similarity: float


def clusters(question: str, answer: str, samples: Sequence[str], same: Same) -> list[Meaning]:
    """A sample joins the first cluster whose first member means the same (arXiv 2302.09664)."""
    answer, texts = answer.strip(), [sample.strip() for sample in samples]
    others = [text for text in dict.fromkeys(texts) if text != answer]
    to_answer = dict(zip(others, same(question, [(answer, text) for text in others]), strict=True))
    cluster: dict[str, int] = {}
    firsts: list[str] = []
    for text in dict.fromkeys(texts):
        found = same(question, [(first, text) for first in firsts])
        cluster[text] = next((at for at, (agrees, _) in enumerate(found) if agrees), len(firsts))
        firsts += [text] * (cluster[text] == len(firsts))
    return [Meaning(cluster[text], *to_answer.get(text, (True, 1.0))) for text in texts]


def by_rules(rules: Rules) -> Same:
    return lambda _, pairs: [(agree := rules.same(*pair), float(agree)) for pair in pairs]


class Entailment:
    """Two answers mean the same if, after their question, each entails the other."""

    def __init__(self, files: ModelFiles, device: Any) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        from reslens.tasks.models.loading import pretrained

        self._label = entailment_label(files)
        with pretrained(files, "the entailment model") as source:
            self._tokenizer = AutoTokenizer.from_pretrained(**source)
            self._model = AutoModelForSequenceClassification.from_pretrained(**source)
        self._model.to(device).eval()

    def __call__(self, question: str, pairs: Sequence[Pair]) -> list[tuple[bool, float]]:
        lead = question[-_QUESTION_CHARACTERS:]
        both = [[f"{lead} {text}" for text in way] for a, b in pairs for way in ((a, b), (b, a))]
        holds, shares = [], []
        for start in range(0, len(both), _BATCH):
            premises, claims = map(list, zip(*both[start : start + _BATCH], strict=True))
            inputs = self._tokenizer(premises, claims, padding=True, truncation=True)
            tensors = inputs.convert_to_tensors("pt").to(self._model.device)
            probabilities = self._model(**tensors).logits.float().softmax(1)
            holds += (probabilities.argmax(1) == self._label).tolist()
            shares += probabilities[:, self._label].tolist()
        return [
            (holds[at] and holds[at + 1], (shares[at] + shares[at + 1]) / 2)
            for at in range(0, len(both), 2)
        ]


def entailment_label(files: ModelFiles) -> int:
    """Which of the classifier's outputs stands for entailment. It needs no weights."""
    from transformers import AutoConfig

    from reslens.tasks.models.loading import pretrained

    with pretrained(files, "the configuration") as source:
        labels = AutoConfig.from_pretrained(**source).id2label
    found = [at for at, name in labels.items() if name.lower().startswith("entail")]
    if len(found) != 1:
        raise InputError(
            f"--entailment-model {files.name} has no label 'entailment'; "
            "give a classifier such as facebook/bart-large-mnli"
        )
    return int(found[0])

"""A classifier that says whether one text entails another. Importing this loads no torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from reslens.core.errors import InputError
from reslens.tasks.models.model_files import ModelFiles, locate_model

_BATCH_PAIRS = 16
_DTYPE = "float32"  # whatever the checkpoint's: on most CPUs half precision is many times slower


class TextPair(NamedTuple):
    premise: str
    hypothesis: str


class Entailed(NamedTuple):
    holds: bool  # whether entailment is the likeliest label
    probability: float
    truncated: bool  # the pair was longer than the model reads


class EntailmentModel:
    def __init__(self, files: ModelFiles, device: Any) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        from reslens.tasks.models.loading import pretrained

        self.files = files
        self._label = entailment_label(files)
        with pretrained(files, "the entailment model") as source:
            self._tokenizer = AutoTokenizer.from_pretrained(**source)
            self._model = AutoModelForSequenceClassification.from_pretrained(**source, dtype=_DTYPE)
        self._model.to(device).eval()
        positions = getattr(self._model.config, "max_position_embeddings", None) or 512
        self._max_tokens = min(self._tokenizer.model_max_length, positions)

    def __call__(self, pairs: Sequence[TextPair]) -> list[Entailed]:
        """Pairs of similar length run together, so that little is padded."""
        by_length = sorted(dict.fromkeys(pairs), key=lambda pair: len("".join(pair)))
        results: dict[TextPair, Entailed] = {}
        for start in range(0, len(by_length), _BATCH_PAIRS):
            batch = by_length[start : start + _BATCH_PAIRS]
            results.update(zip(batch, self._classify(batch), strict=True))
        return [results[pair] for pair in pairs]

    def _classify(self, pairs: Sequence[TextPair]) -> list[Entailed]:
        premises = [pair.premise for pair in pairs]
        hypotheses = [pair.hypothesis for pair in pairs]
        whole = self._tokenizer(premises, hypotheses, verbose=False)["input_ids"]
        inputs = self._tokenizer(
            premises,
            hypotheses,
            padding=True,
            truncation=True,
            max_length=self._max_tokens,
            return_tensors="pt",
        )
        logits = self._model(**inputs.to(self._model.device)).logits
        probabilities = logits.float().softmax(1).cpu()  # (pair, label)
        return [
            Entailed(
                holds=int(by_label.argmax()) == self._label,
                probability=float(by_label[self._label]),
                truncated=len(token_ids) > self._max_tokens,
            )
            for by_label, token_ids in zip(probabilities, whole, strict=True)
        ]


def locate_entailment_model(name: str, trust_remote_code: bool) -> ModelFiles:
    files = locate_model(name, None, trust_remote_code)
    entailment_label(files)  # refuses another kind of model
    return files


def entailment_bytes(files: ModelFiles) -> int:
    """The memory that the classifier's weights take. It needs only the configuration."""
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    from reslens.tasks.models.loading import pretrained

    with pretrained(files, "the architecture") as source, torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(
            AutoConfig.from_pretrained(**source),
            dtype=_DTYPE,
            trust_remote_code=files.trust_remote_code,
        )
    return sum(parameter.nbytes for parameter in model.parameters())


def entailment_label(files: ModelFiles) -> int:
    """Which of the classifier's outputs stands for entailment. It needs no weights."""
    from transformers import AutoConfig

    from reslens.tasks.models.loading import pretrained

    with pretrained(files, "the configuration") as source:
        labels = AutoConfig.from_pretrained(**source).id2label
    outputs = [output for output, name in labels.items() if name.lower().startswith("entail")]
    if len(outputs) != 1:
        raise InputError(
            f"--entailment-model {files.name} has no label 'entailment'; "
            "give a classifier such as facebook/bart-large-mnli"
        )
    return int(outputs[0])

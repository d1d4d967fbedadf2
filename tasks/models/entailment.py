"""A classifier that says whether one text entails another. Importing this loads no torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from reslens.core.errors import InputError
from reslens.tasks.models.model_files import ModelFiles, locate_model

T = TypeVar("T")

_BATCH_BYTES = 6_000  # of text, which is about 1,300 tokens
_LEAST_BYTES = 40  # that a text counts as, for its special tokens
_DTYPE = "float32"  # whatever the checkpoint's: on most CPUs half precision is many times slower


class TextPair(NamedTuple):
    premise: str
    hypothesis: str


class Entailed(NamedTuple):
    holds: bool  # whether entailment is the likeliest label
    probability: float
    truncated: bool  # the pair was longer than the model reads
    contradiction: float = 0.0  # its probability, if the model has that label


class EntailmentModel:
    def __init__(self, files: ModelFiles, device: Any, dtype: str = _DTYPE) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        from reslens.tasks.models.deberta import UnpaddedDeberta, is_deberta_v3
        from reslens.tasks.models.loading import pretrained

        self.files = files
        self._label = entailment_label(files)
        with pretrained(files, "the entailment model") as source:
            self._tokenizer = AutoTokenizer.from_pretrained(**source)
            self._model = AutoModelForSequenceClassification.from_pretrained(**source, dtype=dtype)
        self._model.to(device).eval().requires_grad_(False)
        config = self._model.config
        self._contradicting = _outputs(config.id2label, "contradict")
        self._unpadded = UnpaddedDeberta(self._model) if is_deberta_v3(config) else None
        positions = getattr(config, "max_position_embeddings", None) or 512
        self._max_tokens = min(self._tokenizer.model_max_length, positions)

    def __call__(self, pairs: Sequence[TextPair]) -> list[Entailed]:
        results: dict[TextPair, Entailed] = {}
        for batch in _batches(pairs, lambda pair: len("".join(pair).encode())):
            results.update(zip(batch, self._classify(batch), strict=True))
        return [results[pair] for pair in pairs]

    def mean_states(self, texts: Sequence[str], layer: int) -> NDArray[np.float32]:
        """(text, width) of each text by itself. Only a DeBERTa gives them."""
        assert self._unpadded
        states: dict[str, NDArray[np.float32]] = {}
        for batch in _batches(texts, lambda text: len(text.encode())):
            inputs = self._tokenizer(batch, truncation=True, max_length=self._max_tokens)
            means = self._unpadded.mean_states(inputs["input_ids"], layer).cpu().numpy()
            states.update(zip(batch, means, strict=True))
        return np.array([states[text] for text in texts])

    def _classify(self, pairs: Sequence[TextPair]) -> list[Entailed]:
        texts = [pair.premise for pair in pairs], [pair.hypothesis for pair in pairs]
        whole = self._tokenizer(*texts, verbose=False)["input_ids"]
        inputs = self._tokenizer(*texts, truncation=True, max_length=self._max_tokens)
        if self._unpadded:
            logits = self._unpadded.logits(inputs["input_ids"])
        else:
            padded = self._tokenizer.pad(inputs, return_tensors="pt", verbose=False)
            logits = self._model(**padded.to(self._model.device)).logits
        probabilities = logits.float().softmax(1).cpu()  # (pair, label)
        return [
            Entailed(
                holds=int(by_label.argmax()) == self._label,
                probability=float(by_label[self._label]),
                truncated=len(token_ids) > self._max_tokens,
                contradiction=float(by_label[self._contradicting].sum()),
            )
            for by_label, token_ids in zip(probabilities, whole, strict=True)
        ]


def _batches(items: Sequence[T], n_bytes: Callable[[T], int]) -> Iterator[list[T]]:
    """Each distinct item once. Those of similar length go together, so that little is padded."""
    batch: list[T] = []
    for item in sorted(dict.fromkeys(items), key=n_bytes):
        if batch and (len(batch) + 1) * max(n_bytes(item), _LEAST_BYTES) > _BATCH_BYTES:
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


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
    outputs = _outputs(labels, "entail")
    if len(outputs) != 1:
        raise InputError(
            f"--entailment-model {files.name} has no label 'entailment'; "
            "give a classifier such as facebook/bart-large-mnli"
        )
    return outputs[0]


def _outputs(labels: Mapping[int, str], start: str) -> list[int]:
    return [int(output) for output, name in labels.items() if name.lower().startswith(start)]

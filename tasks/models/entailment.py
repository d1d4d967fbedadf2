"""A classifier that says whether one text entails another. Importing this loads no torch."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from math import fsum
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from reslens.core.errors import InputError
from reslens.tasks.models.model_files import ModelFiles, locate_model

T = TypeVar("T")

_BATCH_BYTES = 6_000  # of text, which is about 1,300 tokens
_LEAST_BYTES = 40  # that a text counts as, for its special tokens
_DTYPE = "float32"  # whatever the checkpoint's: on most CPUs half precision is many times slower
# Of a pair that is longer than the model reads: a hypothesis's pieces, and a premise's parts.
_PIECES_IN_AN_INPUT, _PARTS_IN_AN_INPUT = 3, 8
_AROUND = 40  # characters
_BOUNDARIES = [re.compile(end) for end in (r"[.!?]\s|[\n。]", r"[,;:]\s|[，、]", r"\s")]


class TextPair(NamedTuple):
    premise: str
    hypothesis: str


class Entailed(NamedTuple):
    holds: bool  # whether entailment is the likeliest label
    probability: float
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
        """A hypothesis that is read in pieces is entailed only as far as each of them is."""
        pieces_of = {pair: self._fitting(pair) for pair in dict.fromkeys(pairs)}
        pieces = [piece for of_pair in pieces_of.values() for piece in of_pair]
        results: dict[TextPair, Entailed] = {}
        for batch in _batches(pieces, lambda pair: len("".join(pair).encode())):
            results.update(zip(batch, self._classify(batch), strict=True))
        return [_all_of([results[piece] for piece in pieces_of[pair]]) for pair in pairs]

    def mean_states(self, texts: Sequence[str], layer: int) -> NDArray[np.float32]:
        """(text, width) of each text by itself. Only a DeBERTa gives them."""
        assert self._unpadded
        pieces_of = [self._pieces(text, self._max_tokens) for text in texts]
        pieces = [piece for of_text in pieces_of for piece in of_text]
        states: dict[str, NDArray[np.float32]] = {}
        for batch in _batches(pieces, lambda text: len(text.encode())):
            means = self._unpadded.mean_states(self._tokenizer(batch)["input_ids"], layer)
            states.update(zip(batch, means.cpu().numpy(), strict=True))
        return np.array([np.mean([states[one] for one in of_text], 0) for of_text in pieces_of])

    def _token_ids(self, *texts: str) -> list[int]:
        """Of a text or a pair, with the special tokens."""
        token_ids: list[int] = self._tokenizer(*texts, verbose=False)["input_ids"]
        return token_ids

    def _fits(self, pair: TextPair) -> bool:
        return len(self._token_ids(*pair)) <= self._max_tokens

    def _fitting(self, pair: TextPair) -> list[TextPair]:
        """Pairs that the model reads whole. They hold all that the hypothesis does not quote."""
        if self._fits(pair):
            return [pair]
        parts = self._pieces(pair.premise, self._max_tokens // _PARTS_IN_AN_INPUT)
        part_tokens = [set(self._token_ids(part)) for part in parts]
        pieces = self._pieces(pair.hypothesis, self._max_tokens // _PIECES_IN_AN_INPUT)
        if len(pieces) > 1:
            pieces = _not_quoted(pieces, pair)
        return [self._with_closest_parts(piece, parts, part_tokens) for piece in pieces]

    def _with_closest_parts(
        self, hypothesis: str, parts: Sequence[str], part_tokens: Sequence[set[int]]
    ) -> TextPair:
        """As many as fit of those that share most of its rare tokens, in the premise's order."""
        own_tokens = set(self._token_ids(hypothesis))
        shared = [tokens & own_tokens for tokens in part_tokens]
        n_parts_with = Counter(token for tokens in shared for token in tokens)
        relevance = [fsum(1 / n_parts_with[token] for token in tokens) for tokens in shared]
        closest = sorted(range(len(parts)), key=lambda part: -relevance[part])

        def with_parts(count: int) -> TextPair:
            return TextPair("".join(parts[part] for part in sorted(closest[:count])), hypothesis)

        counts = range(1, len(parts) + 1)
        return with_parts(bisect_left(counts, True, key=lambda n: not self._fits(with_parts(n))))

    def _pieces(self, text: str, most_tokens: int) -> list[str]:
        """They make up the text."""
        if len(text) < 2 or len(self._token_ids(text)) <= most_tokens:
            return [text]
        cut = _middle(text)
        return self._pieces(text[:cut], most_tokens) + self._pieces(text[cut:], most_tokens)

    def _classify(self, pairs: Sequence[TextPair]) -> list[Entailed]:
        texts = [pair.premise for pair in pairs], [pair.hypothesis for pair in pairs]
        inputs = self._tokenizer(*texts)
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
                contradiction=float(by_label[self._contradicting].sum()),
            )
            for by_label in probabilities
        ]


def _all_of(pieces: Sequence[Entailed]) -> Entailed:
    return Entailed(
        holds=all(piece.holds for piece in pieces),
        probability=min((piece.probability for piece in pieces), default=1.0),
        contradiction=max((piece.contradiction for piece in pieces), default=0.0),
    )


def _not_quoted(pieces: Sequence[str], pair: TextPair) -> list[str]:
    """A piece of the hypothesis that the premise holds word for word needs no reading.

    The words around it must be the same too, or a "not" could go missing between two pieces.
    """
    return [
        piece
        for piece, end in zip(pieces, accumulate(map(len, pieces)), strict=True)
        if pair.hypothesis[max(0, end - len(piece) - _AROUND) : end + _AROUND] not in pair.premise
    ]


def _middle(text: str) -> int:
    """Where to cut it in two: after a sentence, or else a clause or a word, if one ends near."""
    middle, reach = len(text) // 2, len(text) // 4
    for boundary in _BOUNDARIES:
        if cuts := [end.end() for end in boundary.finditer(text, middle - reach, middle + reach)]:
            return min(cuts, key=lambda cut: abs(cut - middle))
    return middle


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

"""A model's size, limits and tokenizer, learnt without its weights.

Learning them takes torch and transformers, whose import is a third of a small run. So they are
cached, and a driver that has met the model before imports neither.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

from reslens.core.files import cache_folder, replacing
from reslens.core.options import DTYPES
from reslens.tasks.models.model_files import ModelFiles

_SAMPLES = [" Great minds  think\n\nalike ", "東京 🙂, café's 007", "a\tb <s> <|endoftext|>"]


@dataclass(frozen=True)
class ModelFacts:
    parameters: int
    n_layers: int
    context_length: int | None
    vocabulary: int
    dtype: str  # the checkpoint's own
    bos_token_id: int | None
    tokenizer_json: str | None  # where the `tokenizers` library alone encodes the same


@dataclass(frozen=True)
class PlainTokenizer:
    """The part of a transformers tokenizer that sharding calls, without transformers."""

    definition: str
    bos_token_id: int | None

    @cached_property
    def _backend(self) -> Any:
        from tokenizers import Tokenizer

        backend = Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        return backend

    def __call__(self, texts: list[str], add_special_tokens: bool, **_: Any) -> dict[str, Any]:
        found = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return {"input_ids": [encoding.ids for encoding in found]}


def model_facts(files: ModelFiles) -> ModelFacts:
    releases = "-".join(version(package) for package in ("reslens", "transformers", "tokenizers"))
    trust = "-trusted" if files.trust_remote_code else ""
    memo = cache_folder() / "models" / f"{files.revision}-{releases}{trust}.json"
    with suppress(OSError, ValueError, TypeError):
        return ModelFacts(**json.loads(memo.read_text()))
    facts = _inspect(files)
    with suppress(OSError), replacing(memo) as scratch:  # without a cache it only takes longer
        scratch.write_text(json.dumps(asdict(facts)))
    return facts


def sharding_tokenizer(files: ModelFiles, facts: ModelFacts, chat: bool) -> Any:
    if facts.tokenizer_json and not chat:
        return PlainTokenizer(facts.tokenizer_json, facts.bos_token_id)
    from reslens.tasks.models.loading import load_tokenizer

    return load_tokenizer(files)


def checkpoint_dtype(config: Any) -> str:
    name = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    return name if name in DTYPES else "float32"


def _inspect(files: ModelFiles) -> ModelFacts:
    from reslens.tasks.models import loading
    from reslens.tasks.models.blocks import context_length, find_blocks, vocabulary_of

    config = loading.load_config(files)
    dtype = checkpoint_dtype(config)
    model = loading.empty_model(files, config)
    with loading.naming(files.name):
        n_layers = len(find_blocks(model))
    tokenizer = loading.load_tokenizer(files)
    definition = None
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        plain = PlainTokenizer(backend.to_str(), None)
        samples = [*_SAMPLES, *tokenizer.all_special_tokens]
        own, ours = (t(samples, add_special_tokens=False)["input_ids"] for t in (tokenizer, plain))
        definition = plain.definition if own == ours else None
    parameters = sum(parameter.numel() for parameter in model.parameters())
    limits = (context_length(config), vocabulary_of(model))
    return ModelFacts(parameters, n_layers, *limits, dtype, tokenizer.bos_token_id, definition)

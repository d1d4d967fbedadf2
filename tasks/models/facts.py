"""A model's size, limits and tokenizer, learnt without its weights.

Learning them takes torch and transformers, whose import is a third of a small run. So they are
cached, and a driver that has met the model before imports neither.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import cached_property
from importlib.metadata import version
from typing import Any

from reslens.core.errors import InputError
from reslens.core.files import cache_folder, replacing
from reslens.core.options import DTYPES, GIGABYTE
from reslens.tasks.models.cache_shape import attention_windows, key_value_width
from reslens.tasks.models.model_files import ModelFiles

# transformers and its libraries turn these formats back into floats, on loading or on first use.
_WIDENED_EVERYWHERE = ("compressed-tensors",)
_WIDENED_ON_CPU = (*_WIDENED_EVERYWHERE, "fp8", "mxfp4")
_CACHE_FORMAT = 3  # rises when `ModelFacts` gains a field
_TEST_TEXTS = [" Great minds  think\n\nalike ", "東京 🙂, café's 007", "a\tb <s> <|endoftext|>"]


@dataclass(frozen=True)
class ModelFacts:
    parameters: int
    n_layers: int
    width: int  # of the residual stream
    context_length: int | None
    vocabulary: int
    dtype: str  # the checkpoint's own
    bos_token_id: int | None
    tokenizer_json: str | None = None  # where the `tokenizers` library alone encodes the same
    quantisation: str | None = None
    stored_bytes: int = 0  # of a quantised checkpoint's files
    key_value_width: int = 0  # the numbers that one layer caches for a token
    windows: Sequence[int | None] = ()  # one for each layer that does so
    least_resident: int = 0  # the parameters in memory when all blocks are offloaded

    def chosen_dtype(self, asked: str | None, on_gpu: bool) -> str:
        """Half precision is slow on most CPUs."""
        return asked or (self.dtype if on_gpu else "float32")

    def weight_bytes(self, dtype: str, on_gpu: bool = True) -> int:
        """The memory that the weights take, once loaded."""
        widened_formats = _WIDENED_EVERYWHERE if on_gpu else _WIDENED_ON_CPU
        if self.quantisation in widened_formats or not self.stored_bytes:
            return self.parameters * DTYPES[dtype]
        unquantised_weights = 2 * self.vocabulary * self.width  # the embeddings and the head
        added_bytes_each = max(0, DTYPES[dtype] - DTYPES[self.dtype])
        return self.stored_bytes + unquantised_weights * added_bytes_each

    def weight_limit(self, dtype: str, on_gpu: bool, most_bytes: int | None) -> int | None:
        """`most_bytes`, if blocks must be offloaded to keep to it. One too low is refused."""
        weights = self.weight_bytes(dtype, on_gpu)
        if most_bytes is None or most_bytes >= weights:
            return None
        if self.quantisation:
            raise InputError(
                "quantised weights cannot be read from disk as they are needed; "
                f"leave out --weight-memory, or give {_gigabytes(weights, ROUND_CEILING)} or more"
            )
        if most_bytes < (least := self.least_resident * DTYPES[dtype]):
            raise InputError(
                "--weight-memory must hold the embeddings, the head and one block; "
                f"give {_gigabytes(least, ROUND_CEILING)} or more"
            )
        return most_bytes

    def offloading_advice(self, dtype: str, room: int) -> str:
        """To end a refusal, where weights may take `room` bytes. It is empty if no value helps.

        Half is left for packs, since the larger they are, the less often the weights are read.
        """
        least = _gigabytes(self.least_resident * DTYPES[dtype], ROUND_CEILING)
        if self.quantisation or float(least) * GIGABYTE > room:
            return ""
        value = max(least, _gigabytes(room // 2, ROUND_FLOOR), key=float)
        return f". With --weight-memory {value} it fits, and reads the other weights from disk"


def _gigabytes(size: int, rounding: str) -> str:
    return f"{Context(prec=2, rounding=rounding).divide(size, GIGABYTE):f}"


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
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return {"input_ids": [encoding.ids for encoding in encodings]}

    def decode(self, ids: list[int], skip_special_tokens: bool, **_: Any) -> str:
        return str(self._backend.decode(ids, skip_special_tokens))


def model_facts(files: ModelFiles) -> ModelFacts:
    releases = "-".join(version(package) for package in ("reslens", "transformers", "tokenizers"))
    trust = "-trusted" if files.trust_remote_code else ""
    name = f"{files.revision}-{releases}-{_CACHE_FORMAT}{trust}.json"
    cache_file = cache_folder() / "models" / name
    with suppress(OSError, ValueError, TypeError):
        return ModelFacts(**json.loads(cache_file.read_text()))
    facts = _learn_facts(files)
    with suppress(OSError), replacing(cache_file) as scratch:  # without it, it only takes longer
        scratch.write_text(json.dumps(asdict(facts)))
    return facts


def sharding_tokenizer(files: ModelFiles, facts: ModelFacts, chat: bool) -> Any:
    if facts.tokenizer_json and not chat:
        return PlainTokenizer(facts.tokenizer_json, facts.bos_token_id)
    from reslens.tasks.models.loading import load_tokenizer

    return load_tokenizer(files)


def _checkpoint_dtype(config: Any) -> str:
    name = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    if name in DTYPES:
        return name
    return "bfloat16" if _quantisation(config) else "float32"


def facts_of(model: Any, tokenizer: Any) -> ModelFacts:
    from reslens.tasks.models.blocks import (
        context_length,
        find_blocks,
        least_resident,
        vocabulary_of,
    )

    width = getattr(model.config.get_text_config(), "hidden_size", None)
    n_layers = len(find_blocks(model))
    return ModelFacts(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        n_layers=n_layers,
        width=width or model.get_input_embeddings().weight.shape[1],
        context_length=context_length(model.config),
        vocabulary=vocabulary_of(model),
        dtype=str(model.dtype).removeprefix("torch."),
        bos_token_id=tokenizer.bos_token_id,
        key_value_width=key_value_width(model.config),
        windows=attention_windows(model.config, n_layers),
        least_resident=least_resident(model),
    )


def _quantisation(config: Any) -> str | None:
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            return str(dict(settings).get("quant_method", "bitsandbytes"))
    return None


def _learn_facts(files: ModelFiles) -> ModelFacts:
    from reslens.tasks.models import loading

    config = loading.load_config(files)
    dtype = _checkpoint_dtype(config)
    quantisation = _quantisation(config)
    model = loading.empty_model(files, config)
    tokenizer = loading.load_tokenizer(files)
    definition = _plain_definition(tokenizer)
    with loading.pretrained(files, "the size"):
        return replace(
            facts_of(model, tokenizer),
            dtype=dtype,
            tokenizer_json=definition,
            quantisation=quantisation,
            stored_bytes=(files.base or files).stored_bytes() if quantisation else 0,
        )


def _plain_definition(tokenizer: Any) -> str | None:
    """What `PlainTokenizer` takes, unless transformers adds steps of its own to the encoding."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not backend:
        return None
    plain = PlainTokenizer(backend.to_str(), None)
    texts = [*_TEST_TEXTS, *tokenizer.all_special_tokens]
    expected_ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
    plain_ids = plain(texts, add_special_tokens=False)["input_ids"]
    return plain.definition if plain_ids == expected_ids else None

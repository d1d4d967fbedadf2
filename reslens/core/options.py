"""The settings that decide a run's numbers, and the identity that follows from them."""

import hashlib
import json
import math
import secrets
from dataclasses import asdict, dataclass
from typing import Any

from reslens.core.errors import InputError

DEFAULT_MODEL = "openai-community/gpt2-xl"
DTYPES = {"float32": 4, "bfloat16": 2, "float16": 2}  # and their bytes
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def plain(value: Any) -> Any:
    """A numpy number as Python's own, which JSON can hold. Anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def dtype_name(given: object) -> str | None:
    """The full name of a `--dtype`, or None where the device is to decide."""
    if given is None or given == "auto":
        return None
    name = str(given).lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in DTYPES:
        raise InputError(f"--dtype {given} is not one of {', '.join(DTYPES)}")
    return name


def work_memory_bytes(megabytes: int | None) -> int | None:
    if megabytes is not None and megabytes < 1:
        raise InputError("--work-memory is in megabytes, and must be at least 1")
    return megabytes and int(megabytes * 2**20)


@dataclass(frozen=True)
class Settings:
    """How prompts are put to the model, and what is done with its reply."""

    kind: str = "score"  # or "generate", which has no answers to compare with
    template: str | None = None
    chat: bool = False
    bos: bool = True
    match: str = "exact"
    single_token: bool = False
    max_new_tokens: int = 32
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    text: str | None = None  # a given continuation, read in place of a generated one

    def __post_init__(self) -> None:
        if self.match not in ("exact", "text"):
            raise InputError(f"--match {self.match} is neither exact nor text")
        if self.max_new_tokens < 1:
            raise InputError("--max-new-tokens must be at least 1")
        if not (math.isfinite(self.temperature) and self.temperature >= 0):
            raise InputError("--temperature must be 0, for greedy decoding, or more")
        if not 0 < self.top_p <= 1:
            raise InputError("--top-p must be above 0 and at most 1")
        if self.seed is not None and self.seed < 0:
            raise InputError("--seed must be 0 or more")
        if self.text is not None and not self.text.strip(" "):
            raise InputError("--text is empty: give the continuation to score")
        if self.text is not None and self.temperature:
            raise InputError("--text scores a given continuation, so nothing can be sampled")

    @property
    def decodes(self) -> bool:
        """Whether the model generates token by token."""
        return self.text is None if self.kind == "generate" else self.match == "text"

    def recorded(self, dtype: str) -> dict[str, Any]:
        """The settings that apply to this kind of run, as `runs.settings` holds them."""
        names = ["template", "chat", "bos"]
        if self.kind == "score":
            names += ["match", "single_token"]
        else:
            names += ["temperature", "top_p", "seed", "text"]
        if self.decodes:
            names.append("max_new_tokens")
        values = asdict(self)
        return {"dtype": dtype} | {name: values[name] for name in names}


def generation_settings(
    temperature: float | None, top_p: float | None, seed: int | None, **others: Any
) -> Settings:
    """Greedy unless one of the three is given. A sample gets a seed, so it can be repeated."""
    if temperature is None:
        temperature = 0.0 if top_p is None and seed is None else 1.0
    if temperature == 0:
        Settings(top_p=1.0 if top_p is None else top_p)  # unused, but a bad value is still refused
        top_p, seed = None, None
    elif seed is None:
        seed = secrets.randbelow(2**31)
    return Settings(
        kind="generate",
        temperature=float(temperature),
        top_p=1.0 if top_p is None else float(top_p),
        seed=plain(seed),
        **{name: plain(value) for name, value in others.items()},
    )


def run_identity(model_revision: str, data_hash: str, recorded: dict[str, Any]) -> str:
    """The same weights, data and settings give the same id, whatever they are called."""
    decisive = json.dumps([model_revision, data_hash, recorded], sort_keys=True)
    return hashlib.sha256(decisive.encode()).hexdigest()[:12]

"""Which weights a model's name stands for. This needs neither torch nor the weights."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.files import cache_folder, is_detector_file, is_lens_file, replacing
from reslens.tasks.models import model_hub
from reslens.tasks.models.model_hub import ADAPTER_CONFIG, CONFIG

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # or their shards, with an index
_COMMIT = re.compile("[0-9a-f]{40}")
_ADAPTER_AND_BASE = re.compile(r"(?P<adapter>[0-9a-f]{40})\+(?P<base>[0-9a-f]{40,64})")

_MODEL_SUFFIXES = {".safetensors", ".bin", ".model", ".jinja", ".tiktoken"}
# Users' data, notes and scripts have these too, so the name decides.
_SHARED_SUFFIXES = {".json", ".txt", ".py"}
_MODEL_NAMES = re.compile(
    r"""
    # What transformers and peft read.
    config | tokenizer | _tokens | vocab | merges | template | processor | \.index\.
    | ^(tekken|params|emoji|dict|normalizer|byte_maps|word_shape|word_pronunciation)\.
    # What trainers and publishers save with a model.
    | ^trainer_ | args\. | ^(all|train|eval|test|predict)_results\. | ^zero_to_fp32\.
    | ^(licen[cs]e|notice|requirements|modules)\b
    """,
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as the user gave it
    location: str  # a hub id, or an absolute path
    revision: str  # the hub's commit, or a hash of the folder's files; then "+" and its base's
    is_folder: bool
    trust_remote_code: bool = False
    base: "ModelFiles | None" = None  # where these are the files of an adapter

    @property
    def commit(self) -> str | None:
        return None if self.is_folder else self.revision.partition("+")[0]

    @property
    def needs_hub(self) -> bool:
        return not self.is_folder or (self.base is not None and not self.base.is_folder)

    def find(self, file: str) -> Path | None:
        """One of the small files, fetched if need be."""
        if not self.is_folder:
            return model_hub.fetch(self.location, file, self.commit)
        path = Path(self.location, file)
        return path if path.is_file() else None

    def stored_bytes(self) -> int:
        """The size of the weights' files. A repository may hold copies, which no index names."""
        for weight_file in _WEIGHT_FILES:
            shards = {weight_file}
            if index := self.find(f"{weight_file}.index.json"):
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
            if size := sum(self._size(shard) for shard in shards):
                return size
        return 0

    def _size(self, file: str) -> int:
        if not self.is_folder:
            return model_hub.file_size(self.location, file, self.commit)
        path = self.find(file)
        return path.stat().st_size if path else 0


@dataclass(frozen=True)
class _AdapterBase:
    """The model that an adapter was trained on, as its configuration names it."""

    name: str
    revision: str | None


def locate_model(
    model: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
) -> ModelFiles:
    pinned = _ADAPTER_AND_BASE.fullmatch(revision or "")
    files = _locate(os.fspath(model), pinned["adapter"] if pinned else revision, trust_remote_code)
    adapter_config = _find_adapter_config(files)
    if adapter_config is None:
        return files
    trained_on = _read_adapter_config(files.name, adapter_config)
    if files.is_folder and _has_full_weights(files):
        base = files
    elif pinned:
        base = _locate_base(files, replace(trained_on, revision=pinned["base"]))
    else:
        base = _locate_base(files, trained_on)
    return replace(files, revision=f"{files.revision}+{base.revision}", base=base)


def _locate(name: str, revision: str | None, trust_remote_code: bool) -> ModelFiles:
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if not (folder / CONFIG).is_file() and not (folder / ADAPTER_CONFIG).is_file():
            raise InputError(f"{name} has no config.json; give a folder from save_pretrained()")
        if revision:
            raise InputError(f"--revision is for models on the hub, and {name} is a folder")
        folder = folder.resolve()
        return ModelFiles(name, str(folder), folder_revision(folder), True, trust_remote_code)
    if name and folder.is_file():
        raise InputError(f"{name} is a file; give the model's folder or its hub id")
    return _locate_on_hub(name, revision, trust_remote_code)


def _locate_on_hub(name: str, revision: str | None, trust_remote_code: bool) -> ModelFiles:
    """`name` is ID or ID@REVISION. A run's command pins the latter's commit with `revision`."""
    repository, at, named = name.partition("@")
    if at and repository and Path(repository).expanduser().is_dir():
        raise InputError(
            f"{name}: @REVISION is for models on the hub, and {repository} is a folder"
        )
    if not repository or repository.startswith(("/", ".", "~")) or repository.count("/") > 1:
        raise InputError(f"no such model folder: {name}")
    if at and not named:
        raise InputError(f"{name} lacks a revision after its @")
    if named and revision and revision != named and not _COMMIT.fullmatch(revision):
        raise InputError(f"{name} names its revision, so leave out --revision {revision}")
    commit = model_hub.resolve_commit(repository, revision or named or None)
    return ModelFiles(name, repository, commit, False, trust_remote_code)


def _locate_base(adapter: ModelFiles, trained_on: _AdapterBase) -> ModelFiles:
    try:
        is_folder = Path(trained_on.name).expanduser().is_dir()
        revision = None if is_folder else trained_on.revision
        base = _locate(trained_on.name, revision, adapter.trust_remote_code)
        if _find_adapter_config(base):
            raise InputError("it has an adapter of its own; merge that one first")
    except ReslensError as error:
        where = f"{trained_on.name!r}, the base_model_name_or_path in its {ADAPTER_CONFIG}"
        raise type(error)(f"{adapter.name} is an adapter for {where}: {error}") from error
    return base


def _has_full_weights(files: ModelFiles) -> bool:
    return any(files.find(name) or files.find(f"{name}.index.json") for name in _WEIGHT_FILES)


def _find_adapter_config(files: ModelFiles) -> Path | None:
    """A cached model must work with the hub out of reach.

    An adapter that is missed so is not ignored: transformers looks again on loading.
    """
    if files.is_folder:
        return files.find(ADAPTER_CONFIG)
    return model_hub.fetch_if_reachable(files.location, ADAPTER_CONFIG, files.commit)


def _read_adapter_config(name: str, path: Path) -> _AdapterBase:
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {ADAPTER_CONFIG} of {name}: {first_line(error)}") from error
    refusal = "and reslens loads plain LoRA only"
    for variant in ("alora_invocation_tokens", "layer_replication"):
        if config.get(variant):
            raise InputError(f"{name} is an adapter with {variant}, {refusal}")
    if config.get("peft_type") != "LORA":
        raise InputError(f"{name} is an adapter with the type {config.get('peft_type')}, {refusal}")
    return _AdapterBase(str(config.get("base_model_name_or_path") or ""), config.get("revision"))


def folder_revision(folder: Path) -> str:
    try:
        has_code = _has_code(folder)
        return _hash_files(path for path in _candidates(folder) if _is_models(path, has_code))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


def _candidates(folder: Path) -> list[Path]:
    suffixes = _MODEL_SUFFIXES | _SHARED_SUFFIXES
    return sorted(path for path in folder.iterdir() if path.suffix in suffixes and path.is_file())


def _has_code(folder: Path) -> bool:
    """Whether the model or its tokenizer comes with code, which may read any file."""
    configs = [folder / "config.json", folder / "tokenizer_config.json"]
    return any(path.is_file() and b'"auto_map"' in path.read_bytes() for path in configs)


def _is_models(path: Path, has_code: bool) -> bool:
    if path.suffix in _SHARED_SUFFIXES and not has_code and not _MODEL_NAMES.search(path.name):
        return False
    return not is_detector_file(path) and not is_lens_file(path)


def _hash_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(os.fsencode(path.name) + _hash_file(path))
    return digest.hexdigest()


def _hash_file(path: Path) -> bytes:
    """Weights take minutes to read, so a hash is cached for as long as its file is untouched."""
    status = path.stat()
    stamp = json.dumps([str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    cache_file = cache_folder() / "file-hashes" / hashlib.sha256(stamp.encode()).hexdigest()
    with suppress(OSError):
        if cached := cache_file.read_bytes():
            return cached
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    with suppress(OSError), replacing(cache_file) as scratch:  # without it, it only takes longer
        scratch.write_bytes(digest)
    return digest

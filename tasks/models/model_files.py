"""Which weights a model's name stands for. This needs neither torch nor the weights."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reslens.core.errors import InputError, ReslensError, first_line, rate_limit

_DECISIVE = {".safetensors", ".bin", ".json", ".txt", ".model", ".jinja", ".tiktoken", ".py"}
_CONFIG, _ADAPTER = "config.json", "adapter_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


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
        return not (self.is_folder and (self.base or self).is_folder)

    def find(self, file: str) -> Path | None:
        """One of the small files, fetched if need be."""
        if self.is_folder:
            return path if (path := Path(self.location, file)).is_file() else None
        from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

        cached = try_to_load_from_cache(self.location, file, revision=self.commit)
        if cached is not None or is_offline_mode():
            return Path(cached) if isinstance(cached, str) else None
        with suppress(errors.RemoteEntryNotFoundError):
            return Path(hf_hub_download(self.location, file, revision=self.commit))
        return None

    def stored_bytes(self) -> int:
        """The size of the weights' files. A repository may hold copies, which no index names."""
        for single in _WEIGHTS:
            index = self.find(f"{single}.index.json")
            shards = {*json.loads(index.read_bytes())["weight_map"].values()} if index else {single}
            if size := sum(map(self._size, shards)):
                return size
        return 0

    def _size(self, file: str) -> int:
        if self.is_folder:
            return path.stat().st_size if (path := self.find(file)) else 0
        from huggingface_hub import errors, hf_hub_download

        with suppress(errors.RemoteEntryNotFoundError):
            found = hf_hub_download(self.location, file, revision=self.commit, dry_run=True)
            return found.file_size or 0
        return 0


def locate_model(
    model: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
) -> ModelFiles:
    pinned = re.fullmatch(r"([0-9a-f]{40})\+([0-9a-f]{40,64})", revision or "")
    files = _locate(os.fspath(model), pinned[1] if pinned else revision, trust_remote_code)
    if not (path := _find_adapter(files)):
        return files
    adapter = _read_adapter(files.name, path)
    if files.is_folder and any(
        files.find(w + end) for w in _WEIGHTS for end in ("", ".index.json")
    ):
        # Its hash covers both, but is also that of runs whose reslens ignored the adapter.
        return replace(files, revision=f"{files.revision}+{files.revision}", base=files)
    name = str(adapter.get("base_model_name_or_path") or "")
    base_revision = pinned[2] if pinned else adapter.get("revision")
    try:
        is_folder = Path(name).expanduser().is_dir()
        base = _locate(name, None if is_folder else base_revision, trust_remote_code)
        if _find_adapter(base):
            raise InputError("it has an adapter of its own; merge that one first")
    except ReslensError as error:
        where = f"{name!r}, the base_model_name_or_path in its {_ADAPTER}"
        raise type(error)(f"{files.name} is an adapter for {where}: {error}") from error
    return replace(files, revision=f"{files.revision}+{base.revision}", base=base)


def _find_adapter(files: ModelFiles) -> Path | None:
    """A cached model must work with the hub out of reach, where a download retries for long.

    An adapter that is missed so is not ignored: transformers looks again on loading.
    """
    if files.is_folder:
        return files.find(_ADAPTER)
    from huggingface_hub import file_exists, try_to_load_from_cache

    source: dict[str, Any] = {"filename": _ADAPTER, "revision": files.commit}
    known = try_to_load_from_cache(files.location, **source) is not None
    with suppress(Exception):  # the HTTP client's own errors pass through
        if known or file_exists(files.location, **source):
            return files.find(_ADAPTER)
    return None


def _read_adapter(name: str, path: Path) -> dict[str, Any]:
    try:
        adapter = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {_ADAPTER} of {name}: {first_line(error)}") from error
    extras = [key for key in ("alora_invocation_tokens", "layer_replication") if adapter.get(key)]
    if adapter.get("peft_type") != "LORA" or extras:
        kind = extras[0] if extras else f"the type {adapter.get('peft_type')}"
        raise InputError(f"{name} is an adapter with {kind}, and reslens loads plain LoRA only")
    return adapter


def _locate(name: str, revision: str | None, trust_remote_code: bool) -> ModelFiles:
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if not any((folder / file).is_file() for file in (_CONFIG, _ADAPTER)):
            raise InputError(f"{name} has no config.json; give a folder from save_pretrained()")
        if revision:
            raise InputError(f"--revision is for models on the hub, and {name} is a folder")
        folder = folder.resolve()
        return ModelFiles(name, str(folder), _folder_hash(folder), True, trust_remote_code)
    if name and folder.is_file():
        raise InputError(f"{name} is a file; give the model's folder or its hub id")
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"no such model folder: {name}")
    return ModelFiles(name, name, _hub_commit(name, revision), False, trust_remote_code)


def _hub_config(name: str, revision: str | None) -> str:
    """Falls back on the cache when the hub is out of reach."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(name, _ADAPTER, revision=revision), str):
        with suppress(errors.RemoteEntryNotFoundError):
            return hf_hub_download(name, _CONFIG, revision=revision)
    return hf_hub_download(name, _ADAPTER, revision=revision)


def _hub_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import errors

    at = f"{name} at revision {revision}" if revision else name
    try:
        config = _hub_config(name, revision)
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated: ask for access on the hub, and set HF_TOKEN") from error
    except errors.LocalEntryNotFoundError as error:
        raise rate_limit(at, error) or ReslensError(
            f"{at} is not in the local cache, and the model hub cannot be reached or refuses it; "
            "check the name and the connection, or give a folder"
        ) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = getattr(getattr(error, "response", None), "status_code", 404)
        if status not in (401, 403, 404):
            failure = ReslensError(f"the model hub fails for {at}: {first_line(error)}")
            raise rate_limit(at, error) or failure from error
        raise InputError(
            f"{at} is neither a folder nor a model on the hub; for a private one, set HF_TOKEN"
        ) from error
    except Exception as error:  # its HTTP client's own errors pass through the hub library
        raise ReslensError(f"cannot fetch {at} from the model hub: {first_line(error)}") from error
    return Path(config).parent.name


def _folder_hash(folder: Path) -> str:
    """A hash of the files' content, remembered for as long as none of them is touched."""
    from reslens.core.files import cache_folder, replacing  # `check` runs without platformdirs

    try:
        paths = sorted(p for p in folder.iterdir() if p.suffix in _DECISIVE and p.is_file())
        stamps = [(str(p), (s := p.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for p in paths]
        memo = cache_folder() / "folders" / hashlib.sha256(json.dumps(stamps).encode()).hexdigest()
        with suppress(OSError):
            if known := memo.read_text():
                return known
        whole = hashlib.sha256()
        for path in paths:
            with path.open("rb") as file:
                whole.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    with suppress(OSError), replacing(memo) as scratch:  # without a cache it only takes longer
        scratch.write_text(whole.hexdigest())
    return whole.hexdigest()

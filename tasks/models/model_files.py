"""Which weights a model's name stands for. This needs neither torch nor the weights."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.files import cache_folder, replacing

_DECISIVE = {".safetensors", ".bin", ".json", ".txt", ".model", ".jinja", ".tiktoken", ".py"}


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as the user gave it
    location: str  # a hub id, or an absolute path
    revision: str  # the hub's commit, or a hash of the folder's files
    is_folder: bool
    trust_remote_code: bool = False


def locate_model(
    model: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
) -> ModelFiles:
    name = os.fspath(model)
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if not (folder / "config.json").is_file():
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


def _hub_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download

    at = f"{name} at revision {revision}" if revision else name
    try:  # falls back on the cache when the hub is out of reach
        config = hf_hub_download(name, "config.json", revision=revision)
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated: ask for access on the hub, and set HF_TOKEN") from error
    except errors.LocalEntryNotFoundError as error:
        raise ReslensError(
            f"{at} is not in the local cache, and the model hub cannot be reached or refuses it; "
            "check the name and the connection, or give a folder"
        ) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = getattr(getattr(error, "response", None), "status_code", 404)
        if status not in (401, 403, 404):
            raise ReslensError(f"the model hub fails for {at}: {first_line(error)}") from error
        raise InputError(
            f"{at} is neither a folder nor a model on the hub; for a private one, set HF_TOKEN"
        ) from error
    except Exception as error:  # its HTTP client's own errors pass through the hub library
        raise ReslensError(f"cannot fetch {at} from the model hub: {first_line(error)}") from error
    return Path(config).parent.name


def _folder_hash(folder: Path) -> str:
    """A hash of the files' content, remembered for as long as none of them is touched."""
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

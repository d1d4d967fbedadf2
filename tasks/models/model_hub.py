"""Asking the model hub about a repository, with errors that name the cause.

Its library is imported on use, since a model in a folder does not need it.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from reslens.core.errors import InputError, ReslensError, first_line, rate_limit

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"


def resolve_commit(repository: str, revision: str | None) -> str:
    """The commit that a branch or tag stands for. Out of reach of the hub, the cached one."""
    from huggingface_hub import errors

    described = f"{repository} at revision {revision}" if revision else repository
    try:
        config = _download_config(repository, revision)
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated: ask for access on the hub, and set HF_TOKEN"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise rate_limit(described, error) or ReslensError(
            f"{described} is not in the local cache, and the model hub cannot be reached or "
            "refuses it; check the name and the connection, or give a folder"
        ) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = getattr(getattr(error, "response", None), "status_code", 404)
        if status not in (401, 403, 404):
            failure = ReslensError(f"the model hub fails for {described}: {first_line(error)}")
            raise rate_limit(described, error) or failure from error
        raise InputError(
            f"{described} is neither a folder nor a model on the hub; "
            "for a private one, set HF_TOKEN"
        ) from error
    except Exception as error:  # its HTTP client's own errors pass through the hub library
        raise ReslensError(
            f"cannot fetch {described} from the model hub: {first_line(error)}"
        ) from error
    return Path(config).parent.name  # the cache keeps a file under its commit


def fetch(repository: str, file: str, commit: str | None) -> Path | None:
    """A small file, or None if the repository lacks it."""
    from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, file, revision=commit)
    if isinstance(cached, str):
        return Path(cached)
    known_to_be_absent = cached is not None
    if known_to_be_absent or is_offline_mode():
        return None
    with suppress(errors.RemoteEntryNotFoundError):
        return Path(hf_hub_download(repository, file, revision=commit))
    return None


def fetch_if_reachable(repository: str, file: str, commit: str | None) -> Path | None:
    """As `fetch`, but None at once with the hub out of reach, where a download retries for long."""
    from huggingface_hub import file_exists, try_to_load_from_cache

    cache_knows = try_to_load_from_cache(repository, file, revision=commit) is not None
    with suppress(Exception):  # the HTTP client's own errors pass through
        if cache_knows or file_exists(repository, file, revision=commit):
            return fetch(repository, file, commit)
    return None


def fetch_weights(repository: str, commit: str | None) -> None:
    """With a progress bar on a terminal. Loading them reports any failure, and shows no bar."""
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    bar: Any = partial(tqdm, disable=None)
    with suppress(Exception):  # the HTTP client's own errors pass through
        hf_hub_download(repository, "model.safetensors", revision=commit, tqdm_class=bar)


def file_size(repository: str, file: str, commit: str | None) -> int:
    """In bytes, without a download. It is 0 for a file that the repository lacks."""
    from huggingface_hub import errors, hf_hub_download

    with suppress(errors.RemoteEntryNotFoundError):
        return hf_hub_download(repository, file, revision=commit, dry_run=True).file_size or 0
    return 0


def _download_config(repository: str, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached_adapter = try_to_load_from_cache(repository, ADAPTER_CONFIG, revision=revision)
    if not isinstance(cached_adapter, str):
        with suppress(errors.RemoteEntryNotFoundError):
            return hf_hub_download(repository, CONFIG, revision=revision)
    return hf_hub_download(repository, ADAPTER_CONFIG, revision=revision)

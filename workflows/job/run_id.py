"""A run's id: a hash of all that decides its rows, the versions of our own rules among it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

# An id leaves out a rule at its base version, as it leaves out an option at its default. So a new
# rule changes no id. The base is 1 for any rule that is not listed.
_BASE_VERSIONS = {"exact": 2}


def run_identity(model_revision: str, data_hash: str, recorded: Mapping[str, Any]) -> str:
    """The same weights, data and settings give the same id, whatever they are called."""
    decisive = json.dumps([model_revision, data_hash, recorded], sort_keys=True)
    return hashlib.sha256(decisive.encode()).hexdigest()[:12]


def rule_settings(versions: Mapping[str, int]) -> dict[str, list[str]]:
    """The entry `rules` of a run's settings, such as ["reply 2", "text 3"], if it needs one."""
    revised = [
        f"{rule} {version}"
        for rule, version in sorted(versions.items())
        if version != _BASE_VERSIONS.get(rule, 1)
    ]
    return {"rules": revised} if revised else {}

"""A run's description without the paths of its author's machine, for a page that is passed on."""

import re
import shlex
from dataclasses import replace

from reslens.storage.records import RunInfo
from reslens.tasks.report.wording import last_part, shareable

# The options and settings that name a file or folder, or else something on the hub.
_NAMES_A_PLACE = re.compile(r"(\w+_)?(model|dataset|detector|lens|labels|scores|from|db)(_name)?")
# Those whose value is `module:function` or `file.py:function`.
_PLUG_IN_OPTIONS = ("signal", "grader")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s'"])+""")  # with its quotes
_FOLDER_HASH_LENGTH = 64  # the revision of a model's folder; a hub's commit is shorter


def for_sharing(info: RunInfo) -> RunInfo:
    model_is_folder = len(info.model_revision) == _FOLDER_HASH_LENGTH
    settings = dict(info.settings)
    for name, value in info.settings.items():
        if isinstance(value, str):
            settings[name] = _without_folders(name, value, model_is_folder)
    return replace(
        info,
        model=_without_folders("model", info.model, model_is_folder),
        dataset=_without_folders("dataset", info.dataset, model_is_folder),
        settings=settings,
        command=_shared_command(info.command, model_is_folder),
    )


def _without_folders(option: str, value: str, model_is_folder: bool) -> str:
    if option.removesuffix("_name") in _PLUG_IN_OPTIONS:
        return last_part(value)
    if not _NAMES_A_PLACE.fullmatch(option):
        return value
    if option.startswith(("detector", "lens")) or (option == "model" and model_is_folder):
        return last_part(value)
    return shareable(value)


def _shared_command(command: str, model_is_folder: bool) -> str:
    """Words that name no place keep their quoting."""
    words = _SHELL_WORD.findall(command)
    shared = list(words)
    for index, word in enumerate(words[:-1]):
        if word == "--":  # a prompt follows
            break
        if word.startswith("--"):
            option = word.removeprefix("--").replace("-", "_")
            (value,) = shlex.split(words[index + 1])
            shortened = _without_folders(option, value, model_is_folder)
            if shortened != value:
                shared[index + 1] = shlex.quote(shortened)
    return command if shared == words else " ".join(shared)

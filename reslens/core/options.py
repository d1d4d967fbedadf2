"""Every option, declared once. The commands, the Python signatures and `runs.settings` follow."""

import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from functools import partial
from typing import Any, Literal, Self, dataclass_transform
from urllib.parse import urlsplit

from reslens.core.errors import InputError
from reslens.core.plugins import Plugin, load_plugin


class DefaultModel(str):
    """The name of the model that is used if none is given. A detector's takes its place."""


DEFAULT_MODEL = DefaultModel("openai-community/gpt2-xl")
LATEST = "latest"  # names the run that was begun last
DTYPES = {"float32": 4, "bfloat16": 2, "float16": 2}  # and their bytes
GIGABYTE = 2**30
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def option(
    default: Any, metavar: str | None, help: str, tidy: Any = None, **limits: float | str
) -> Any:
    """`tidy` puts a given value into its usual form, and `limits` are those of pydantic's Field."""
    details = {"metavar": metavar, "help": help, "tidy": tidy, "limits": limits}
    return field(default=default, metadata=details)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Group:
    """Options that go together. A command or a function takes whole groups."""

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, kw_only=True)

    @classmethod
    def within(cls, options: "Group", **more: Any) -> Self:
        """This group's part of a larger record."""
        values = {name: getattr(options, name) for name in names_of(cls) if name in DECLARED}
        return cls(**(values | more))


def names_of(*groups: type[Group] | str) -> list[str]:
    """The names of these options, and of those in these groups, each once."""
    names = []
    for group in groups:
        if isinstance(group, str):
            names.append(group)
        else:
            names += [declared.name for declared in fields(group)]  # type: ignore[arg-type]
    return list(dict.fromkeys(names))


def _dtype_name(given: object) -> str | None:
    name = str(given).lower().removeprefix("torch.")
    return None if name == "auto" else _DTYPE_ALIASES.get(name, name)


def _layer_list(option: str, words: tuple[str, ...], given: object) -> str:
    """One of `words`, or numbers. They are sorted, so that the same layers give the same run id."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        given = ",".join(map(str, given))
    text = str(given)
    if text in words:
        return text
    layers = [layer.strip() for layer in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,6}", layer) for layer in layers):
        named = ", ".join(f"`{word}`" for word in words)
        raise InputError(f"{option} {text:.60}: give {named}, or numbers such as 4,8,11")
    return ",".join(map(str, sorted(set(map(int, layers)))))


def _grader_plugin(given: object) -> Plugin:
    return load_plugin(given, "--grader", ["question", "reply", "answers"])


def _signal_plugins(given: object) -> tuple[Plugin, ...]:
    signals = given if isinstance(given, list | tuple) else [given]
    return tuple(load_plugin(signal, "--signal", ["answer"]) for signal in signals)


def _server_address(given: object) -> str:
    """It is stored and shown, so it may hold no secret. Nor does an error repeat it."""
    address = str(given).strip().rstrip("/")
    if re.search("[@?#]", address):
        raise InputError("a server's address takes no password or query; set OPENAI_API_KEY")
    with suppress(ValueError):
        url = urlsplit(address)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return address
    raise InputError("a server's address is a URL such as http://localhost:8000/v1")


def _run_name(given: object) -> str:
    """Wherever a run is asked for, it must not pass for anything but a name."""
    name = str(given).strip()
    if not name or len(name) > 100 or not name.isprintable() or name.startswith("-"):
        raise InputError(f"--name {name!r:.60}: give 1 to 100 characters, and no - before them")
    if name == LATEST or re.fullmatch("[0-9a-f]{12}", name):
        raise InputError(f"--name {name} is taken: `{LATEST}` and ids name runs already")
    return name


class Naming(Group):
    """It is no part of a run's id."""

    name: str | None = option(
        None, "NAME", "A name for the run. Another run that had it loses it.", _run_name
    )


class ModelOptions(Group):
    revision: str | None = option(None, "R", "A branch, tag or commit of the model on the hub.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = option(
        None, "T", "Default: float32 on CPUs, the checkpoint's on GPUs.", _dtype_name
    )
    trust_remote_code: bool = option(False, None, "Run the code that comes with the model.")


class LensOption(Group):
    lens: str | None = option(None, "FILE|FOLDER", "A fitted lens. Default: the logit lens.")


class Prompting(Group):
    template: str | None = option(
        None, "TEXT", r"Text around {prompt} or any {column}; \n is a newline."
    )
    chat: bool = option(False, None, "Put the prompt into the model's chat template.")
    bos: bool = option(True, None, "Put no start token before the prompt.")
    verbatim: bool = option(False, None, "Join a prompt and its answer as they are: add no space.")
    system: str | None = option(None, "TEXT", "The system turn. It implies --chat.", min_length=1)


class Shots(Group):
    shots: int = option(
        0, "N", "Put this many worked examples before each prompt.", ge=0, le=100_000
    )
    shots_from: Any = option(None, "DATASET", "Its first rows are the shots. Default: --dataset.")
    shots_split: str | None = option(None, "NAME", "The split that the shots come from.")


class Writing(Group):
    max_new_tokens: int | None = option(
        None,
        "N",
        "The longest reply. Default: 32 for one line, 256 for several, and 64 for generate. A run "
        "with --chat, --shots or --server allows 4,096, and with --thinking 32,768.",
        ge=1,
    )
    thinking: bool = option(False, None, "Let a reasoning model think first. It implies --chat.")


class Grading(Group):
    match: str | None = option(
        None,
        "RULE",
        "What counts as correct. Default: exact for the next token, text "
        "for a reply, and in `grade` the stored run's rule.",
    )
    extract: str | None = option(None, "REGEX", "Grade this part of a reply, or its first group.")
    grader: Any = option(
        None, "FILE.py:FUNCTION", "Your own grader, in place of --match.", _grader_plugin
    )
    judge_model: str | None = option(
        None, "NAME", "The model on a server that grades under --match judge.", min_length=1
    )
    judge_server: str | None = option(
        None, "URL", "The judge's server. Default: --server.", _server_address
    )


class Serving(Group):
    server: str | None = option(
        None, "URL", "A server with OpenAI's chat API. Its key is $OPENAI_API_KEY.", _server_address
    )
    server_model: str | None = option(
        None,
        "NAME",
        "The model on --server that writes the replies, which --model reads.",
        min_length=1,
    )


class ServerLoad(Group):
    """It is no part of a run's id."""

    server_concurrency: int = option(8, "N", "The most requests in flight.", ge=1, le=1000)


class Labelling(Group):
    unlabelled: bool = option(False, None, "Grade nothing: give scores and flags alone.")


class Signals(Group):
    probe: bool = option(False, None, "Store hidden states, and fit probes to them.")
    probe_layers: str | None = option(
        None,
        "4,8,11|all",
        "The layers to store. It implies --probe. Default: 1/3, 2/3 and 11/12 deep.",
        partial(_layer_list, "--probe-layers", ("all",)),
    )
    probe_at: Literal["last", "prompt", "mean"] = option(
        "last",
        None,
        "Store the state at the answer's last token, at the prompt's, or the mean over the answer. "
        "It implies --probe.",
    )
    samples: int = option(0, "N", "Draw N more answers, for the sampling signals.", ge=0, le=1000)
    sample_temperature: float = option(
        1.0, "T", "The temperature of --samples.", gt=0, allow_inf_nan=False
    )
    entailment_model: str | None = option(
        None,
        "ID|FOLDER",
        "Judges whether a context entails a sentence, and whether two draws mean the same.",
    )
    p_true: bool = option(False, None, "Ask the model whether its answer is true.")
    rauq: bool = option(False, None, "Read each answer's attention, for the signal `rauq`.")


class OwnSignals(Group):
    """They are computed from the stored rows, so they are no part of a run's id."""

    signal: Any = option(
        (), "FILE.py:FUNCTION", "Your own score of an answer; may be repeated.", _signal_plugins
    )


class Scoring(Signals, Labelling, Grading, Writing):
    lens_layers: str = option(
        "all",
        "all|final|4,8,12",
        "The layers that the lens reads, which long answers pay most for. The last is always read.",
        partial(_layer_list, "--lens-layers", ("all", "final")),
    )
    single_token: bool = option(False, None, "Skip answers of more than one token.")
    choice_score: Literal["sum", "per-character", "per-token"] = option(
        "sum", None, "How a choice's log-probability picks it."
    )

    def layers_read(self, n_layers: int) -> list[int]:
        """In order, for a model with this many blocks."""
        if self.lens_layers == "all":
            return list(range(n_layers + 1))
        listed = [] if self.lens_layers == "final" else map(int, self.lens_layers.split(","))
        return sorted({*listed, n_layers})


class Sampling(Writing):
    temperature: float | None = option(
        None,
        "T",
        "Sample. Default: greedy, or 1 with --top-p or --seed.",
        ge=0,
        allow_inf_nan=False,
    )
    top_p: float | None = option(
        None, "P", "Sample from the likeliest tokens that sum to P.", gt=0, le=1
    )
    seed: int | None = option(None, "N", "Sample, the same each time.", ge=0)
    text: str | None = option(None, "TEXT", "Score this continuation instead.")

    @property
    def samples_text(self) -> bool:
        if self.temperature is None:
            return self.top_p is not None or self.seed is not None
        return self.temperature > 0


class Settings(Serving, Sampling, Scoring, Prompting):
    """The options that decide a run's numbers, and so its id."""


class PromptSource(Group):
    limit: int | None = option(None, "N", "Take only the first N rows.", ge=1)
    prompt_column: str | None = option(None, "C", "The column with the prompts.")
    messages_column: str | None = option(
        None, "C", "The column with conversations: lists of {role, content}."
    )
    dataset_config: str | None = option(None, "NAME", "A hub data set's configuration.")
    split: str | None = option(None, "NAME", "A hub or saved data set's split.")
    sheet: str | None = option(None, "NAME", "A workbook's sheet.")
    encoding: str | None = option(None, "NAME", "A text file's encoding, if it is not found.")


class Labels(Group):
    label_means: Literal["correct", "wrong"] | None = option(
        None,
        None,
        "What a true label says. Default: correct, or wrong under a name such as `hallucinated`.",
    )


class DataOptions(Labels, Labelling, PromptSource):
    """How a data set is read. They reach a run's id through the examples that result."""

    answer_column: str | None = option(None, "C", "The column with the expected answers.")
    group_column: str | None = option(None, "C", "Rows with the same value are not independent.")
    text_column: str | None = option(
        None, "C", "Whole texts. In a run, the last word is the answer."
    )
    response_column: str | None = option(None, "C", "The column with a model's answers, to read.")
    label_column: str | None = option(None, "C", "Says whether each given answer is correct.")
    context_column: str | None = option(
        None, "C", "What the answer should rest on: a text, a list of passages or an object."
    )
    spans_column: str | None = option(
        None, "C", "The wrong parts of each given answer, as offsets or as quotes."
    )
    choices_column: str | None = option(None, "C", "Lists the choices. Or columns, as in A,B,C,D.")
    answer_separator: str | None = option(
        None, "TEXT", "Parts accepted answers in one cell, such as ;", min_length=1
    )


class Fitting(Group):
    tokens: int | None = option(
        None, "N", "Tokens to fit. Default: 50,000, or 16 times the width if that is more.", ge=1
    )


class Device(Group):
    device: str | None = option(None, "cpu|cuda", "Default: GPUs if there are any.", str)
    work_memory: float | None = option(
        None,
        "MB",
        "Memory beyond the weights. Default: 512, or two thirds of what a GPU has free.",
        ge=1,
        lt=1e12,
    )
    weight_memory: float | None = option(
        None,
        "GB",
        "The most that a replica's weights may take. The rest is read from disk as it is needed.",
        gt=0,
        lt=1e12,
    )

    @property
    def work_bytes(self) -> int | None:
        return int(self.work_memory * 2**20) if self.work_memory else None

    @property
    def most_weight_bytes(self) -> int | None:
        return math.ceil(self.weight_memory * GIGABYTE) if self.weight_memory else None


class Cluster(Group):
    workers: str | None = option(
        None, "N|MIN:MAX", "Replicas. Default: what there is, or can be started.", str
    )
    address: str | None = option(
        None, "ADDRESS", "A Ray cluster: auto or HOST:PORT. Default: $RAY_ADDRESS, or its own Ray."
    )
    gpus_per_replica: float | None = option(
        None, "N", "A share of one GPU, or a number. Default: by size.", gt=0, lt=1e12
    )
    gpu_memory: float | None = option(
        None, "GB", "Each GPU's memory, where Ray does not tell.", gt=0, lt=1e12
    )
    shard_tokens: int | None = option(None, "N", "Work in one shard. Default: by device.", ge=1)

    @property
    def cluster_address(self) -> str | None:
        address = self.address or os.environ.get("RAY_ADDRESS")
        return None if address in ("", "local") else address

    def worker_range(self) -> tuple[int, int | None]:
        if self.workers is None:
            return 1, None
        match = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", str(self.workers).strip())
        if match:
            least, most = max(int(match[1]), 1), int(match[2] or match[1])
            if least <= most:
                return least, most
        raise InputError(f"--workers {self.workers}: give a number, or MIN:MAX such as 1:8")


class Resources(Cluster, Device):
    """What is asked of the hardware. None of it changes a run's id."""

    wait: float = option(900, "SECONDS", "How long a cluster may take to make room.", gt=0, lt=1e12)
    verbose: bool = option(False, None, "Show Ray's and transformers' messages.")


class Options(
    Resources,
    Fitting,
    DataOptions,
    Shots,
    OwnSignals,
    ServerLoad,
    Settings,
    LensOption,
    ModelOptions,
    Naming,
):
    def changed(self, *groups: type[Group] | str) -> dict[str, Any]:
        """The options of these groups that differ from their defaults."""
        values = {name: getattr(self, name) for name in names_of(*groups)}
        return {name: value for name, value in values.items() if not _is_default(name, value)}


DECLARED: dict[str, Field[Any]] = {declared.name: declared for declared in fields(Options)}
RUN_OPTIONS = names_of(
    ModelOptions,
    LensOption,
    Prompting,
    Shots,
    Scoring,
    Serving,
    ServerLoad,
    OwnSignals,
    DataOptions,
    Resources,
    Naming,
)
GENERATE_OPTIONS = names_of(
    Sampling, ModelOptions, LensOption, Prompting, PromptSource, Resources, Naming
)
FIT_OPTIONS = names_of(
    Fitting, "text_column", "dataset_config", "split", "sheet", "encoding", ModelOptions, Resources
)
VERIFIER_OPTIONS = names_of("dtype", "trust_remote_code", LensOption, Device)


def flag(name: str) -> str:
    """An option as it is typed. One that is on by default can only be turned off."""
    prefix = "--no-" if DECLARED[name].default is True else "--"
    return prefix + name.replace("_", "-")


def _is_default(name: str, value: Any) -> bool:
    default = DECLARED[name].default
    return value is default or (isinstance(value, str | int | float | tuple) and value == default)

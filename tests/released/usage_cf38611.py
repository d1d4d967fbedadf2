"""Uses of reslens, by public names alone, that must go on doing what they did at commit cf38611.

make_cf38611.py records their results with that commit's code, and the tests repeat them with
today's. They run in a folder from `unpack`, on the model and the sums of the earlier release.
"""

import gzip
import inspect
import json
import os
import shutil
from pathlib import Path

import reslens
from tests.released import usage

FILES = Path(__file__).parent / "files_cf38611"
VIEWS = (*usage.VIEWS, "scores", "choices", "samples", "states")
_RUN = "run --model model --device cpu --dataset"
_SUMS = f"{_RUN} sums.csv"
_QUIZ = f"{_RUN} quiz.jsonl --prompt-column prompt"
_GIVEN = f"{_QUIZ} --response-column response"
_GENERATE = "generate --model model --device cpu --max-new-tokens 4"
_LENS = "--lens lens.safetensors"

FIT_LENS = (
    "fit-lens --model model --device cpu --dataset sums.csv --text-column prompt --tokens 256 "
    "--out lens.safetensors"
)
# The runs in the database, in order. A name in braces stands for that run's id.
RUNS = {
    "next token": f"{_SUMS} --limit 40",
    "probe": f"{_SUMS} --limit 40 --probe {_LENS}",
    "reply": f"{_SUMS} --limit 8 --match text --max-new-tokens 4 --detector format1.json",
    "given": f"{_GIVEN} --limit 6",
    "labels": f"{_GIVEN} --label-column mistaken --label-means wrong",
    "unlabelled": f"{_GIVEN} --limit 6 --unlabelled --detector format1.json",
    "choices": f"{_QUIZ} --limit 6 --choices-column options --choice-score per-character",
    "samples": f"{_QUIZ} --limit 6 --match number --max-new-tokens 3 --samples 3",
    "p_true": f"{_QUIZ} --limit 6 --p-true",
    "chat": f"{_RUN} chats.jsonl --messages-column messages --max-new-tokens 3",
    "system": f"{_QUIZ} --limit 4 --system add --max-new-tokens 3",
    "shots": f"{_QUIZ} --limit 8 --shots 2",
    "graded": "grade {reply} --match number",
    "graded by labels": "grade {given} --labels labels.csv",
    "many prompts": f"{_GENERATE} --dataset quiz.jsonl --prompt-column prompt --limit 3 {_LENS}",
    "one prompt": f"{_GENERATE} 'two plus five is' {_LENS} --top-p 0.9 --seed 3",
    "unfinished": f"{_SUMS} --limit 30 --probe --samples 2 {_LENS} --detector format2.json "
    "--workers 1 --shard-tokens 60",
}
# What follows a run, once it is stored.
AFTER = {
    "next token": (
        "calibrate {next token} --out format1.json --max-error 0.5",
        "evaluate {next token} --scores scores.csv",
    ),
    "probe": ("calibrate {probe} --out format2.json",),
}
# Runs that are only planned, for their ids.
PLANS = [
    *(f"{_SUMS} --match {rule}" for rule in ("exact", "text", "number")),
    f"{_SUMS} --match text --extract '(\\w+)' --answer-separator ' and '",
    f"{_SUMS} --samples 4 --sample-temperature 0.7",
    f"{_SUMS} --shots 1 --shots-from sums.csv --template 'Q: {{prompt}} ({{first}})'",
    f"{_SUMS} --choices-column answer,first",
    f"{_QUIZ} --choices-column options --choice-score per-token --p-true",
    f"{_QUIZ} --unlabelled",
    f"{_GIVEN} --chat --probe --label-column mistaken",
    f"{_GENERATE} --dataset chats.jsonl --messages-column messages --system add",
]
# On the database, in order.
STORED = {
    "runs": "runs",
    "report": "report {probe}",
    "report of a part": "report {unfinished}",
    "comparison": "report {next token} {labels} {choices}",
    "export": "export --out exported",
    "merge": "merge results.duckdb --db merged.duckdb",
    "delete": "delete {samples} --yes --db merged.duckdb",
}
# These fit again, on the merged copy, and today's fit may be a better one.
REFITTED = {
    "calibrate": "calibrate {probe} --out new.json --max-error 0.5 --db merged.duckdb",
    "evaluate": "evaluate {probe} --scores scores.csv --db merged.duckdb",
    "grade": "grade {labels} --match text --db merged.duckdb",
}
TABLE = "table {next token} {labels} --format csv"
INSPECT = f"inspect 'two plus two' --model model --device cpu --track is {_LENS}"
COMMANDS = ("", "run", "generate", "inspect", "fit-lens", "sql", "runs", "report", "grade")
COMMANDS += ("calibrate", "evaluate", "table", "export", "merge", "delete", "check")


def unpack(folder, files=FILES):
    shutil.copytree(files, folder, dirs_exist_ok=True)
    shutil.copytree(usage.FILES / "model", folder / "model")
    shutil.copy(usage.FILES / "sums.csv", folder)
    packed = (folder / "results.duckdb.gz").read_bytes()
    (folder / "results.duckdb").write_bytes(gzip.decompress(packed))
    return folder


def columns(view):
    """Each column's type, by its name."""
    described = usage.result(f"sql 'DESCRIBE {view}'")
    return {column["column_name"]: column["column_type"] for column in described}


def signatures():
    """Each parameter's kind, and its default where it has one."""
    inspection = type(reslens.Lens("model", device="cpu").inspect("one"))
    functions = ("run", "calibrate", "grade", "evaluate", "fit_lens", "Lens", "RunResult")
    calls = {name: getattr(reslens, name) for name in functions}
    methods = {
        reslens.Lens: ("trace", "score", "generate", "inspect"),
        reslens.Generation: ("save",),
        reslens.Detector: ("load", "save"),
        inspection: ("plot", "print", "save"),
    }
    for owner, names in methods.items():
        calls |= {f"{owner.__name__}.{name}": getattr(owner, name) for name in names}
    return {name: parameters_of(call) for name, call in calls.items()}


def parameters_of(call):
    parameters = {}
    for name, parameter in inspect.signature(call).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        parameters[name] = [parameter.kind.name]
        if parameter.default is not parameter.empty:
            parameters[name].append(json.loads(json.dumps(parameter.default, default=repr)))
    return parameters


def from_python():
    """What the Python names give, as JSON."""
    plain = reslens.Lens("model", device="cpu")
    fitted = reslens.Lens("model", device="cpu", lens="lens.safetensors")
    prompts, answers = ["two plus two is", "nine plus six is"], ["four", "fifteen"]
    chat = [{"role": "user", "content": "one plus"}, {"role": "assistant", "content": "two"}]
    scored = {
        "next token": plain.score(prompts, answers=answers, detector="format1.json"),
        "probe": fitted.score(prompts, answers=answers, detector="format2.json"),
        "reply": plain.score(prompts, answers=answers, match="text", max_new_tokens=3),
        "given": plain.score(prompts, ["four", "two plus"], answers=answers),
        "choices": plain.score(prompts, answers=answers, choices=[["four", "fifteen"]] * 2),
        "samples": plain.score(prompts, answers=answers, samples=3, p_true=True),
        "chat": plain.score(chat),
    }
    inspection = fitted.inspect("two plus two", track=["is"])
    generation = fitted.generate("one plus", max_new_tokens=3)
    detectors = [reslens.Detector.load(f"format{number}.json") for number in (1, 2)]
    detectors[1].save("copy.json")
    copied = fitted.score(prompts, answers=answers, detector="copy.json")
    return {
        "score": {name: table.to_pylist() for name, table in scored.items()},
        "score by a copied detector": copied["error_probability"].to_pylist(),
        "trace": fitted.trace(prompts, answers).to_pylist(),
        "inspection": {
            "tokens": inspection.tokens,
            "states": inspection.states.tolist(),
            "layers": inspection.layers.to_pylist(),
            "tracked": inspection.tracked.to_pylist(),
            "page": os.fspath(inspection.save("inspection.html")),
        },
        "generation": [generation.text, generation.thinking, generation.layers.to_pylist()],
        "detectors": [[d.run_id, d.threshold, d.max_error, d.uses_probes] for d in detectors],
    }

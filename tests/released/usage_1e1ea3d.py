"""Uses of reslens, by public names alone, that must go on doing what they did at commit 1e1ea3d.

make_1e1ea3d.py records their results with that commit's code, and the tests repeat them with
today's. They run in a folder from `unpack`, on the model and the sums of the first release.
"""

from dataclasses import asdict
from pathlib import Path

import reslens
from tests.released import usage, usage_cf38611

FILES = Path(__file__).parent / "files_1e1ea3d"
VIEWS = (*usage_cf38611.VIEWS, "sentences", "sentence_attention", "sentence_states")
VIEWS += ("sentence_scores", "sentence_metrics", "slices")
_RUN = "run --model model --device cpu --dataset"
_CHECKED = (
    f"{_RUN} marked.jsonl --prompt-column question --context-column context "
    "--response-column response"
)

# The runs in the database, in order. A name in braces stands for that run's id.
RUNS = {
    "next token": f"{_RUN} sums.csv --limit 60 --probe-at prompt",
    "marked": f"{_CHECKED} --spans-column spans --probe-layers 2",
    "entailed": f"{_CHECKED} --spans-column spans --entailment-model nli --lens-layers final",
    "detected": f"{_CHECKED} --unlabelled --limit 6 --probe-layers 2 --detector sentences.json",
    "reply": f"{_RUN} sums.csv --limit 8 --match text --max-new-tokens 4 --samples 2",
}
# What follows a run, once it is stored.
AFTER = {
    "next token": ("report {next token} --by first",),
    "marked": ("calibrate {marked} --out sentences.json --threshold 0.5",),
    "entailed": ("calibrate {entailed} --out entailment.json --threshold 0.5",),
}
DETECTORS = ("sentences.json", "entailment.json")
# On the database, in order.
STORED = {
    "runs": "runs",
    "report": "report {marked}",
    "report with a detector": "report {detected}",
    "export": "export --out exported",
    "merge": "merge results.duckdb --db merged.duckdb",
    "delete": "delete {entailed} --yes --db merged.duckdb",
}
# These fit again, on the merged copy, and today's fit may be a better one.
REFITTED = {
    "calibrate": "calibrate {marked} --out new.json --recall 0.5 --db merged.duckdb",
    "grade": "grade {reply} --match number --db merged.duckdb",
}
REQUESTS = [
    {"response": "two plus two is four. one plus six is ten.", "context": "two plus two is four."},
    {"response": "- six is six\n- ten plus one", "context": ["ten plus one", "six is two."]},
    {"response": "one is one. Hello!", "context": {"one": "one"}, "question": "one is"},
]
VERIFY = "verify --context context.txt --response 'ten is ten. two is nine.' --device cpu"
COMMANDS = (*usage_cf38611.COMMANDS, "verify", "serve")


def unpack(folder):
    return usage_cf38611.unpack(folder, FILES)


def signatures():
    calls = {"states": reslens.states, "Verifier": reslens.Verifier}
    calls["Verifier.verify"] = reslens.Verifier.verify
    calls["Verifier.verify_many"] = reslens.Verifier.verify_many
    newer = {name: usage_cf38611.parameters_of(call) for name, call in calls.items()}
    return usage_cf38611.signatures() | newer


def verifications():
    """What the saved detectors say, from Python and from the command."""
    Path("context.txt").write_text("ten is ten. two is two.")
    said = {}
    for detector in DETECTORS:
        verified = reslens.Verifier(detector, device="cpu").verify_many(REQUESTS)
        said[detector] = [asdict(verification) for verification in verified]
        said[detector].append(usage.result(f"{VERIFY} --detector {detector}"))
    return said


def stored_states(run_id):
    states = reslens.states(run_id, db="results.duckdb")
    names = ("array", "layers", "example_id", "correct", "group_id")
    return {name: _as_list(getattr(states, name)) for name in names}


def _as_list(values):
    return values.tolist() if hasattr(values, "tolist") else list(values)

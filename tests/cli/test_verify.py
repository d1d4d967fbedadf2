"""`reslens verify`, with a tiny detector that flags the sentences with a made-up word."""

import json
import shlex

import pytest
from markdown_it import MarkdownIt

from reslens.cli.verify_output import answer_as_text
from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.tasks.detector.detector import as_detector
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.run import verify_dataset
from reslens.workflows.run.run import run_job
from reslens.workflows.run.sweep import check_jobs
from reslens.workflows.service.verifier import Verification
from tests.context_detector import fitted
from tests.workflows.harness import query

PASSAGES = ["Quick fox cat mat.", "Lazy dog river city."]
GOOD, BAD = "Quick fox cat mat.", "Lazy dog river zebra."
ACTIVE = "<img src=x> [a](http://a.example) | @someone `b`\n\n# c \x1b[31m"


def row(response, **more):
    return {"question": "what?", "passages": PASSAGES, "answer": response, "topic": "fox"} | more


LOG = [
    row(f"{GOOD} {BAD}", question=ACTIVE, ok=False),
    row(GOOD, ok=False),
    row(BAD, ok=True),
    row(GOOD, ok=True),
    row("Lazy dog river city.", ok=True),
    row("", ok=True),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Tests that check the same log share its run."""
    return tmp_path_factory.mktemp("verify")


@pytest.fixture
def verify(cli, monkeypatch, folder):
    """Checks a log in this process."""

    def run_sweep(sweep, db, *_):
        (job,) = check_jobs(sweep)
        (database := Database(db)).prepare()
        executor = InProcess.load(job.model.files, job.options)
        return [run_job(job, database, executor, as_detector(sweep.detector), Progress())]

    def run(rows, *words):
        (folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        given = ["--dataset", folder / "log.jsonl", "--db", folder / "results.duckdb"]
        return cli("verify", "--detector", fitted().detector, *given, *words)

    monkeypatch.setattr(verify_dataset, "run_sweep", run_sweep)
    return run


def test_a_log_is_a_stored_run_that_prints_its_worst_sentences(cli, verify, folder):
    printed = verify(LOG, "--max-flagged", 2)
    assert printed.code == 0 and printed.out.startswith("2 of 5 answers flagged")
    assert "1 more answer not checked: the answer is empty" in printed.out
    assert printed.out.count(f"sentence  {BAD}\n  evidence  Lazy dog river city.\n") == 2
    assert "\x1b" not in printed.out and "caught" not in printed.out

    again = verify(LOG, "--json", "--max-flagged", 1)
    result = again.json()
    assert again.code == 3 and result["reused"] and result["flagged"] == 2
    of_run = f"WHERE run_id = '{result['run_id']}'"
    stored = f"SELECT example_id, text, status, evidence FROM sentences {of_run} AND flagged"
    names = ("example_id", "text", "status", "evidence")
    worst = [tuple(one[name] for name in names) for one in result["worst"]]
    assert worst == query(result["db"], f"{stored} ORDER BY error_probability DESC")
    assert {status for _, _, status, _ in worst} == {"unsupported"}

    ((command,),) = query(result["db"], f"SELECT command FROM runs {of_run}")
    assert (
        cli(*shlex.split(command)[1:], "--dry-run", "--json").json()["run_id"] == result["run_id"]
    )


def test_labels_add_what_was_caught_and_markdown_keeps_text_inert(verify, folder):
    printed = verify(LOG, "--label-column", "ok", "--format", "markdown").out
    assert "Of 2 wrong answers, 1 caught and 1 missed. 1 false alarm among 3 correct" in printed
    assert str(folder) not in printed and "@someone" not in printed
    tokens = MarkdownIt().enable("table").parse(printed)
    table = tokens[[token.type for token in tokens].index("tbody_open") :]
    cells = [token.children for token in table if token.type == "inline"]
    assert len(cells) == 2 * 6 and {part.type for cell in cells for part in cell} == {"text"}
    assert any(cell[0].content.startswith("<img src=x> [a](http://a.example) | ") for cell in cells)


def test_no_answer_passes_the_gate_for_want_of_a_check(verify):
    rows = [row(GOOD), row(GOOD, passages="the cat " * 600), row(BAD, passages=[], question="")]
    printed = verify(rows, "--max-flagged", 1)
    assert printed.out.startswith("1 of 2 answers flagged") and "context length" in printed.out
    assert printed.code == 1 and "1 flagged and 1 not checked" in printed.err


@pytest.mark.parametrize(
    ("unread", "cause"),
    [(row(f"<think>{BAD}", truth="a"), "is a thought"), (row(BAD, truth=""), "expected answer")],
)
def test_only_a_blank_response_passes_the_gate_unread(verify, unread, cause):
    rows = [row(GOOD, truth="a"), row(" ", truth="a"), unread]
    columns = ("--answer-column", "truth", "--response-column", "answer")
    printed = verify(rows, *columns, "--max-flagged", 0)
    assert printed.code == 1 and "1 not checked" in printed.err
    assert cause in " ".join(printed.out.split())


def test_one_answer_has_the_same_gate_and_any_name_for_a_column(cli, tmp_path):
    (tmp_path / "passages.json").write_text(json.dumps(PASSAGES))
    words = ["verify", "--detector", fitted().detector, "--context", "passages.json"]
    words += ["--question", "what?", "--column", "topic=fox", "--column", "self=x"]
    words += ["--format", "markdown", "--max-flagged", 0]
    assert cli(*words, "--response", GOOD).code == 0
    printed = cli(*words, "--response", f"{GOOD} {BAD}")
    assert printed.code == 3 and printed.out.startswith("**Flagged:**")
    assert printed.out.endswith(f"| {BAD} | Lazy dog river city. |\n")


def test_a_thought_that_was_left_out_is_shown():
    text = answer_as_text("<think>Hm.</think> Yes.", Verification(0.1, False, [], "Hm."))
    assert "not checked, as it is a thought: Hm." in text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "give either --dataset"),
        ("--dataset a.csv --response a", "give either --dataset"),
        ("--dataset a.csv --context a.txt", "--context goes with --response"),
        ("--response a --limit 3", "--limit goes with --dataset"),
        ("--response a --format html", "neither text nor markdown"),
        ("--response a --detector ./ready", "ready"),
    ],
)
def test_options_that_do_not_go_together_are_refused(cli, words, cause):
    printed = cli("verify", *words.split())
    assert printed.code == 2 and cause in printed.err


@pytest.mark.parametrize("command", ["run", "verify"])
def test_the_ready_detector_is_taken_by_its_name(cli, monkeypatch, tmp_path, command):
    monkeypatch.setattr("reslens.tasks.detector.detector.READY_DETECTOR", fitted().detector)
    (tmp_path / "log.csv").write_text("question,answer\nwhat?,a\n")
    printed = cli(command, "--detector", "ready", "--dataset", "log.csv")
    assert printed.code == 2 and "no context column among 'question', 'answer'" in printed.err

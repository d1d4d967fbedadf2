"""A detector brings its model and settings, and gives `run`'s numbers however it is called."""

import json
from dataclasses import asdict

import pytest
from typer.testing import CliRunner

import reslens
from reslens import InputError
from reslens.cli.main import app
from reslens.core.option_parsing import parse_options
from reslens.core.options import DEFAULT_MODEL, GIGABYTE
from reslens.tasks.forward.sizes import DEFAULT_WORK_MEMORY
from reslens.workflows.cluster.hardware import Hardware, Node
from reslens.workflows.run.sweep import Sweep, check_jobs
from tests.context_detector import COLUMNS, NOVEL, TEMPLATE, fitted, marked_rows, request_of
from tests.here import run_here
from tests.workflows.harness import query

ROWS = marked_rows(5, seed=1)
ROWS[0] |= {"response": "  Ünï 猫 sat.\r\nA zebra!\n", "passages": {"name": "cat", "stars": 4.0}}
ROWS[1] |= {"passages": []}
REQUESTS = [request_of(row) | {"topic": row["topic"]} for row in ROWS]


@pytest.fixture(scope="module")
def verifier():
    return reslens.Verifier(fitted().detector)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """What `run --detector` stores of the answers and their sentences."""
    db = tmp_path_factory.mktemp("run") / "results.duckdb"
    options = COLUMNS | {"template": TEMPLATE, "unlabelled": True, "lens_layers": "final"}
    run_here(fitted().model, ROWS, db, detector=fitted().detector, **options)
    columns = "start_char, end_char, text, error_probability, flagged, evidence"
    columns += ", evidence_start_char, evidence_end_char, status, claim"
    return (
        query(db, "SELECT error_probability, flagged FROM predictions ORDER BY example_id"),
        query(db, f"SELECT {columns} FROM sentences ORDER BY example_id, sentence"),
    )


def assert_as_stored(results, stored):
    answers = [(result.error_probability, result.flagged) for result in results]
    sentences = [tuple(asdict(one).values()) for result in results for one in result.sentences]
    for actual, expected in zip((answers, sentences), stored, strict=True):
        assert actual == [pytest.approx(row, abs=1e-4) for row in expected]


def test_answers_alone_and_together_get_the_numbers_of_a_run(verifier, stored):
    assert_as_stored([verifier.verify(**request) for request in REQUESTS], stored)
    assert_as_stored(verifier.verify_many(REQUESTS), stored)


def test_the_sentences_with_a_made_up_word_are_the_flagged_ones(verifier):
    for request, result in zip(REQUESTS[2:], verifier.verify_many(REQUESTS[2:]), strict=True):
        for sentence in result.sentences:
            assert request["response"][sentence.start : sentence.end] == sentence.text
            assert sentence.flagged == any(word in sentence.text for word in NOVEL.split())


def test_a_column_may_be_called_self(verifier):
    assert verifier.verify(**REQUESTS[2], self="x") == verifier.verify(**REQUESTS[2])


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_a_served_replica_is_sized_for_the_models_that_its_detector_reads(hub_model):
    from reslens.workflows.cluster.serving import _placement

    ready = reslens.Detector.load("ready")
    hub_model(ready.settings["entailment_from"])
    machine = Hardware({Node(4, 16 * GIGABYTE): 1}, {}, local=True)
    beside_weights = 0.6 * GIGABYTE + DEFAULT_WORK_MEMORY
    weights = _placement(ready, parse_options(), machine).memory - beside_weights
    assert weights == pytest.approx(4 * 184.4e6, rel=0.001)  # DeBERTa-v3-base's parameters


def test_offsets_count_a_thought_before_the_answer(verifier):
    response = "<think>Hm. So.</think> Quick fox. Lazy dog."
    sentences = verifier.verify(**REQUESTS[2] | {"response": response}).sentences
    assert [response[one.start : one.end] for one in sentences] == ["Quick fox.", "Lazy dog."]


def test_the_lens_scores_rows_with_columns_as_a_run_does(stored):
    table = reslens.Lens(fitted().model).score(ROWS, detector=fitted().detector, **COLUMNS)
    expected = [probability for probability, _ in stored[0]]
    assert table["error_probability"].to_pylist() == pytest.approx(expected, abs=1e-4)
    graded = reslens.Lens(fitted().model).score(
        [{"q": "the cat", "response": "sat", "answer": answer} for answer in ("sat", "ran")],
        prompt_column="q",
        response_column="response",
    )
    assert graded["correct"].to_pylist() == [True, False]


def test_without_a_model_a_run_takes_the_detectors_and_its_settings():
    def run_id(models, **options):
        chosen = parse_options(unlabelled=True, **COLUMNS, **options)
        (job,) = check_jobs(
            Sweep("score", models or [DEFAULT_MODEL], [ROWS], chosen, fitted().detector)
        )
        return job.info.run_id

    spelled_out = {"template": TEMPLATE, "lens_layers": "final", "dtype": "float32"}
    assert run_id(None) == run_id([fitted().model], **spelled_out)
    assert run_id(None, template="{question}") != run_id(None)
    assert run_id([fitted().model], dtype="float32") != run_id(None)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"response": " "}, "response must be a text"),
        ({"response": "\ud800"}, "valid Unicode"),
        ({"question": 3}, "question must be a text"),
        ({"context": None}, "against its context"),
        ({"context": "the cat " * 600}, "past the model's context length of 512"),
    ],
)
def test_a_bad_row_is_named_and_spoils_no_other(verifier, changes, cause):
    rows = [REQUESTS[2], REQUESTS[3] | changes]
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        verifier.verify_many(rows)
    alone = verifier.verify(**REQUESTS[2]).error_probability
    assert verifier.outcomes(rows)[0].error_probability == pytest.approx(alone, abs=1e-4)


def test_the_command_marks_doubtful_sentences_and_shows_their_evidence(verifier, tmp_path):
    context = tmp_path / "passages.json"
    context.write_text(json.dumps(["Quick fox cat mat.", "Lazy dog river city."]), "utf-16")
    words = ["verify", "--detector", str(fitted().detector), "--context", str(context)]
    words += ["--question", "what?", "--response", "Quick fox cat mat. Lazy dog river zebra."]
    assert "template needs 'topic'" in str(CliRunner().invoke(app, words).exception)
    lines = CliRunner().invoke(app, [*words, "--column", "topic=fox"]).stdout.splitlines()
    assert lines[0] == "Quick fox cat mat. >>Lazy dog river zebra.<< [1]"
    assert lines[3] == "    evidence: Lazy dog river city."
    assert lines[4].endswith(", flagged")

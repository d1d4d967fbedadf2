"""The detector that ships with reslens, with its real model. `make detector` measures it."""

import json
import re

import pytest

import reslens
from reslens.tasks.detector.detector import READY_DETECTOR, Detector
from reslens.tasks.detector.requirements import settings_in_use
from reslens.tasks.sentences.claims import NoClaimProbe
from tests.here import run_here
from tests.tiny import save_tiny
from tests.workflows.harness import query

CONTEXT = "The Orla ferry leaves at 9 am. A ticket costs 14 euros. Dogs are not allowed on board."
STATUSES = {
    "Hi there, thanks for writing!": "no_claim",
    "The ferry [leaves](https://example.org/times) at **9 am**.[^1]": "supported",
    "A ticket costs 40 euros.[^2]": "contradicted",
    "Dogs are allowed on board.": "contradicted",
    "I'm not sure, but the captain was born in Riga.": "unsupported",
    "The timetable doesn't say when it returns.": "no_claim",
}
RESPONSE = " ".join(STATUSES)


@pytest.fixture(scope="module")
def verifier(hub_model):
    hub_model(Detector.load("ready").settings["entailment_from"])
    return reslens.Verifier()


def test_it_is_small_gives_credit_and_names_its_model_by_commit():
    detector = Detector.load(READY_DETECTOR)
    assert READY_DETECTOR.stat().st_size < 200_000
    assert "RAGTruth's annotators" in detector.about
    _, revision = detector.run_options()["entailment_model"].split("@")
    assert re.fullmatch("[0-9a-f]{40}", revision)
    assert revision == NoClaimProbe.shipped().model_revision
    assert detector.needs_context and not detector.reads_model
    assert detector.threshold is not None and detector.max_error is detector.recall is None
    assert json.loads(READY_DETECTOR.read_text())["format_version"] == 4


def test_each_sentence_gets_its_status_in_a_run_of_any_model_too(verifier, tmp_path):
    result = verifier.verify(RESPONSE, CONTEXT)
    assert {sentence.text: sentence.status for sentence in result.sentences} == STATUSES
    assert result.sentences[2].evidence == "A ticket costs 14 euros."
    assert result.error_probability == max(one.error_probability for one in result.sentences)

    rows, db = [{"context": CONTEXT, "response": RESPONSE}], tmp_path / "results.duckdb"
    columns = {"context_column": "context", "response_column": "response", "unlabelled": True}
    run_here(save_tiny(tmp_path / "model"), rows, db, detector="ready", **columns)
    assert query(db, "SELECT status, error_probability FROM sentences ORDER BY sentence") == [
        (one.status, pytest.approx(one.error_probability, abs=1e-4)) for one in result.sentences
    ]


def test_a_question_is_no_support(verifier):
    neutral, leading = (
        verifier.verify("Students travel at half price on Fridays.", CONTEXT, question)
        for question in ("Any offers?", "Do students travel at half price on Fridays?")
    )
    assert neutral.flagged and leading == neutral


def test_an_empty_context_supports_nothing_and_a_refusal_is_not_flagged(verifier):
    claim, refusal = (verifier.verify(text, []) for text in ("It is free.", "I can't find that."))
    assert claim.sentences[0].status == "unsupported" and not refusal.flagged


def test_only_a_thought_that_opens_the_response_is_left_out(verifier):
    assert verifier.verify("Cats ride free.</think> It leaves at 9 am.", CONTEXT).flagged
    result = verifier.verify("<think>Cats ride free.</think> It leaves at 9 am.", CONTEXT)
    assert (result.flagged, result.thinking) == (False, "Cats ride free.")


def test_the_end_of_a_claim_is_read_however_many_tokens_it_and_its_evidence_take(verifier):
    """Digits and signs take a token each, so the two are longer than the model reads."""
    codes = ", ".join(f"{n % 7}-{n % 5}-{n % 3}" for n in range(62))
    context = f"The valid codes are {codes}, and dogs are not allowed on board."
    same, changed = (
        verifier.verify(context.replace("are not allowed", words), context)
        for words in ("are not allowed", "are very welcome")
    )
    assert (same.flagged, changed.flagged) == (False, True)


def test_what_is_past_the_limits_is_refused(verifier):
    rows = [("a " * 25_001, CONTEXT), ("Yes.", "a " * 500_001), ("<think>Hm", CONTEXT)]
    errors = verifier.outcomes([{"response": text, "context": context} for text, context in rows])
    assert list(map(str, errors)) == [
        "the answer has over 50,000 characters",
        "the context has over 1,000,000 characters",
        "the answer is empty",
    ]


def test_a_detector_whose_claims_the_probe_found_keeps_the_entailment_model():
    settings = Detector.load("ready").settings
    assert "entailment_model" in settings_in_use(settings, {"words", "without_context"})
    other = settings | {"entailment_model": "0" * 40}
    assert "entailment_model" not in settings_in_use(other, {"words", "without_context"})

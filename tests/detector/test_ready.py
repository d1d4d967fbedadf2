"""The detector that ships with reslens. `make detector` measures it."""

import json
import re

from reslens.tasks.detector.detector import READY_DETECTOR, Detector


def test_it_is_small_gives_credit_and_names_its_model_by_commit():
    detector = Detector.load(READY_DETECTOR)
    assert READY_DETECTOR.stat().st_size < 200_000
    assert "RAGTruth's annotators" in detector.about
    options = detector.run_options()
    assert re.fullmatch("[0-9a-f]{40}", options.pop("revision"))
    assert options == {"dtype": "float32", "chat": True, "lens_layers": "final"}
    assert detector.needs_context and detector.of_sentences
    assert detector.threshold is not None and detector.max_error is detector.recall is None


def test_it_holds_no_text_but_its_credit_and_no_path():
    document = json.loads(READY_DETECTOR.read_text())
    del document["about"], document["model"]
    assert not re.search("[ /]", json.dumps(document, separators=(",", ":")))

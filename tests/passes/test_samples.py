"""Samples that an entailment model clusters."""

from types import SimpleNamespace

import pytest
import torch

from reslens import InputError
from reslens.core.options import Resources
from reslens.core.progress import Progress
from reslens.tasks.data.example import Example
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Completion
from reslens.tasks.models.entailment import Entailed, EntailmentModel, TextPair
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.passes.samples import Samples
from reslens.tasks.prompts.encoded import Encoded
from reslens.workflows.cluster.executor import OnRay
from tests.here import job_here, method
from tests.methods.test_given_and_choices import LENS, MODEL
from tests.tiny import save_tiny


@torch.inference_mode()
def clustered(entails, text, samples):
    drawn = [Completion((1,), sample) for sample in samples]
    answer = Answer(Encoded(Example(example_id=0, prompt="q"), (0,)), None, text, samples=drawn)
    reader = SimpleNamespace(entailment_model=lambda _: entails)
    result = Samples(method(match="text"), "a model").run(reader, [answer])
    return result.tables["samples"].to_pylist()


def test_an_entailment_model_must_hold_both_ways(classifier):
    def entails(a, b):
        inputs = classifier.tokenizer(f"q {a}", f"q {b}", return_tensors="pt")
        return classifier.model(**inputs).logits.softmax(1)[0, 0].item()

    ours, one_way_only = EntailmentModel(locate_model(classifier.folder), "cpu"), 0
    texts = ["the cat", "zq xv 7", "a dog", "city", "x", "the quick brown fox"]
    for text in texts:
        others = [other for other in texts if other != text]
        for row in clustered(ours, text, others):
            ways = entails(text, row["text"]), entails(row["text"], text)
            assert row["agrees"] == (min(ways) > 0.5)
            assert row["similarity"] == pytest.approx(sum(ways) / 2, abs=1e-4)
            one_way_only += min(ways) < 0.5 < max(ways)
    assert one_way_only


def test_order_does_not_matter_where_entailment_is_not_transitive():
    def neighbours(pairs):
        return [Entailed(abs(int(a[2:]) - int(b[2:])) < 2, 0.5) for a, b in pairs]

    for samples in (["1", "2", "3", "4"], ["3", "2", "4", "1"]):
        clusters = {}
        for row in clustered(neighbours, "0", samples):
            clusters.setdefault((row["cluster"], row["agrees"]), []).append(row["text"])
        found = sorted((sorted(texts), agrees) for (_, agrees), texts in clusters.items())
        assert found == [(["1"], True), (["2", "3"], False), (["4"], False)]


def test_all_of_a_long_hypothesis_is_read_and_each_piece_beside_its_own_words(classifier):
    """The classifier gives way to one for which a premise entails its own words."""
    ours, read = EntailmentModel(locate_model(classifier.folder), "cpu"), []

    def classify(pairs):
        read.extend(pairs)
        holds = [set(pair.hypothesis.split()) <= set(pair.premise.split()) for pair in pairs]
        return [Entailed(one, float(one)) for one in holds]

    ours._classify = classify
    opening = " ".join(f"{chr(65 + number) * 3} is {chr(97 + number) * 3}." for number in range(26))
    opening = f"{opening} {'the cat sat on the mat. ' * 60}"
    endings = ["So it is 18.", "So it is 20.", "So  it is 18."]
    answer, *samples = (opening + ending for ending in endings)
    assert [row["agrees"] for row in clustered(ours, answer, samples)] == [False, True]

    for text in (answer.upper(), "東" * 900, "7" * 2000):
        read.clear()
        ours([TextPair(opening, text)])
        assert {*"".join(pair.hypothesis for pair in read)} == {*text}
        assert max(len(classifier.tokenizer(*pair)["input_ids"]) for pair in read) <= 512


def test_long_answers_and_their_samples_are_compared_without_a_warning(classifier, recwarn):
    options = {"samples": 2, "max_new_tokens": 2, "entailment_model": classifier.folder}
    scored = LENS.score(["zq " * 50, "the"], ["zq " * 90, "cat"], **options)
    assert scored["semantic_entropy"].null_count == 0 and not recwarn


def test_a_model_that_is_no_such_classifier_is_refused(tmp_path):
    MODEL.config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no label 'entailment'"):
        LENS.score("the", samples=2, entailment_model=tmp_path)


def test_an_entailment_model_counts_in_a_replicas_size(classifier, tmp_path):
    model, executor = save_tiny(tmp_path), OnRay(Resources(device="cpu"), Progress())
    alone = job_here(model, "idioms", samples=2)
    beside = job_here(model, "idioms", samples=2, entailment_model=str(classifier.folder))
    added = executor.placement(beside).memory - executor.placement(alone).memory
    assert added == 4 * classifier.model.num_parameters()

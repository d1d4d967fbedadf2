"""Which samples mean the same under the built-in rules."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reslens.tasks.grading import meaning
from reslens.tasks.grading.rules import RuleGrader

TEXT, NUMBER = RuleGrader.of("text"), RuleGrader.of("number")
REPLIES = ["Paris", " paris.", "It is Paris!", "The capital is Paris", "not Paris", "Rome", ""]
REPLIES += ["John", "John Adams", "John Tyler", "18", "So $18.00", "-18", "A", "a dog"]


def test_samples_cluster_by_the_graders_meaning():
    samples = ["Paris.", " Lyon", "paris", "It is Lyon", "Rome"]
    expected = [(0, True, 1), (1, False, 0), (0, True, 1), (1, False, 0), (2, False, 0)]
    assert TEXT.meanings(" Paris", samples) == expected


@pytest.mark.parametrize(
    ("rules", "answer", "sample", "agrees"),
    [
        (TEXT, "Paris", "It's **Paris**.", True),
        (TEXT, "Paris", "The capital of France is Paris.", True),
        (TEXT, "Paris is the capital.", "Paris", True),
        (TEXT, "The answer is 1,000", "1000", True),
        (TEXT, "Paris", "not Paris", False),
        (TEXT, "Paris", "It is not Paris", False),
        (TEXT, "Paris", "I don't think it is Paris", False),
        (TEXT, "John", "John Adams", False),
        (TEXT, "Rome is the larger", "Paris is the larger", False),
        (TEXT, "?", "!", False),
        (NUMBER, "18", "So $18.00", True),
        (NUMBER, "18", "-18", False),
        (RuleGrader.of("text", "A: (.+)"), "Rome? A: Paris", "A: paris", True),
        (RuleGrader.of("text", "A: (.+)"), "A: Paris", "Paris", False),
    ],
)
def test_what_agrees_with_the_answer(rules, answer, sample, agrees):
    assert rules.meanings(answer, [sample])[0].agrees == agrees
    assert rules.meanings(sample, [answer])[0].agrees == agrees


@given(
    st.sampled_from(["exact", "text", "number"]),
    st.sampled_from(REPLIES),
    st.lists(st.sampled_from(REPLIES), min_size=1, max_size=8),
    st.randoms(),
)
def test_order_does_not_matter_and_a_cluster_agrees_as_one(match, answer, samples, random):
    def partition(texts):
        clusters = {}
        for text, found in zip(texts, RuleGrader.of(match).meanings(answer, texts), strict=True):
            assert found.agrees or text != answer
            clusters.setdefault(found.cluster, set()).add((text, found.agrees))
        assert all(len({agrees for _, agrees in members}) == 1 for members in clusters.values())
        return set(map(frozenset, clusters.values()))

    assert partition(samples) == partition(random.sample(samples, len(samples)))


def test_each_sample_is_read_once(monkeypatch):
    read, words = [], meaning.content_words
    monkeypatch.setattr(meaning, "content_words", lambda text: read.append(text) or words(text))
    found = TEXT.meanings("none", [f"city {n}" for n in range(200)])
    assert len({sample.cluster for sample in found}) == 200 and len(read) == 201

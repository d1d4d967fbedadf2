"""What a sentence claims, and what of its context it is read against. No real model."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslens.tasks.models.entailment import Entailed
from reslens.tasks.passes.claim_support import SplitAnswer, support_of
from reslens.tasks.sentences.claims import claims_of, statement_in
from reslens.tasks.sentences.evidence import WINDOW_BYTES, ContextParts
from reslens.tasks.sentences.markdown import split_answer


def claims(answer, question="", no_claim_odds=None):
    found = claims_of(answer, split_answer(answer), question, no_claim_odds)
    return [claim.text for claim in found]


@pytest.mark.parametrize("mark", ["[^1]", "[1][2]", " [1, 3]", "¹", "【4†a】", " (Source: map)"])
def test_a_citation_mark_ends_its_sentence_and_is_no_part_of_the_claim(mark):
    sentences = ["It opens at ten.", "Adults pay 12 euros.", "Dogs go free."]
    answer = " ".join(sentence + mark for sentence in sentences)
    assert [answer[start:end] for start, end in split_answer(answer)] == [
        sentence + mark for sentence in sentences
    ]
    assert claims(answer) == sentences


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("See [the *old* map](https://a.b/c?d=1) at `noon`.", ["See the old map at noon."]),
        ("1. **Tea** is hot [doc2].\n> - So is soup.", ["Tea is hot.", "So is soup."]),
        (
            "## Prices\n## Entry is free\n## Open since 1911",
            ["", "Entry is free", "Open since 1911"],
        ),
        ("**Prices**\nTea is hot.", ["", "Tea is hot."]),
        ("**Paris**", ["Paris"]),
        ("|Plan|Fee|\n|-|-|\n|Basic|Free. No card|", ["", "Plan: Basic, Fee: Free. No card"]),
        ("Tea is hot.\n\nSources:\n- Guide, page 4\n[^1]: The map", ["Tea is hot.", "", "", ""]),
        ("Sources:\n- Entry is free", ["", "Entry is free"]),
        ("(Source: manual)", [""]),
        ("According to passage 2, tea is hot.", ["Tea is hot."]),
        ("According to Ann, a <b> tag is bold.", ["According to Ann, a <b> tag is bold."]),
        ("```\n<think>x</think>\n```", ["<think>x</think>"]),
    ],
)
def test_markup_comes_off_and_what_only_names_something_claims_nothing(answer, expected):
    assert claims(answer) == expected


def test_only_the_clauses_that_claim_nothing_are_left_out():
    def odds(clauses):
        return [5 if clause.startswith(("I ", "Sure")) else -5 for clause in clauses]

    answer = (
        "I don't know, but it opened in 1911. Sure, tea is hot; I hope that helps. I can't say."
    )
    assert claims(answer, no_claim_odds=odds) == ["it opened in 1911.", "tea is hot", ""]


def test_only_a_bare_answer_takes_its_question_whose_words_are_not_its_own():
    assert claims("1998. Twice.", "Hi. When was it built?") == [
        "When was it built? 1998.",
        "Twice.",
    ]
    assert claims("It is free.", "Why is it free?") == ["It is free."]
    assert claims("Short words.", "Summarise this.") == ["Short words."]
    texts = ("When? 1998.", "Is it free? No.", "Do dogs pay? Yes", "Plan: Basic, Fee: 5")
    assert list(map(statement_in, texts)) == ["1998.", "It is free.", "Dogs pay.", " Basic 5"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"|.\n\r#*[]^1 -`>", "Ab", "\n|-|-|\n", "[^1]", "```"])))
def test_every_word_of_any_markdown_has_exactly_one_sentence(pieces):
    answer = "".join(pieces)
    spans = split_answer(answer)
    bounds = [bound for span in spans for bound in span]
    assert bounds == sorted(bounds) and len(claims(answer)) == len(spans)
    assert sum(answer[start:end].count("Ab") for start, end in spans) == answer.count("Ab")


def test_a_window_of_a_long_context_holds_the_claims_part_and_the_one_before_it():
    filler = [f"Shelf {number} holds tins." for number in range(2000)]
    context = " ".join([*filler[:1500], "Ann runs the cafe.", "She bakes rye.", *filler[1500:]])
    parts = ContextParts(context)
    window = parts.joined(parts.window("Someone bakes rye."))
    assert "Ann runs the cafe. She bakes rye." in window and len(window) <= WINDOW_BYTES


def judged(answer, context, question=""):
    """By a model for which a premise entails its own words, and contradicts anything else."""
    asked = []

    class Model:
        files = SimpleNamespace(revision="other")

        def __call__(self, pairs):
            asked.extend(pairs)
            holds = [set(pair.hypothesis.split()) <= set(pair.premise.split()) for pair in pairs]
            return [Entailed(one, float(one), 1.0 - one) for one in holds]

    return support_of(
        [SplitAnswer(answer, split_answer(answer), context, question)], Model()
    ), asked


def test_the_window_is_read_only_where_the_closest_parts_leave_doubt():
    context = "Tea is hot. Ice is cold. Rain is wet."
    supports, asked = judged("Ice is cold. Rain is dry.", context, "Rain is dry?")
    assert [pair.premise for pair in asked] == ["Ice is cold.", "Rain is wet.", context]
    assert [(one.non_entailment, one.evidence) for one in supports] == [
        (0, ("Ice is cold.", 12, 24)),
        (1, ("Rain is wet.", 25, 37)),
    ]


def test_a_bare_no_holds_where_its_question_is_contradicted():
    doubts = [
        judged(word, "Tea is hot.", "Is it cold?")[0][0].non_entailment for word in ("No", "Yes")
    ]
    assert doubts == [0, 1]


def test_the_end_of_a_very_long_sentence_is_judged_too():
    (support,), asked = judged("tea " * 500 + "is cold", "tea is hot")
    assert support.non_entailment == 1 and support.claim.endswith("is cold")
    assert max(len(pair.hypothesis) for pair in asked) < 800


def test_a_table_in_the_context_is_read_with_its_header():
    _, asked = judged("Basic costs 5.", "Plan | Fee\n--- | ---\nBasic | 5\nPro | 9")
    assert asked[0].premise == "Plan: Basic, Fee: 5"

"""Word overlap and evidence, against cases worked out on paper."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslens.tasks.data.contexts import context_text
from reslens.tasks.sentences.evidence import MAX_PART_CHARACTERS, ContextParts
from reslens.tasks.sentences.overlap import Vocabulary

PASSAGES = (
    "The tower is in Paris. The tower opened in 1889.It cost 7,800,000.50 francs.\n\n"
    "The tower is iron. Gustave Eiffel designed the tower."
)


def evidence(context, sentence):
    parts = ContextParts(context)
    found = parts.passage(parts.closest(sentence)[:1])
    return found and context[found.start : found.end]


def test_new_words_pairs_numbers_and_names_are_counted():
    novelty = Vocabulary(PASSAGES, "When?").novelty("The tower opens in Rome in 1901.")
    assert (novelty.novel_word_count, novelty.novel_words) == (3, 3 / 7)  # opens, Rome, 1901
    assert (novelty.novel_pair_count, novelty.novel_pairs) == (5, 5 / 6)  # all but "the tower"
    assert (novelty.novel_number_count, novelty.novel_numbers) == (1, 1)
    assert (novelty.novel_stem_count, novelty.novel_stems) == (2, 2 / 4)  # "opens" is "opened"
    assert (novelty.novel_name_count, novelty.novel_names) == (1, 1)
    assert novelty.outside_evidence == novelty.outside_premise == 2 / 4


@pytest.mark.parametrize("sentence", ["3. IT COST 7800000.5 FRANCS!", "ｔｈｅ tower", "...", ""])
def test_spelling_and_an_item_s_number_make_nothing_new(sentence):
    assert not any(Vocabulary(PASSAGES).novelty(sentence))


def test_the_question_s_words_are_known():
    assert Vocabulary(PASSAGES, "How tall is it?").novelty("It is tall.").novel_words == 0


def test_in_a_language_without_spaces_each_character_is_a_word():
    context = "富士山很高。东京是日本的首都。"
    novelty = Vocabulary(context).novelty("大阪是首都。")
    assert (novelty.novel_words, novelty.novel_pairs) == (2 / 5, 3 / 4)
    assert evidence(context, "大阪是首都。") == "东京是日本的首都。"


def test_evidence_is_the_part_with_the_rarest_shared_words():
    assert evidence(PASSAGES, "The tower was costly.") == "It cost 7,800,000.50 francs."
    assert evidence(PASSAGES, "It is in the sea.") is None


def test_evidence_in_an_object_is_one_of_its_lines():
    context = context_text({"name": "Rosa", "has": {"OutdoorSeating": True}, "stars": 4.0})
    assert evidence(context, "You can be seated outdoors.") == "has: {OutdoorSeating: true}"
    assert evidence(context, "It is rated 4.0.") == "stars: 4"


def test_a_premise_covers_the_claim_with_three_parts_in_their_order():
    parts = ContextParts(PASSAGES)
    assert parts.premise(
        "Gustave Eiffel's iron tower opened in 1889, having cost francs, in Paris"
    ) == (
        "The tower opened in 1889. It cost 7,800,000.50 francs. Gustave Eiffel designed the tower."
    )
    assert parts.premise("Sure!").startswith("The tower is in Paris.")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["a.The ", "word " * 70, "字" * 400, " " * 300, "\n", ". "]), max_size=9
    )
)
def test_parts_are_short_and_hold_all_of_the_context(pieces):
    context = "".join(pieces)
    parts = [context[start:end] for start, end in ContextParts(context).spans]
    assert all(0 < len(part) <= MAX_PART_CHARACTERS for part in parts)
    assert "".join("".join(parts).split()) == "".join(context.split())

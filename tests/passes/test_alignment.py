"""Tokens' places in an answer, and their sentences."""

import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from reslens.tasks.prompts.token_text import TokenText
from reslens.tasks.sentences.alignment import sentences_with_tokens, token_spans
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
WORDS = ["The cat", " sat", ". ", "!", "\n", "\n\n- ", "猫", "。", "🙂", " 1.", "  "]


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join))
def test_sentences_share_out_all_tokens_and_all_words(text):
    token_ids = TOKENIZER(" " + text, add_special_tokens=False)["input_ids"]
    pieces = TokenText(TOKENIZER).pieces(token_ids)
    position, sentences = 0, sentences_with_tokens(pieces, text)
    for sentence in sentences:
        assert sentence.first_position == position and sentence.n_tokens > 0
        spelled = "".join(pieces[position : position + sentence.n_tokens])
        assert spelled.strip() == text[sentence.start_char : sentence.end_char].strip()
        position += sentence.n_tokens
    assert position == len(pieces)


def test_tokens_that_only_end_an_answer_are_empty():
    assert token_spans([" Par", "is", "\n", "Q"], "Paris") == [(0, 3), (3, 5), (5, 5), (5, 5)]


def test_offsets_count_the_given_text_where_the_tokenizer_composes_accents():
    text = unicodedata.normalize("NFD", "café crème bar")
    words = [text[start:end] for start, end in token_spans(["café", " crème", " bar"], text)]
    assert [unicodedata.normalize("NFC", word) for word in words] == ["café", " crème", " bar"]

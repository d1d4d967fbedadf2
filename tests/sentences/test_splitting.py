import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslens.tasks.sentences.splitting import split_sentences

FRAGMENTS = [
    *("It is.", "no", "Dr. Li", "1.", "(a)", "- ", "# ", "```", "~~~", "**", '"', "(", ")", "..."),
    *(
        "?",
        "东京。",
        "😀",
        "e\u0301",
        "\ud83d",
        " ",
        "\u3000",
        "\u2028",
        "\n",
        "\r\n",
        "\n\n",
        "\0",
    ),
]
TEXTS = st.one_of(st.text(), st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))


def sentences(text):
    return [text[start:end] for start, end in split_sentences(text)]


@pytest.mark.parametrize(
    ("separator", "expected"),
    [
        (" ", ["Dr. Li paid $3.50, e.g. for tea.", "Why?", 'She said "Go. Now."', "He left."]),
        (" ", ["**Done.**", "Call math.Sqrt(2) now."]),
        (" ", ["😀 is one code point.", "So is 𝒜."]),
        (" ", ["यह है।", "هل هذا؟", "Да."]),
        ("", ["东京是首都。", "它很大！", "「你好吗？」", "好。"]),
        ("\n", ["Steps:", "1. Mix it", "2) Bake it.", "a. cool", "- serve", "* eat", "3.\nRest."]),
        ("\r\n", ["## A heading", "then its text", "| a | b |\r\n|---|---|", "| 1 | 2 |"]),
        ("\n", ["A line that is\nwrapped goes on.", "name: Ann", "city: Rome"]),
        ("\n\n", ["Run this:", "```py\nx = 1. Y\n\nz = 2\n```", "It prints."]),
        ("\n", ["Cut off:", "````\n```\nA. B.\nC"]),
        (" ", ["42."]),
        ("", []),
    ],
)
def test_sentences_are_found(separator, expected):
    assert sentences(separator.join(expected)) == expected


@settings(max_examples=300, derandomize=True, deadline=None)
@given(TEXTS)
def test_sentences_are_in_order_and_leave_out_only_white_space(text):
    position = 0
    for start, end in split_sentences(text):
        assert position <= start < end <= len(text)
        assert not text[position:start].strip()
        assert text[start:end] == text[start:end].strip()
        position = end
    assert not text[position:].strip()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(TEXTS)
def test_only_a_text_without_words_has_a_sentence_without_any(text):
    if any(map(str.isalnum, text)):
        assert all(any(map(str.isalnum, sentence)) for sentence in sentences(text))

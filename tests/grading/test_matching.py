import pytest

from reslens.tasks.grading.text import matching_answer


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (" fool", "fiddle", False),
        (" cats", "cat", False),
        (" bobcat", "cat", False),
        ("It was written by Bobby Scott.", "bobby scott", True),
        ("Scott, Bobby", "Bobby Scott", False),
        ("the Beatles!", "Beatles", True),
        ("Beatles", "The Beatles", True),
        ("in the US", "U.S.", True),
        ("Spiderman", "Spider-Man", True),
        ("Spider Man", "Spider-Man", True),
        ("about 1000", "1,000", True),
        ("about 1,000", "1", False),
        ("3.5 million", "3", False),
        ("35", "3.5", False),
        ("A.", "A", True),
        ("B is a letter", "A", False),
        ("首都は東京です", "東京", True),
        ("anything", "?", False),
        ("", "cat", False),
    ],
)
def test_replies_match_on_whole_words(reply, answer, right):
    assert (matching_answer(reply, [answer]) is not None) == right


def test_any_accepted_answer_counts():
    assert matching_answer("December 1972", ["14 December 1972 UTC", "December 1972"]) == (
        "December 1972"
    )

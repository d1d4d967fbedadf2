import pickle
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslens.core.errors import InputError
from reslens.tasks.grading import rules
from reslens.tasks.grading.rules import Extraction

PATTERNS = [r"\w+", r"\W+", r"\b.\b", r".\B.", r"[^\W\d_]+", r"[\Wa]+", r"[\w-]+", r"[]\w]+"]
PATTERNS += [r"a{e}", r"a{1,2}", r"a{,}e", r"a{}", r"[[:alpha:]]", r"(?a)\w+", r"(?i)A[^]]"]
PATTERNS += ["(?x) a # [ or { \n \\w [e]?", r"\N{DIGIT ONE}", r"\\w", r"(?#[)\w[a]", r"\d+\s\S"]
TEXTS = st.lists(st.sampled_from([*"aAe1²½_ -:]\\wकाé\u0301\n", "{e}", "{}"])).map("".join)


@pytest.mark.filterwarnings("ignore:Possible nested set")
@settings(derandomize=True, deadline=None)
@given(TEXTS)
def test_a_pattern_means_what_it_does_in_re(text):
    for pattern in PATTERNS:
        match = re.search(pattern, text)
        assert Extraction.of(pattern).part(text) == (match[0] if match else None), pattern


def test_a_pattern_that_takes_too_long_is_named(monkeypatch):
    monkeypatch.setattr(rules, "_SECONDS", 0.05)
    pattern = r"(\w+\s?)+\."
    with pytest.raises(InputError, match=re.escape(f"--extract {pattern} takes over")):
        Extraction.of(pattern).part("several " * 2000 + "! .")


def test_it_can_travel_to_a_worker():
    assert pickle.loads(pickle.dumps(Extraction.of(r"is (\w+)"))).part("It is 5.") == "5"

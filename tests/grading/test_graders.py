import random
from fractions import Fraction
from types import SimpleNamespace

import pytest

from reslens.core.errors import InputError
from reslens.storage.run_settings import RunSettings
from reslens.tasks.grading.graders import describe_grading
from reslens.tasks.grading.rules import RuleGrader

TEXT, NUMBER = RuleGrader.of("text"), RuleGrader.of("number")

# expected answer: the replies that give it, and those that do not
UNDER_TEXT = {
    "cat": (["A cat!", "**cat**", "the cat's"], [" cats", " bobcat", " fool", ""]),
    "bobby scott": (["It was written by Bobby Scott."], ["Scott, Bobby"]),
    "The Beatles": (["Beatles", "the Beatles!"], ["The Who"]),
    "A Tale of Two Cities": (["Tale of Two Cities"], []),
    "U.S.": (["in the US"], []),
    "Spider-Man": (["Spiderman", "Spider Man"], []),
    "F-16": (["an F16", "the F 16"], ["F-15"]),
    "Simon & Garfunkel": (["Simon and Garfunkel"], []),
    "-5": (["−5", "–5", "x=-5", "-5.0", "minus 5", "-$5", "$-5", "是-5度"], ["5", "10-5", "- 5"]),
    "6": (["答案是6", "답은6입니다"], ["答案是-6", "답은-6입니다", "答案是.6"]),
    "30": (["It takes 30s."], ["1930s"]),
    "6.02 x 10^23": (["6.02e23", "6.02×10²³", r"60.2 \times 10^{22}"], ["3.01 x 10^23", "10^23"]),
    "0.002": (["2 × 10⁻³", r"2\cdot10^{-3}"], ["2 × 10³", "-2 × 10⁻³"]),
    "2√3": ([r"2\sqrt{3}", "2 sqrt(3)."], [r"5\sqrt{3}", "-2√3", "2√3/5", "2√30", "√3", "2", "3"]),
    "π/2": ([r"\frac{\pi}{2}"], ["3π/2", "2", "π"]),
    "7.0": (["7 πόλεις"], ["√7", "7π", "1/√7"]),
    "5": (
        ["+5", "5kg", "No.5", "05", "５", "3-5", "3€-5€", "5th"],
        ["-5", ".5", "0.5", "5.5", "2^5", "5²"],
    ),
    "12": (["12.", "12/25/2020"], ["1/2", "1.2", "1:2", "B12", "1,2", "12,000"]),
    "2": (["1,2,3", "(2,5)", "4/2"], ["1/2", "½", "H2O", "1.2.3", "m^2", "2 1/2", "2,5"]),
    "0.5": (["1/2", ".50", "½", r"\frac{1}{2}", "5e-1", "0,5"], ["5", "-1/2", "1/0"]),
    "1.5": (["1½", "1 1/2", "3/2"], ["15", "11/2"]),
    "330": (["330 m"], ["3:30", "3.30", "3/30"]),
    "3:30": (["03:30", "at 3:30pm"], ["330", "3", "3:30:15", "3.30"]),
    "3": (["3, I think"], ["3.5 million", "3:30"]),
    "18": (["18.00", "$18.", "18%", r"\boxed{18}", "£18"], ["180", "18.5"]),
    "$18": (["18 dollars", "18$"], ["€18", "18%"]),
    "7": (["x=7", "x = 7;", "Answer:7"], ["x=-7", "17"]),
    "100": (["100°C", "100℃", "10²", "1e2"], ["1000"]),
    "100°C": (["100 °C"], ["100°F"]),
    "1,000": (["about 1000", "1\u202f000", "1{,}000", r"1,\!000"], ["1", "1,000,000"]),
    "1": (["1."], ["about 1,000"]),
    "1990": (["1985–1990", "1990년입니다"], ["the 1990s"]),
    "July 4, 1776": (["July 4th, 1776"], ["July 14, 1776"]),
    "C#": (["It is C#.", "c♯", "`C#`"], ["C", "C++"]),
    "C": (["(C)", "**C**", "c."], ["C#", "C++", "C-", "C-section", "100°C", "100° C", "12C"]),
    "O-": (["type O-."], ["O+", "O"]),
    "x+y": (["x + y"], ["x-y", "x y"]),
    "<5": (["x < 5"], [">5", "5"]),
    "A": (
        [
            "A.",
            "The answer is A.",
            "a",
            "(a) Paris",
            "A is right",
            "I pick A here",
            "Answer: **A**",
        ],
        ["B is a letter", "A good guess is B.", "B, a dog", "the U.S.A"],
    ),
    "D": (["I'd say D"], ["I'd say B"]),
    "the": ([" the end"], ["at the end"]),
    "Vitamin A": (["vitamin a", "It is vitamin A deficiency"], ["Vitamin C", "a vitamin"]),
    "Type A personality": (["a type a personality"], ["Type B personality"]),
    "A minor": (["in A minor"], ["C minor"]),
    "A string": (["the A string", "a string", "string"], ["the E string", "E String, a dog"]),
    "Bogotá": (["Bogota", "BOGOTA\u0301"], []),
    "Lodz": (["Łódź"], []),
    "काम": (["यह काम है"], ["कम"]),
    "서울": (["서울입니다", "수도는 서울이에요."], ["서울대학교", "부산입니다"]),
    "東京": (["首都は東京です"], ["京都"]),
    "] )": (["] ) and more", "])", "It is ] ).", "] )\n[ ("], ["] ) ]", ") ]", "[ ] )", "]"]),
    "?": (["?"], ["anything", "what?"]),
}


@pytest.mark.parametrize("answer", UNDER_TEXT)
def test_text_matches_whole_words_and_numbers_by_value(answer):
    right, wrong = UNDER_TEXT[answer]
    assert [reply for reply in right + wrong if TEXT.match(reply, [answer]) == 0] == right


def test_any_accepted_answer_counts():
    assert TEXT.match("December 1972", ["14 December 1972 UTC", "December 1972"]) == 1


def test_an_answer_matches_itself_inside_a_sentence():
    rng = random.Random(0)
    words = [answer for answer in UNDER_TEXT if answer not in ("the", "] )", "?")]
    answers = words + [" ".join(rng.sample(words, rng.randint(2, 4))) for _ in range(300)]
    for answer in answers:
        for sentence in ("The answer is {}.", "I think {} is right", 'It was "{}", surely', "({})"):
            assert TEXT.match(sentence.format(answer), [answer]) == 0, sentence.format(answer)


def spelling(value: Fraction, rng: random.Random) -> str:
    size = abs(value)
    forms = [f"{size.numerator}/{size.denominator}"]
    if (size * 100).denominator == 1:
        decimal = f"{float(size):.2f}"
        forms += [decimal, f"{float(size):,.3f}", decimal.lstrip("0"), f"{int(size * 100)}e-2"]
    if size.denominator == 1:
        forms += [f"{int(size)}", f"{int(size):,}", f"${int(size)}"]
    return rng.choice("-−") * (value < 0) + rng.choice(forms)


@pytest.mark.parametrize("rules", [TEXT, NUMBER], ids=lambda rules: rules.name)
def test_numbers_match_when_their_values_are_equal_and_never_otherwise(rules):
    rng = random.Random(1)
    for _ in range(500):
        a = Fraction(
            rng.randint(-(10 ** rng.randint(1, 7)), 999), rng.choice([1, 1, 2, 3, 10, 100])
        )
        for b in (a, -a, a * 10, a / 100, a + 1, Fraction(a.numerator), Fraction(a.denominator)):
            reply, answer = f"It is {spelling(a, rng)}.", spelling(b, rng)
            assert (rules.match(reply, [answer]) == 0) == (a == b), (reply, answer)


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("9 eggs at $2 each.\nSo she makes $18.00.", True),
        ("20-2=18", True),
        ("The area is 18 cm² or so, in m^2", True),
        ("18 less 2 is 16", False),
        ("-18", False),
        ("eighteen", False),
        ("9" * 5000 + "^" + "9" * 5000, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_number_compares_the_last_numbers(reply, right):
    assert (NUMBER.match(reply, ["She sells 16 - 7 = <<16-7=9>>9.\n#### 18"]) == 0) == right


def test_number_never_matches_an_answer_without_one():
    assert NUMBER.match("none", ["none"]) is None


def test_extract_picks_the_part_to_grade():
    rules = RuleGrader.of("exact", r"answer is (\w+)|Answer: (\w+)")
    assert rules.multiline
    assert rules.match("Not Rome.\nThe answer is Paris.", ["Rome", "Paris"]) == 1
    assert rules.match("Answer: Rome", ["Rome", "Paris"]) == 0
    assert rules.match("Paris", ["Paris"]) is None
    assert RuleGrader.of("number", r"#### \d+").match("#### 18\nQ: 5 more", ["18"]) == 0


@pytest.mark.parametrize(
    ("match", "extract", "cause"),
    [("fuzzy", None, "--match fuzzy"), ("text", "(", "--extract"), ("text", "", "--extract")],
)
def test_bad_rules_are_refused(match, extract, cause):
    with pytest.raises(InputError, match=cause):
        RuleGrader.of(match, extract)


def test_a_stored_run_is_described_by_its_own_rules():
    def described(grading, **settings):
        return describe_grading(SimpleNamespace(grading=grading, settings=RunSettings.of(settings)))

    assert described("text 3", extract="is (.+)") == RuleGrader.of("text", "is (.+)").description
    for earlier in ("text 1", "text 2", "number 1"):
        assert f"“{earlier}” of another version" in described(earlier)
    assert "label" in described("labels")
    assert "text 99" in described("text 99")

"""Boxes and LaTeX under the built-in rules, and `--match math`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from reslens.core.errors import InputError
from reslens.core.options import Options
from reslens.storage.run_settings import RunSettings
from reslens.tasks.grading.graders import describe_grading, grader_for
from reslens.tasks.grading.rules import RuleGrader

TEXT, NUMBER, MATH = (RuleGrader.of(match) for match in ("text", "number", "math"))

SOLUTIONS_OF_17 = [
    r"The sum is $\boxed{17}$, since 17 - 7 = 10.",
    r"\fbox{17} and not 10",
    r"\boxed{\frac{34}{2}} and not 10",
    r"\boxed{\textbf{17}\text{ cm}} and not 10",
    r"\boxed{10}? No: \boxed{x = 17}, less 7 is 10",
    r"$\boxed 17$ and not 10",
    r"\boxed{17} goes into \boxed{}, not 10",
    "17 - 7 = 10\n#### 17\nQ: And 10?",
    "#### 10. Add them\n\\boxed{17}",
    "#### Step 10\nIt is 17",
    "#### 10. Add them\nIt is 17",
]
# a number: formulas that hold it, and are not it
NOT_THE_NUMBER = {
    "3": [r"3\sqrt5", r"3 \sqrt 5", r"3\sqrt{x}", r"\sqrt[3]{2}", r"3\pi", "3^{n}", r"\sqrt3"],
    "4": [r"\frac{x}{4}", r"\dfrac4x", r"\frac{x+1}{4}", "x/4", "(x + 1)/4", r"\sqrt{x+4}"],
    "2": [r"\frac{1+\sqrt{5}}{2}", r"\binom{5}{2}", r"{1 \over 2}", r"\frac{\frac12}{2}"],
    "5": [r"\pm 5", "±5", "+/-5", r"x = \mp5", r"3\sqrt5", "sqrt(x+5)"],
}
SAME = [
    (r"\frac{3}{4}", r"\frac34"),
    (r"\tfrac 3 4", "0.75"),
    (r"\frac3{4}", r"{3 \over 4}"),
    (r"-\frac{\text{1}}{2}", r"\frac{-1}{2}"),
    (r"1\frac12", "1.5"),
    (r"3\sqrt5", r"3\sqrt{5}"),
    (r"\frac{\sqrt3}{2}", "√3/2"),
    (r"\pm 5", "±5"),
    (r"\frac{x}{4}", "x/4"),
    (r"\dfrac{x + 1}4", "(x+1)/4"),
    (r"45^\circ", "45"),
]


@pytest.mark.parametrize("solution", SOLUTIONS_OF_17)
@pytest.mark.parametrize("rules", [NUMBER, MATH], ids=["number", "math"])
def test_the_marked_answer_counts_on_either_side(rules, solution):
    assert rules.match(solution, ["10", "17"]) == 1
    assert rules.match("It is 17.", [solution]) == 0
    assert rules.match("It is 10.", [solution]) is None


def test_a_box_without_a_number_gives_none():
    assert NUMBER.match(r"Of 10, \boxed{\text{none}}", ["10"]) is None


@pytest.mark.parametrize("number", NOT_THE_NUMBER)
@pytest.mark.parametrize("rules", [TEXT, NUMBER], ids=["text", "number"])
def test_a_part_of_a_formula_is_not_its_value(rules, number):
    for formula in NOT_THE_NUMBER[number]:
        for reply in (formula, f"It is ${formula}$.", rf"\boxed{{{formula}}}"):
            assert rules.match(reply, [number, formula]) == 1, reply
        assert rules.match(number, [formula]) is None, formula


@pytest.mark.parametrize("rules", [TEXT, NUMBER], ids=["text", "number"])
def test_spellings_of_one_value_match(rules):
    for first, second in SAME:
        assert rules.match(f"So ${first}$.", [second]) == 0, first
        assert rules.match(second, [first]) == 0, first
    assert rules.match("It costs $4/h.", ["4"]) == 0  # a rate is no formula


@pytest.mark.parametrize("opening", [r"\boxed{", r"\frac{", r"\sqrt{"])
def test_braces_that_are_deep_or_never_closed_are_read(opening):
    assert NUMBER.match(opening * 300 + " so 7", ["7"]) == 0
    assert NUMBER.match(opening * 280 + "x" + "}" * 280, ["7"]) is None


@pytest.mark.parametrize(
    ("reply", "answer", "correct"),
    [
        (r"So \boxed{\sqrt{12}}.", r"2\sqrt3", True),
        ("It is $(x+1)^2$.", "x^2 + 2x + 1", True),
        (r"The answer is 3\sqrt5.", r"\sqrt{45}", True),
        (r"\frac{3}{4}", r"\frac34", True),
        ("She pays $5 and then $18.", "18", True),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", True),
        (r"3\sqrt5", "3", False),
        (r"The answer is 3\sqrt5.", "3", False),
        (r"\frac{x}{4}", "4", False),
        (r"\pm 5", "5", False),
        ("", "0", False),
    ],
)
def test_math_does_algebra_in_any_thread(reply, answer, correct):
    assert (MATH.match(reply, [answer]) == 0) == correct
    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(MATH.match, reply, [answer]).result() == 0) == correct


def test_only_grading_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    rules = RuleGrader.of("math")
    with pytest.raises(InputError, match=r"reslens\[math\]"):
        grader_for(rules, Options(match="math"))
    assert "Math-Verify" in describe_grading(
        SimpleNamespace(grading=rules.name, settings=RunSettings.of({}))
    )
    samples = [r"so $x = \frac12$", "It is 0.5.", r"\boxed{x+2}", "x + 2", "2", "y+2"]
    meanings = rules.meanings(r"\boxed{1/2}, not 2", samples)
    assert [meaning.cluster for meaning in meanings] == [0, 0, 1, 1, 2, 3]
    assert [meaning.agrees for meaning in meanings] == [True, True, False, False, False, False]

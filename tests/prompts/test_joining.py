"""A given answer has the tokens of the joined text, and a reply ends where its template starts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from reslens import Lens
from reslens.tasks.data.example import Example
from reslens.tasks.methods.reader import Decoding
from reslens.tasks.prompts.encoding import PromptEncoder
from reslens.tasks.prompts.shots import shots_of
from reslens.tasks.prompts.template import Template
from reslens.tasks.prompts.token_text import TokenText
from reslens.tasks.replica.draft import Draft, Step
from tests.here import examples, method
from tests.tiny import VOCABULARY, tiny_tokenizer

TOKENIZERS = [tiny_tokenizer(), tiny_tokenizer("sentencepiece")]
texts = st.lists(st.sampled_from([" ", "\n", "\t", "the", "ca", "t", ".", "東"]), max_size=5)


@given(st.sampled_from(TOKENIZERS), texts.map("".join), texts.map("".join))
def test_verbatim_gives_the_tokens_of_the_two_texts_as_one(tokenizer, prompt_end, answer_start):
    prompt, response = "a" + prompt_end, answer_start + "dog"
    chosen = method(response_column="r", unlabelled=True, verbatim=True)
    (encoded,) = PromptEncoder(tokenizer, chosen, None, VOCABULARY).encode(
        [Example(example_id=0, prompt=prompt, response=response)]
    )
    whole = tokenizer.encode(prompt + response, add_special_tokens=False)
    assert [*encoded.prompt_ids[1:], *encoded.continuation_ids[0]] == whole


def test_code_scores_as_transformers_scores_the_joined_text(hub_model):
    name = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    lens = Lens(model, AutoTokenizer.from_pretrained(name))
    prompts = ["def add(a, b):\n", "func add(a, b int) int {\n"]
    spaced = lens.score(prompts, ["    return a + b", "\treturn a + b"])
    verbatim = lens.score("x = math.", ["sqrt(2)"], verbatim=True)
    scores = [
        *spaced["sequence_cross_entropy"].to_pylist(),
        *verbatim["sequence_cross_entropy"].to_pylist(),
    ]
    assert scores == pytest.approx([1.454, 4.591, 4.928], abs=1e-3)


def reply(said, template, shot_answer, max_tokens=200):
    """What is kept of a text that a model writes after one shot."""
    tokenizer, parsed = TOKENIZERS[0], Template.parse(template)
    shots = shots_of(examples([{"prompt": "1 + 1?", "answers": [shot_answer]}]), parsed)
    chosen = method(match="number")
    form = PromptEncoder(tokenizer, chosen, None, VOCABULARY, parsed, shots).informing(chosen)
    token_ids = tokenizer.encode(said)
    decoding = Decoding(min(max_tokens, len(token_ids)), one_line=False, form=form.reply_form)
    draft = Draft((0,), decoding, TokenText(tokenizer), end_tokens={1})
    for token in token_ids:
        draft.add(Step(token, 1.0, None))
        if draft.finished:
            break
    return draft.completion()


SOLVE = "Solve in 20 words or fewer.\nQ: {prompt}\nA:"


@pytest.mark.parametrize(
    ("template", "shot_answer", "next_question"),
    [
        (SOLVE, "2", "Solve in 20 words or fewer.\nQ: 5?"),
        (SOLVE, "2", "Solve in 20 wo"),  # cut short by --max-new-tokens
        ("Problem:\n{prompt}\n\nSolution:", "Add.\n\n2", "Problem:\n5?\n\nSolution: 5"),
        ("Q. {prompt}\nA.", "Add.\n\n2", "Q. 5?"),
        ("Now solve {prompt}", "Add.\n\n2", "Now solve 5?"),
        ("###\n[Task]\n{prompt}\n", "Add.\n\n2", "###\n[Task]\n5?"),
    ],
)
def test_a_reply_stops_where_the_template_starts_again(template, shot_answer, next_question):
    answer = " Solve it.\n\nProblem solved: 7"
    completion = reply(f"{answer}\n\n{next_question}", template, shot_answer)
    assert (completion.text.rstrip(), completion.finish_reason) == (answer, "end")
    scored = TOKENIZERS[0].decode(completion.token_ids)
    assert scored.rstrip() == answer and completion.cross_entropy == len(completion.token_ids)


def test_a_word_that_only_begins_the_template_is_the_replys_own():
    completion = reply(" 7\nSolve", SOLVE, "2")
    assert (completion.text, completion.finish_reason) == (" 7\nSolve", "length")

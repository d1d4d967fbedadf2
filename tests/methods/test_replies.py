"""Where a reply begins and ends, and that sharing a cache changes nothing."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reslens.tasks.forward.tree_steps import TreeSteps
from reslens.tasks.replica.replica import Replica
from tests.methods.scripted import ALWAYS_THINKS, CHAT, chat_tokenizer, reciting, surprise
from tests.methods.test_scoring import MODEL, PROMPTS, REPLICA, TOKENIZER, scored, shards_of
from tests.tiny import tiny_model
from tests.twin import greedy


def reply(said, answer="dog", template=None, **options):
    tokenizer = chat_tokenizer(template or CHAT)
    after = 2
    if template:
        asked = [{"role": "user", "content": "the"}]
        after = len(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])
    lens = reciting(said, tokenizer, after)
    options = {"match": "text", "max_new_tokens": 40, "chat": bool(template)} | options
    (row,) = lens.score("the", answers=[answer], **options).to_pylist()
    return row, tokenizer


@pytest.mark.parametrize(
    ("said", "options", "emitted", "why", "correct"),
    [
        ("\n\n the dog\ncat", {}, "\n\n the dog", "newline", True),
        (" so:\n\nthe dog\ncat", {}, " so:\n\nthe dog", "newline", True),
        (" **so:**\ndog\ncat", {}, " **so:**\ndog", "newline", True),
        ("Sure!\n\ndog\ncat", {"template": CHAT}, "Sure!\n\ndog", "newline", True),
        ("## It\ndog\ncat", {"template": CHAT}, "## It\ndog", "newline", True),
        ("#1 cat\ndog", {"template": CHAT}, "#1 cat", "newline", False),
        (" cat!\ndog", {}, " cat!", "newline", False),
        ("the cat<|end|>\nuser dog", {"template": CHAT}, "the cat", "end", False),
        (" the cat dog", {"max_new_tokens": 2}, " the cat", "length", False),
        (" 7\nso $18.</s>", {"match": "number", "answer": "9 #### 18"}, " 7\nso $18.", "end", True),
        (" dog\nA: cat</s>", {"extract": "A: (.+)"}, " dog\nA: cat", "end", False),
        ("<think>dog\n</think>\n\ncat\n", {}, "cat", "newline", False),
    ],
)
def test_a_reply_ends_where_its_answer_does(said, options, emitted, why, correct):
    row, _ = reply(said, **options)
    assert (row["emitted"], row["finish_reason"], row["correct"]) == (emitted, why, correct)


def test_thinking_is_stored_but_neither_graded_nor_scored():
    said = "the dog\n</think>\n\nthe cat<|end|>"
    row, tokenizer = reply(said, template=ALWAYS_THINKS, thinking=True)
    assert (row["thinking"], row["emitted"], row["correct"]) == ("the dog", "the cat", False)
    assert row["n_tokens"] == len(tokenizer.encode("the cat<|end|>"))
    assert row["sequence_cross_entropy"] == pytest.approx(row["cross_entropy"] * row["n_tokens"])


def test_a_reply_that_is_cut_off_while_thinking_is_wrong_and_has_no_score():
    row, _ = reply("the dog and", template=ALWAYS_THINKS, thinking=True, max_new_tokens=2)
    assert (row["thinking"], row["emitted"], row["correct"]) == ("the dog", "", False)
    assert (row["finish_reason"], row["n_tokens"], row["cross_entropy"]) == ("length", 0, None)


@pytest.mark.parametrize("said", ["] )", " ] )"])
def test_exact_matching_takes_a_closing_bracket_with_or_without_a_space(said):
    tokenizer = chat_tokenizer()
    lens = reciting(said, tokenizer, 1 + len(tokenizer.encode("A:")))
    found = lens.score(["A:", "A:"], answers=["] )", ") ]"])
    assert found["correct"].to_pylist() == [True, False]


def test_exact_matching_does_not_take_a_word_that_joins_the_one_before():
    assert (
        not reciting("the", chat_tokenizer(), 2).score("the", answers=["the"])["correct"][0].as_py()
    )


endings = st.lists(st.integers(2, 4), min_size=1, max_size=4).map(tuple)


@settings(max_examples=15)
@given(st.lists(endings, min_size=1, max_size=5), st.integers(0, 3), st.randoms())
@torch.inference_mode()
def test_rows_of_one_shared_cache_see_only_their_own_tokens(endings, preamble, random):
    stack, known = REPLICA.engine.stack, {}
    for _ in range(2):  # the second batch finds the preamble known
        texts = [(*range(10, 10 + preamble), *ending) for ending in endings]
        steps = TreeSteps(stack, 3, preamble, known)
        found = steps.start(texts)
        for _ in range(2):
            rows = sorted(random.sample(range(len(texts)), random.randint(1, len(texts))))
            texts = [(*texts[row], random.randrange(400)) for row in rows]
            steps.keep(rows)
            found = steps.advance([text[-1] for text in texts])
        expected = torch.stack([stack.read_alone(text)[-1] for text in texts])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def count_tokens(model, work):
    counts = []
    hook = model.get_input_embeddings().register_forward_hook
    with hook(lambda _, args, out: counts.append(args[0].numel() * (args[0].ndim == 2))):
        return work(), sum(counts)


def ready_to_write(model):
    """A replica's first reply also runs the model to check it, and to measure its cache."""
    replica, options = Replica(model, TOKENIZER), {"match": "text", "max_new_tokens": 1}
    scored(replica, shards_of(["the"], **options)[0], **options)
    return replica


def test_replies_read_their_preamble_once_for_all_shards():
    model, options = tiny_model(), {"match": "text", "max_new_tokens": 3}
    replica = ready_to_write(model)
    shards = shards_of(["zq xv " * 40 + prompt for prompt in PROMPTS], size=1, **options)
    found, count = count_tokens(model, lambda: [scored(replica, s, **options) for s in shards])
    assert shards[0].preamble > 200 and count < shards[0].preamble + 40
    for shard, rows in zip(shards, found, strict=True):
        tokens = rows.tokens["token_id"].to_pylist()
        assert tokens == greedy(model, shard.examples()[0].prompt_ids, len(tokens))


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_samples_share_their_prompt_and_do_not_depend_on_the_sharding(family):
    model, options = tiny_model(family), {"match": "number", "max_new_tokens": 3, "samples": 6}
    replica, prompts = ready_to_write(model), ["zq xv " * 10, "the cat " * 20]
    (shard,) = shards_of(prompts, **options)
    rows, count = count_tokens(model, lambda: scored(replica, shard, **options))
    assert count <= 2 * max(len(e.prompt_ids) for e in shard.examples()) + 2 * 7 * 2
    alone = [scored(replica, s, **options) for s in shards_of(prompts, size=1, **options)]
    assert rows.samples["text"].to_pylist() == [
        t for r in alone for t in r.samples["text"].to_pylist()
    ]
    assert len(set(rows.samples["text"].to_pylist())) > 6
    first = rows.tokens["token_id"].to_pylist()[0]
    assert [first] == greedy(model, shard.examples()[0].prompt_ids, 1)


def test_a_samples_cross_entropy_is_the_models_own_at_any_temperature():
    options = {"samples": 30, "sample_temperature": 0.5}
    (shard,) = shards_of(["the cat"], **options)
    context, checked = shard.examples()[0].prompt_ids, 0
    for row in scored(REPLICA, shard, **options).samples.to_pylist():
        if len(ids := TOKENIZER.encode(row["text"])) == 1:
            assert row["sequence_cross_entropy"] == pytest.approx(
                surprise(MODEL, context, ids), 1e-4
            )
            checked += 1
    assert checked > 10


def test_a_generation_ends_with_its_turn_and_takes_a_conversation():
    tokenizer, asked = chat_tokenizer(), [{"role": "user", "content": "the"}]
    after = len(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])
    lens = reciting("the\ncat<|end|>\nuser", tokenizer, after)
    assert lens.generate(asked).text == lens.generate("the", chat=True).text == "the\ncat"
    assert lens.generate([*asked, {"role": "assistant", "content": "a dog"}]).text == "a dog"
    assert lens.trace(asked) == lens.trace([asked]) == lens.trace("the", chat=True)


@pytest.mark.parametrize("template", ["Q: {prompt}", "{prompt}"])
def test_a_question_that_the_model_invents_after_the_shots_is_not_graded(template):
    tokenizer, shot = chat_tokenizer(), {"prompt": "a", "answer": "1"}
    seen = template.format(prompt="a") + " 1\n\n" + template.format(prompt="the")
    lens = reciting(" so\n4\n\nQ: 3\nA: 7</s>", tokenizer, 1 + len(tokenizer.encode(seen)))
    options = {"template": template, "shots": 1, "shots_from": [shot], "match": "number"}
    (row,) = lens.score("the", answers=["4"], **options).to_pylist()
    assert (row["emitted"].strip(), row["correct"]) == ("so\n4", True)


def test_next_token_samples_do_not_depend_on_the_expected_answer():
    lens = reciting(" zq xv", chat_tokenizer(), 2)
    found = lens.score(["the"] * 2, answers=["zq xv", "dog"], samples=3, sample_temperature=0.01)
    assert found["correct"].to_pylist() == [True, False]
    assert found["self_consistency"].to_pylist() == [0, 0]


def test_a_turn_that_ends_while_thinking_has_no_answer_and_no_samples():
    said = "the cat<|end|>\n</think>dog"
    row, _ = reply(said, template=ALWAYS_THINKS, thinking=True, samples=1)
    assert (row["thinking"], row["emitted"], row["finish_reason"]) == ("the cat", "", "end")

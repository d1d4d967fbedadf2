from collections import Counter

import numpy as np
import pytest
import torch

from reslens import InputError, Lens
from reslens.storage.records import Rows
from reslens.tasks.forward.sampling import choose_tokens
from reslens.tasks.replica.replica import Replica
from tests.methods.test_scoring import (
    MODEL,
    PROMPTS,
    REPLICA,
    TOKENIZER,
    by_example,
    scored,
    shards_of,
)
from tests.tiny import tiny_model
from tests.twin import assert_layers_match, greedy, layer_logits, measures

LENS = Lens(MODEL, TOKENIZER)


def twins_along(context, emitted):
    logits, vectors = layer_logits(MODEL, [*context, *emitted[:-1]])
    places = enumerate(emitted, len(context) - 1)
    return [measures(logits[:, at], vectors[:, at], token) for at, token in places]


def reciting(text):
    """A GPT-2 that says `text` after a prompt of two tokens, whatever they are."""
    model = tiny_model(tie_word_embeddings=False)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.ln_f.weight += 1
        model.transformer.wpe.weight += 0.01 * torch.randn(512, 32)
        for at, token in enumerate(TOKENIZER.encode(text), 1):
            model.transformer.wpe.weight[at, at] = model.lm_head.weight[token, at] = 1
    return Replica(model, TOKENIZER)


def test_six_tokens_give_six_rows_for_every_layer():
    found = LENS.generate("the cat", max_new_tokens=6)
    assert Counter(found.layers["layer"].to_pylist()) == dict.fromkeys(range(4), 6)
    assert found.tokens["position"].to_pylist() == list(range(6))
    assert "".join(found.tokens["token"].to_pylist()) == found.text


def test_a_sample_is_scored_under_the_unprocessed_distribution():
    found = LENS.generate("the cat", max_new_tokens=8, temperature=2.0, top_p=0.9, seed=3)
    context, emitted = [0, *TOKENIZER.encode("the cat")], found.tokens["token_id"].to_pylist()
    assert emitted != greedy(MODEL, context, len(emitted))
    assert_layers_match(found.layers, twins_along(context, emitted))


def test_a_sample_without_a_seed_can_be_repeated_from_the_one_it_got():
    first = LENS.generate("the cat", max_new_tokens=8, temperature=1.0)
    assert LENS.generate("the cat", max_new_tokens=8, seed=first.seed).text == first.text
    assert LENS.generate("the cat", max_new_tokens=8, seed=first.seed + 1).text != first.text


def test_samples_follow_temperature_and_top_p():
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log().mul(2).expand(4000, -1)
    draws = [(1, example, 0) for example in range(4000)]
    counts = choose_tokens(logits, 2.0, 0.85, draws).bincount(minlength=4)
    assert (counts / 4000).tolist() == pytest.approx(
        [0.5 / 0.95, 0.3 / 0.95, 0.15 / 0.95, 0], abs=0.02
    )
    assert counts[3] == 0


@pytest.mark.parametrize("family", ["llama", "bloom", "mamba"])
def test_a_seeded_text_does_not_depend_on_the_sharding(family):
    replica = Replica(tiny_model(family), TOKENIZER)
    replica.end_tokens.update(range(0, 400, 7))  # so that rows leave the batch at different times
    options = {"kind": "generate", "seed": 5, "max_new_tokens": 10}
    texts = []
    for size in (1, 10**6):
        shards = shards_of([*PROMPTS, "the cat"], size=size, **options)
        rows = Rows.concat([scored(replica, shard, **options) for shard in shards])
        texts.append(by_example(rows.predictions)["emitted"].to_pylist())
    assert texts[0] == texts[1]
    assert len(set(texts[0])) == 5
    assert len(set(Counter(rows.tokens["example_id"].to_pylist()).values())) > 1


@pytest.mark.parametrize(("text", "as_written"), [("sat on", " sat on"), (", a dog", ", a dog")])
def test_a_given_text_is_scored_as_if_it_had_been_emitted(text, as_written):
    found = LENS.generate("the cat", text=text)
    assert found.text == as_written
    context = [0, *TOKENIZER.encode("the cat")]
    assert_layers_match(found.layers, twins_along(context, TOKENIZER.encode(as_written)))


@pytest.mark.parametrize(
    ("said", "emitted", "correct", "tokens"),
    [
        (" The Dog!\n cat", " The Dog!", True, " The Dog!\n"),
        (" cat</s> dog", " cat", False, " cat</s>"),
        ("</s> dog", "", False, "</s>"),
        (" the cat sat on the mat and the cat sat on the dog", None, False, None),
    ],
)
def test_a_reply_ends_at_a_newline_the_end_of_text_or_the_limit(said, emitted, correct, tokens):
    options = {"match": "text", "max_new_tokens": 12}
    (shard,) = shards_of(["the"], [["fox", "dog"]], **options)
    rows = scored(reciting(said), shard, **options)
    (prediction,), scores = rows.predictions.to_pylist(), rows.tokens["cross_entropy"].to_pylist()
    cut = TOKENIZER.decode(TOKENIZER.encode(said)[:12])
    assert (prediction["emitted"], prediction["correct"]) == (
        cut if tokens is None else emitted,
        correct,
    )
    assert "".join(rows.tokens["token"].to_pylist()) == (tokens or cut)
    assert prediction["cross_entropy"] == pytest.approx(sum(scores) / len(scores))
    assert prediction["max_cross_entropy"] == max(scores)


def test_batched_replies_are_each_prompts_greedy_text():
    options = {"match": "text", "max_new_tokens": 3}
    rows = scored(REPLICA, shards_of(PROMPTS, **options)[0], **options)
    for at, prompt in enumerate(PROMPTS):
        found = [row["token_id"] for row in rows.tokens.to_pylist() if row["example_id"] == at]
        assert found == greedy(MODEL, [0, *TOKENIZER.encode(prompt)], len(found))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_new_tokens": 0}, "--max-new-tokens"),
        ({"max_new_tokens": 600}, "context length of 512"),
        ({"temperature": -1}, "--temperature"),
        ({"top_p": 0}, "--top-p"),
        ({"text": "x", "temperature": 1}, "nothing can be sampled"),
    ],
)
def test_impossible_settings_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        LENS.generate("the cat", **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda: LENS.generate(["the cat", "the dog"]),
        lambda: LENS.trace(["2+2="], answers=[4]),
        lambda: LENS.trace(["2+2="], answers=[None]),
    ],
)
def test_values_that_are_not_text_are_refused(call):
    with pytest.raises(InputError, match="string"):
        call()


def test_numpys_numbers_count_as_pythons():
    found = LENS.generate("the cat", seed=np.int64(3), max_new_tokens=np.int64(4))
    assert found.text == LENS.generate("the cat", seed=3, max_new_tokens=4).text


def test_a_reply_is_read_against_the_answer_that_it_matched():
    replica = reciting(" dog and")
    (shard,) = shards_of(["the", "the"], [["cat", "dog"], ["cat", "fox"]])
    found = scored(replica, shard, match="text", max_new_tokens=2)
    assert found.predictions["expected"].to_pylist() == ["dog", "cat"]
    final = [row for row in found.layers.to_pylist() if (row["position"], row["layer"]) == (0, 3)]
    logits, _ = layer_logits(replica.model, [0, *TOKENIZER.encode("the")])
    scores = -logits[-1, -1].log_softmax(0)
    expected = [scores[TOKENIZER.encode(word)[0]].item() for word in (" dog", " cat")]
    assert [row["expected_cross_entropy"] for row in final] == pytest.approx(expected, abs=1e-4)


def test_a_generation_displays_in_a_notebook_and_saves_its_page(tmp_path):
    found = LENS.generate("<script>alert(1)</script>", text="東京 🙂")
    assert "<script>alert" not in found._repr_html_() and "\ufffd" not in found._repr_html_()
    assert found.save(tmp_path).exists() and (tmp_path / "token_layers.pdf").exists()

"""Answers with a context, against eager attention's weights and the model's own logits."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version

from reslens import Lens
from reslens.core.option_parsing import parse_options
from reslens.storage.records import matrix_of
from reslens.tasks.data.example import Example
from reslens.tasks.lens.engine import Engine
from reslens.tasks.prompts.sharding import make_shards
from reslens.workflows.job.job_data import given_data
from tests.tiny import FAMILIES, WINDOW, tiny_model, tiny_tokenizer
from tests.twin import layer_logits

TOKENIZER = tiny_tokenizer()
CLOUD = "every cloud has a silver lining. a stitch in time saves nine"
ROWS = [
    (CLOUD, "what is it?", "The cat sat. A dog jumps over the river!"),
    (CLOUD, "what is it?", "A silver lining."),
    (CLOUD + " in the long run of things", "where?", "Great minds think alike. Fools differ."),
    ("the cat", "the cat?", "the dog"),
]


def ids(text):
    return TOKENIZER(text, add_special_tokens=False)["input_ids"]


def job_of(model, rows=ROWS, spans=None, work_memory=None, **options):
    examples = [
        Example(example_id=0, context=context, prompt=prompt, response=response, spans=spans)
        for context, prompt, response in rows
    ]
    executor = Lens(model, TOKENIZER, work_memory=work_memory)._executor
    chosen = parse_options(context_column="context", unlabelled=True, **options)
    data = replace(given_data(examples), columns={"context": "context"})
    return executor, executor.job("score", data, chosen)


def rows_of(model, rows=ROWS, warn=pytest.fail, **options):
    executor, job = job_of(model, rows, **options)
    return executor.collect(job, warn)


def of_example(table, example_id):
    return [row for row in table.to_pylist() if row["example_id"] == example_id]


@torch.no_grad()
def assert_shares_match(model, rows, stored):
    """`stored` has the rows of `model`, which from here on attends eagerly."""
    model.set_attn_implementation("eager")
    shares = matrix_of(stored.sentence_attention["shares"])
    example_ids = np.array(stored.sentence_attention["example_id"])
    for example_id, (context, prompt, _) in enumerate(rows):
        before = [0, *ids(f"{context}\n\n{prompt}")]
        answer = [row["token_id"] for row in of_example(stored.tokens, example_id)]
        weights = model(torch.tensor([before + answer]), output_attentions=True).attentions
        on_context = torch.cat(weights, 1)[0, :, len(before) :, 1 : 1 + len(ids(context))].sum(2)
        lengths = [row["n_tokens"] for row in of_example(stored.sentences, example_id)]
        expected = [part.mean(1) for part in on_context.split(lengths, 1)]
        np.testing.assert_allclose(shares[example_ids == example_id], expected, atol=1e-3)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "mamba"])
def test_attention_on_the_context_is_that_of_eager_weights(family):
    assert len(ids(CLOUD + " what is it? The cat sat.")) > WINDOW
    stored = rows_of(tiny_model(family), lens_layers="final")
    eager = tiny_model(family, attn_implementation="eager")
    if family == "falcon" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("this transformers gives Falcon other logits under eager attention")
    assert_shares_match(eager, ROWS, stored)


def test_attention_is_the_same_in_small_packs_and_over_many_contexts():
    model = tiny_model("llama")
    rows = [("the cat sat on " * count + "it", "who?", "A cat. No dog.") for count in range(1, 12)]
    executor, job = job_of(model, rows)
    executor.replica.engine.work_memory = 2**16
    assert executor.replica.engine.sizes.pack_tokens < 12
    assert_shares_match(model, rows, executor.collect(job, pytest.fail))


def test_a_context_longer_than_the_first_check_is_packed_and_read_once(monkeypatch):
    for module in ("forward.packing_check", "lens.engine"):
        monkeypatch.setattr(f"reslens.tasks.{module}.LONGEST_PACKED", 16)
    model, n_tokens = tiny_model("llama"), []
    executor, job = job_of(model, ROWS[:2])
    assert executor.replica.engine.longest_packed == 16
    executor.collect(job, pytest.fail)
    with model.model.layers[0].register_forward_hook(
        lambda _, inputs, output: n_tokens.append(inputs[0].shape[1])
    ):
        stored = executor.collect(job, pytest.fail)
    assert executor.replica.engine.paths == {"packed"}
    questions_and_answers = len(ids("\n\nwhat is it?")) + 1 + len(stored.tokens)
    assert sum(n_tokens) <= len(ids(CLOUD)) + 2 * questions_and_answers
    assert_shares_match(model, ROWS[:2], stored)

    with torch.inference_mode():  # a window shows only beyond the first check
        windowed = Engine(tiny_model("mistral"))
        assert windowed.longest_packed == 16 and not windowed._packs(WINDOW + 1)


def test_a_model_without_attention_says_so_and_gets_the_rest():
    warnings = []
    stored = rows_of(tiny_model("mamba"), ROWS[1:2], warn=warnings.append)
    assert "attention cannot be read" in warnings[0] and len(stored.sentence_attention) == 0
    assert stored.tokens["context_kl"].null_count == 0 and len(stored.sentences) == 1


@pytest.mark.parametrize("is_written", [False, True])
def test_tokens_are_compared_with_the_same_answer_without_its_context(is_written):
    model = tiny_model("llama")
    rows = [(*row[:2], None) for row in ROWS] if is_written else ROWS
    stored = rows_of(model, rows, max_new_tokens=6 if is_written else None)
    for example_id, (context, prompt, _) in enumerate(rows):
        tokens = of_example(stored.tokens, example_id)
        answer = [row["token_id"] for row in tokens]
        informed, bare = (
            layer_logits(model, [0, *ids(text), *answer[:-1]])[0][-1, -len(answer) :]
            for text in (f"{context}\n\n{prompt}", prompt)
        )
        log_p, log_q, places = informed.log_softmax(1), bare.log_softmax(1), range(len(answer))
        expected = {
            "cross_entropy": -log_p[places, answer],
            "cross_entropy_without_context": -log_q[places, answer],
            "context_kl": (log_p.exp() * (log_p - log_q)).sum(1),
        }
        for name, values in expected.items():
            np.testing.assert_allclose([row[name] for row in tokens], values, atol=1e-3)
    assert_shares_match(model, rows, stored)


def test_the_final_lens_stores_the_last_layers_numbers_alone():
    model = tiny_model("gpt2")
    every, final = rows_of(model), rows_of(model, lens_layers="final")
    last = [row for row in every.layers.to_pylist() if row["layer"] == 3]
    for row, expected in zip(final.layers.to_pylist(), last, strict=True):
        assert row == pytest.approx(expected | {"step_size": None, "step_angle": None}, abs=1e-4)


def test_a_template_places_the_context():
    _, job = job_of(tiny_model(), ROWS[3:], template="Q: {prompt}\nText:\n{context}\nA:")
    (encoded,) = make_shards(job.data.table, job.encoder, 100).shards[0].examples()
    assert TOKENIZER.decode(encoded.prompt_ids[slice(*encoded.context_bounds)]) == "the cat"
    assert TOKENIZER.decode(encoded.bare_prompt_ids) == "<s>Q: the cat?\nText:\n\nA:"


def test_answers_to_one_context_share_a_shard_and_one_that_does_not_fit_is_skipped():
    _, job = job_of(tiny_model(), [*ROWS, ("the cat " * 600, "who?", "A cat.")])
    sharded = make_shards(job.data.table, job.encoder, 30)
    assert any({0, 1} <= set(shard.example_ids) for shard in sharded.shards)
    assert len(sharded.shards) > 1
    (reason,) = sharded.skipped["reason"].to_pylist()
    assert reason.startswith("past the model's context length of 512: context, prompt and")


@pytest.mark.parametrize("thought", ["", "<think>hm</think> "])
def test_a_span_marks_the_sentences_that_it_touches(thought):
    answer = "Ünï 猫 sat. A silver lining. It saves nine."
    start = len(thought) + answer.index("lining")
    stored = rows_of(tiny_model(), [(CLOUD, "who?", thought + answer)], spans=[[start, start + 7]])
    sentences = stored.sentences.to_pylist()
    assert [(row["text"], row["correct"]) for row in sentences] == [
        ("Ünï 猫 sat.", True),
        ("A silver lining.", False),
        ("It saves nine.", True),
    ]
    assert sentences[1]["evidence"] in CLOUD and "silver lining" in sentences[1]["evidence"]
    ((start, end),) = json.loads(stored.predictions["spans"][0].as_py())
    assert answer[start:end] == "lining."
    parts = [answer[row["start_char"] : row["end_char"]] for row in stored.tokens.to_pylist()]
    assert "".join(parts) == answer


def test_a_sentences_state_is_the_mean_over_its_tokens_also_without_a_context():
    model, (_, prompt, response) = tiny_model(), ROWS[0]
    stored = rows_of(model, [(None, prompt, response)], probe_layers="1,3")
    before = [0, *ids(prompt)]
    vectors = layer_logits(model, before + ids(" " + response))[1][[1, 3], len(before) :]
    by_sentence = vectors.split(stored.sentences["n_tokens"].to_pylist(), 1)
    expected = torch.cat([part.mean(1) for part in by_sentence])
    np.testing.assert_allclose(matrix_of(stored.sentence_states["state"]), expected, atol=5e-3)


@torch.no_grad()
def test_each_sentence_is_put_to_the_entailment_model_with_its_part_of_the_context(classifier):
    rows = [("The cat sat. A dog ran.", "tell me", "The dog ran. The cat sat on it.")]
    stored = rows_of(tiny_model("llama"), rows, entailment_model=str(classifier.folder))

    def doubt(premise, claim):
        logits = classifier.model(
            **classifier.tokenizer(premise, claim, return_tensors="pt")
        ).logits
        return 1 - logits.softmax(1)[0, 0].item()

    # Neither closest part settles it, so the whole context is read too. The likelier one decides.
    closest = {"The dog ran.": "A dog ran.", "The cat sat on it.": "The cat sat."}
    expected = [
        min(doubt(part, claim), doubt(rows[0][0], claim)) for claim, part in closest.items()
    ]
    assert stored.sentences["non_entailment"].to_pylist() == pytest.approx(expected, abs=1e-5)


def test_with_an_entailment_model_a_context_may_be_longer_than_the_model_reads(classifier):
    context = "The dog ran. " * 300 + "The cat sat. " + "A fox jumps. " * 300
    rows, model = [(context, "who?", "The cat sat on it.")], tiny_model("llama")
    assert "past the model's context length" in rows_of(model, rows).skipped["reason"][0].as_py()
    stored = rows_of(model, rows, lambda _: None, entailment_model=str(classifier.folder))
    assert stored.predictions["context"].to_pylist() == [context]
    assert stored.sentences["evidence_start_char"].to_pylist() == [context.index("The cat")]


def test_a_stray_end_of_a_thought_hides_no_sentence():
    stored = rows_of(tiny_model(), [(CLOUD, "who?", "A dog ran.</think> The cat sat.")])
    assert stored.predictions["emitted"].to_pylist() == ["A dog ran.</think> The cat sat."]

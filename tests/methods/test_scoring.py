"""A replica's rows, on tiny models."""

import math

import pytest
import torch

from reslens import InputError, Lens
from reslens.storage.records import LAYERS
from reslens.tasks.data.example import Example
from reslens.tasks.forward.sizes import MEGABYTE
from reslens.tasks.grading.stage import grade_shard
from reslens.tasks.passes.samples import Samples
from reslens.tasks.prompts.encoded import Encoded
from reslens.tasks.prompts.encoding import PromptEncoder
from reslens.tasks.prompts.sharding import Shard, make_shards
from reslens.tasks.prompts.token_text import TokenText
from reslens.tasks.replica.replica import Replica
from reslens.workflows.job.job_data import given_data
from tests.here import examples, method
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer
from tests.twin import assert_layers_match, greedy, layer_logits, measures, twin_trace

TOKENIZER = tiny_tokenizer()
MODEL = tiny_model("llama")
REPLICA = Replica(MODEL, TOKENIZER)
PROMPTS = ["the cat", "the dog sat", "a stitch in time", "zq"]


def shards_of(prompts, answers=None, size=math.inf, **options):
    answers = answers or [["x"]] * len(prompts)
    rows = [
        {"prompt": p, "answers": accepted} for p, accepted in zip(prompts, answers, strict=True)
    ]
    encoder = PromptEncoder(TOKENIZER, method(**options), 512, VOCABULARY)
    return make_shards(given_data(examples(rows)).table, encoder, size).shards


def scored(replica, shard, **options):
    """Read and then graded, as in a run."""
    chosen = method(**options)
    passes = [Samples(chosen, None)] if options.get("samples") else []
    return grade_shard(replica.score(shard, chosen, passes), chosen.rules, keep_labels=False).rows


def by_example(table):
    return table.sort_by("example_id")


def test_an_answer_is_correct_only_if_greedy_decoding_spells_all_of_it():
    context = [0, *TOKENIZER.encode("the cat")]
    said = greedy(MODEL, context, 3)
    other = [(token + 1) % VOCABULARY for token in said]
    cases = [[said], [said[:1]], [[*said[:2], other[2]]], [[other[0], *said[1:]]], [other, said]]
    encoded = []
    for at, ids in enumerate(cases):
        example = Example(example_id=at, prompt="", answers=[f"a{n}" for n in range(len(ids))])
        encoded.append(Encoded(example, tuple(context), ids, range(len(ids))))
    found = scored(REPLICA, Shard.of(encoded))
    assert found.predictions["correct"].to_pylist() == [True, True, False, False, True]
    assert found.predictions["expected"].to_pylist() == ["a0", "a0", "a0", "a0", "a1"]
    logits, vectors = (t[:, -1] for t in layer_logits(MODEL, context))
    firsts = [said[0], said[0], said[0], other[0], said[0]]
    assert_layers_match(found.layers, [measures(logits, vectors, None, t) for t in firsts])


def test_a_preamble_runs_once_for_all_shards():
    model = tiny_model()
    replica, tokens = Replica(model, TOKENIZER), []
    prompts = ["zq xv " * 40 + prompt for prompt in PROMPTS]
    shards = shards_of(prompts, [["the"]] * 4, size=1)
    with model.transformer.wte.register_forward_hook(lambda _, a, o: tokens.append(a[0].numel())):
        layers = [scored(replica, shard).layers for shard in shards]
    assert len(shards) == 4 and shards[0].preamble > 200
    assert sum(tokens) < shards[0].preamble + 30
    for shard, found in zip(shards, layers, strict=True):
        assert_layers_match(found, twin_trace(model, [shard.examples()[0].prompt_ids]))


def test_out_of_memory_halves_the_batch_and_loses_nothing():
    model = tiny_model("bloom")
    replica, prompts = Replica(model, TOKENIZER), [f"{n} " + "zq " * 20 for n in range(40)]
    (shard,) = shards_of([*prompts, "zq " * 150])
    expected = by_example(scored(replica, shard).predictions)

    def allocate(_, args):
        if args[0].numel() > 300:
            torch.empty(2**50)  # a real failure of the allocator

    model.transformer.word_embeddings.register_forward_pre_hook(allocate)
    assert len(scored(replica, shard.without({40})).predictions) == 40
    assert replica.engine.work_memory < 8 * MEGABYTE
    rows = scored(replica, shard)
    found = by_example(rows.predictions)["cross_entropy"].to_pylist()
    assert found == pytest.approx(expected["cross_entropy"].to_pylist()[:40], abs=1e-4)
    assert [(r["example_id"], "memory" in r["reason"]) for r in rows.skipped.to_pylist()] == [
        (40, True)
    ]


@pytest.mark.parametrize("match", ["exact", "text"])
def test_an_overflow_is_skipped_and_spoils_no_other_prompt(match):
    model = tiny_model("llama").half()
    replica = Replica(model, TOKENIZER)
    with torch.no_grad():
        model.model.embed_tokens.weight[TOKENIZER.encode("~")[0]] = 1e6
    options = {"match": match, "max_new_tokens": 2}
    (shard,) = shards_of(["the ~ cat", *PROMPTS], **options)
    rows = scored(replica, shard, **options)
    assert sorted(rows.predictions["example_id"].to_pylist()) == [1, 2, 3, 4]
    assert all(math.isfinite(value) for value in rows.layers["cross_entropy"].to_pylist())
    assert "--dtype bfloat16" in rows.skipped["reason"][0].as_py()


def test_a_model_that_always_overflows_is_refused_naming_the_option():
    model = tiny_model().half()
    with torch.no_grad():
        model.transformer.h[0].mlp.c_proj.weight *= 1e5
    with pytest.raises(InputError, match="--dtype"):
        Lens(model, TOKENIZER)


def test_bfloat16_is_packed_and_close_to_float32():
    half = Lens(tiny_model("llama").bfloat16(), TOKENIZER)
    found, exact = (lens.trace(PROMPTS)["entropy"] for lens in (half, Lens(MODEL, TOKENIZER)))
    assert found.to_pylist() == pytest.approx(exact.to_pylist(), abs=0.05)
    assert half._executor.replica.engine.paths == {"packed"}


def test_trace_warns_of_what_it_leaves_out_and_has_the_views_columns():
    with pytest.warns(UserWarning, match="2 of the prompts.*1: the prompt is empty; 2: past the"):
        found = Lens(MODEL, TOKENIZER).trace(["the cat", "", "zq " * 400, "the dog"])
    assert found.schema == LAYERS
    assert found["example_id"].to_pylist() == [0] * 4 + [3] * 4
    assert found["expected_cross_entropy"].null_count == 8
    assert len(Lens(MODEL, TOKENIZER).trace([])) == 0


def test_a_callers_model_is_read_without_dropout_and_left_as_it_was():
    model = tiny_model().train()
    found = Lens(model, TOKENIZER).trace("the cat")
    assert all(module.training for module in model.modules())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert_layers_match(found, twin_trace(model.eval(), [[0, *TOKENIZER.encode("the cat")]]))


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_characters_that_span_tokens_are_never_replaced(kind):
    tokenizer = tiny_tokenizer(kind)
    ids = tokenizer.encode("a 東京 🙂 the")[len(tokenizer.encode("a")) :]
    text = TokenText(tokenizer)
    pieces = text.pieces(ids)
    assert "".join(pieces) == " 東京 🙂 the" and "" in pieces
    assert r"\xe6" in [text(token).strip() for token in ids]

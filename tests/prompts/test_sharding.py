from hypothesis import given
from hypothesis import strategies as st

from reslens.tasks.data.example import Example, examples_table
from reslens.tasks.forward.prefix_tree import PrefixTree
from reslens.tasks.prompts.encoding import PromptEncoder
from reslens.tasks.prompts.sharding import Sharded, make_shards
from tests.here import method
from tests.tiny import VOCABULARY, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ENCODER = PromptEncoder(TOKENIZER, method(), 512, VOCABULARY)
phrases = st.lists(st.sampled_from(["the", "cat", "dog", "zq"]), max_size=5).map(" ".join)


@given(st.lists(phrases, min_size=1, max_size=30), st.integers(1, 60), st.sets(st.integers(0, 29)))
def test_every_example_is_in_one_shard_or_skipped_with_its_own_tokens(prompts, size, done):
    table = examples_table(
        Example(example_id=n, prompt=p, answers=["x"]) for n, p in enumerate(prompts)
    )
    parts = [make_shards(part, ENCODER, size) for part in (table[:7], table[7:])]
    sharded = Sharded.join(parts).without(done)
    examples = [example for shard in sharded.shards for example in shard.examples()]
    ids = [e.example.example_id for e in examples] + sharded.skipped["example_id"].to_pylist()
    assert sorted(ids) == sorted(set(range(len(prompts))) - done)
    assert all(list(e.prompt_ids) == [0, *TOKENIZER.encode(e.example.prompt)] for e in examples)
    for shard in sharded.shards:
        contexts = [example.prompt_ids for example in shard.examples()]
        assert contexts == sorted(contexts)
        assert all(len(c) > shard.preamble for c in contexts)
        assert {c[: shard.preamble] for c in contexts} == {examples[0].prompt_ids[: shard.preamble]}


@given(st.sets(st.lists(st.integers(0, 2), min_size=1, max_size=5).map(tuple), min_size=1))
def test_the_tree_has_each_prefix_once_and_knows_its_ancestors(sequences):
    sequences = sorted(sequences)
    tree = PrefixTree.of(sequences)
    assert len(tree) == len({s[:n] for s in sequences for n in range(1, len(s) + 1)})
    for sequence, leaf in zip(sequences, tree.leaves, strict=True):
        path = [node for node in range(leaf + 1) if leaf < tree.ends[node]]
        assert tuple(tree.tokens[path]) == sequence
        assert list(tree.depths[path]) == list(range(len(sequence)))
        assert tree.last_nodes(sequences.index(sequence), len(sequence)) == path

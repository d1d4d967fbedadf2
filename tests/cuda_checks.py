"""Every check of a GPU: `reslens check`, and then these tests against the slow twin.

python -m tests.cuda_checks [--dtype T]

It needs only torch, transformers, numpy and pyarrow, and no network, so it uses unittest and stays
below `Lens`. Without a GPU it runs on the CPU, and says so.
"""

import sys
import tempfile
import unittest
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import torch

from reslens.tasks.lens.engine import default_work_memory
from reslens.tasks.lens.parts import attribute_logits
from reslens.tasks.methods.reader import Decoding, Request
from reslens.tasks.models.loading import load_model
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.prompts.reply_form import ReplyForm
from reslens.tasks.replica.model_reader import Equipment, ModelReader
from reslens.tasks.replica.replica import Replica
from reslens.workflows import check
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.twin import assert_layers_match, greedy, twin_trace

N_GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
DEVICE = "cuda" if N_GPUS else "cpu"
TOKENIZER = tiny_tokenizer()
IDS = [
    (0, *TOKENIZER.encode(text)) for text in ("the cat", "the dog sat", "a stitch in time", "zq")
]
REQUESTS = [Request(number, ids) for number, ids in enumerate(IDS)]

needs_a_gpu = unittest.skipUnless(N_GPUS, "needs a GPU")
needs_two_gpus = unittest.skipUnless(N_GPUS > 1, "needs two GPUs")


def need_accelerate():
    try:
        import accelerate  # noqa: F401
    except ModuleNotFoundError:
        raise unittest.SkipTest("needs accelerate") from None


@contextmanager
def reading(model):
    replica = Replica(model, TOKENIZER)
    with replica.evaluating():
        yield ModelReader(Equipment(replica.engine, replica.text, end_tokens=set()))


def layers_of(reader, names):
    """The columns of `layers`, in which layer 0 has no step."""
    traces = [prediction.trace for prediction in reader.predict(REQUESTS)]
    rows = traces[0].reading.take([trace.rows[0] for trace in traces])
    columns = {name: getattr(rows, name).double().numpy() for name in names}
    for name in {"step_size", "step_angle"} & columns.keys():
        columns[name][:, 0] = np.nan
    return pa.table({name: values.flatten() for name, values in columns.items()})


def replies_of(reader, requests=REQUESTS, **sampling):
    written = reader.write(requests, Decoding(6, one_line=False, form=ReplyForm(), **sampling))
    return [list(one.reply.token_ids) for one in written]


def twin_of(family):
    """What the tiny model's layers and replies are on the CPU, by the plainest way."""
    model = tiny_model(family)
    return twin_trace(model, IDS), [greedy(model, ids, 6) for ids in IDS]


class DeviceChecks(unittest.TestCase):
    def assert_reads_as(self, model, twin):
        layers, replies = twin
        with reading(model) as reader:
            assert_layers_match(layers_of(reader, layers[0]), layers)
            self.assertEqual(replies_of(reader), replies)

    def test_layers_and_replies_equal_the_slow_twin(self):
        for family in ("gpt2", "llama", "bloom", "mistral"):
            with self.subTest(family):
                self.assert_reads_as(tiny_model(family).to(DEVICE), twin_of(family))

    def test_a_seed_gives_the_same_text_in_any_batch(self):
        with reading(tiny_model().to(DEVICE)) as reader:
            together = replies_of(reader, temperature=1, seed=1)
            self.assertEqual(
                replies_of(reader, REQUESTS[2:3], temperature=1, seed=1), together[2:3]
            )
            self.assertNotEqual(replies_of(reader, temperature=1, seed=2), together)

    def test_bfloat16_is_near_float32(self):
        expected = np.concatenate([twin["entropy"] for twin in twin_trace(tiny_model(), IDS)])
        with reading(tiny_model().to(DEVICE, torch.bfloat16)) as reader:
            np.testing.assert_allclose(
                layers_of(reader, ["entropy"])["entropy"], expected, atol=0.1
            )

    def test_the_parts_of_a_logit_sum_to_the_models_own(self):
        model, words = tiny_model("llama"), [5, 77]
        expected = model(torch.tensor([IDS[2]])).logits[0, :, words].detach()
        replica = Replica(model.to(DEVICE), TOKENIZER)
        with replica.evaluating():
            parts = attribute_logits(replica.engine.stack, replica.engine.readout, IDS[2], words)
        np.testing.assert_allclose(parts.logit.total, expected, atol=1e-3)

    def test_torchs_default_device_changes_nothing(self):
        """Without a GPU, `meta` stands in: whatever lands there has no values."""
        model, twin = tiny_model("llama").to(DEVICE), twin_of("llama")
        with torch.device("cuda" if N_GPUS else "meta"):
            self.assert_reads_as(model, twin)

    @needs_a_gpu
    def test_what_torch_keeps_from_freed_tensors_counts_as_free(self):
        weights = [torch.ones(1, device="cuda")]
        self.addCleanup(torch.cuda.empty_cache)
        before = default_work_memory(weights)
        torch.empty(before, dtype=torch.uint8, device="cuda")
        self.assertGreater(default_work_memory(weights), 0.9 * before)

    def test_offloaded_blocks_equal_the_slow_twin(self):
        need_accelerate()
        with tempfile.TemporaryDirectory() as folder:
            model = load_model(locate_model(save_tiny(folder, "llama")), "float32", DEVICE, 170_000)
        self.assertTrue(model.model.layers[-1].mlp.up_proj.weight.isnan().all())
        self.assert_reads_as(model, twin_of("llama"))

    @needs_two_gpus
    def test_blocks_spread_over_two_gpus_equal_the_slow_twin(self):
        need_accelerate()
        places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
        places |= {"model.layers.1": 1, "model.layers.2": 1, "model.norm": 1}
        model = tiny_model("llama")
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            for head in (0, 1):
                spread = type(model).from_pretrained(folder, device_map=places | {"lm_head": head})
                self.assert_reads_as(spread, twin_of("llama"))


def run_tests():
    tests = unittest.defaultTestLoader.loadTestsFromTestCase(DeviceChecks)
    return unittest.TextTestRunner(sys.stdout, verbosity=2).run(tests)


def main():
    is_right = check.main() == 0
    is_right = run_tests().wasSuccessful() and is_right
    where = torch.cuda.get_device_name() if N_GPUS else "the CPU, as torch finds no GPU"
    print(f"\n{'all checks pass' if is_right else 'CHECKS FAIL'} on {where}")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())

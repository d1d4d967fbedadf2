"""The unpadded DeBERTa against transformers' own."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from reslens.tasks.models.deberta import UnpaddedDeberta, is_deberta_v3

V3 = {"relative_attention": True, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]}
V3 |= {"position_buckets": 8, "position_biased_input": False, "norm_rel_ebd": "layer_norm"}
SIZES = {"hidden_size": 16, "pooler_hidden_size": 16, "intermediate_size": 24, "vocab_size": 50}
SIZES |= {"num_attention_heads": 2, "num_hidden_layers": 3, "max_position_embeddings": 32}


def config(**changes):
    return AutoConfig.for_model("deberta-v2", initializer_range=0.5, **V3 | SIZES | changes)


@torch.no_grad()
def test_sequences_of_any_lengths_together_get_what_each_gets_alone():
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config(num_labels=3)).eval()
    sequences = [torch.randint(1, 50, (length,)) for length in (7, 1, 32, 2, 19)]
    alone = [model(one[None], output_hidden_states=True) for one in sequences]
    unpadded, token_ids = UnpaddedDeberta(model), [one.tolist() for one in sequences]
    logits = torch.cat([one.logits for one in alone])
    torch.testing.assert_close(unpadded.logits(token_ids), logits, atol=1e-4, rtol=0)
    means = torch.cat([one.hidden_states[2].mean(1) for one in alone])
    torch.testing.assert_close(unpadded.mean_states(token_ids, 2), means, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "change", [{"conv_kernel_size": 3}, {"share_att_key": False}, {"pos_att_type": ["c2p"]}]
)
def test_another_layout_is_left_to_transformers(change):
    assert is_deberta_v3(config()) and not is_deberta_v3(config(**change))

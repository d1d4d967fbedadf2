from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.tiny import VOCABULARY, tiny_tokenizer


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A tiny entailment model, saved in half precision as many real ones are."""
    folder, labels = tmp_path_factory.mktemp("entailment"), {0: "ENTAILMENT", 1: "other"}
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model("bert", vocab_size=VOCABULARY, id2label=labels, **sizes)
    config.num_hidden_layers, config.initializer_range = 1, 1.0
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    tokenizer = tiny_tokenizer(pad_token="</s>")
    model.half().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return SimpleNamespace(folder=folder, model=model.float(), tokenizer=tokenizer)

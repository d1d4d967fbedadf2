"""Tokenizers for any chat template, and one tiny model that reads them all."""

from functools import cache

import torch

from reslens import Lens
from reslens.tasks.prompts.chat.chat_template import TAG
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer

_WORDS = ["Yes", "Nope"]


def tokenizer_for(template, response_template=None):
    """As in a real vocabulary, each tag of the template is one token."""
    tokenizer = tiny_tokenizer(chat_template=template)
    tokenizer.add_tokens(_WORDS)
    tags = [tag for tag in TAG.findall(template) if tag.startswith("<") and tag.isprintable()]
    tokenizer.add_tokens(sorted(set(tags)))
    if response_template:
        tokenizer.response_template = response_template
    return tokenizer


@cache
def two_word_model():
    """It writes only _WORDS, whose text has the same tokens again. Its scores need all context."""
    model = tiny_model("llama", vocab_size=VOCABULARY + 100, max_position_embeddings=2048)
    with torch.no_grad():
        direction = model.lm_head.weight[VOCABULARY].clone()
        model.lm_head.weight.zero_()
        model.lm_head.weight[VOCABULARY] = direction
        model.lm_head.weight[VOCABULARY + 1] = -direction
    return model


def lens_for(template, response_template=None):
    return Lens(two_word_model(), tokenizer_for(template, response_template))

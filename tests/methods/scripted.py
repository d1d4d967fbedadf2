"""Tiny chat models, and models that say what a test wants them to."""

import torch

from reslens import Lens
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer

# As today's templates do, it trims each turn and ends it with a token that is not the model's end.
CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{{ m.content | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
)
ALWAYS_THINKS = CHAT.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")


def chat_tokenizer(template=CHAT, kind="bytes"):
    tokenizer = tiny_tokenizer(kind, chat_template=template)
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    return tokenizer


def chat_model(family="llama"):
    return tiny_model(family, vocab_size=VOCABULARY + 1)


def reciting(text, tokenizer, after):
    """A Lens on a GPT-2 that says `text` after any prompt of `after` tokens."""
    sizes = {"hidden_size": 128, "vocab_size": VOCABULARY + 1, "num_hidden_layers": 1}
    model = tiny_model(tie_word_embeddings=False, **sizes)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.ln_f.weight += 1
        model.transformer.wpe.weight += 0.01 * torch.randn(512, 128)
        for at, token in enumerate(tokenizer.encode(text)):
            model.transformer.wpe.weight[after - 1 + at, at] = model.lm_head.weight[token, at] = 1
    return Lens(model, tokenizer)


@torch.no_grad()
def surprise(model, context, tokens):
    """-log p of `tokens` after `context`, in the plainest way."""
    logits = model(torch.tensor([[*context, *tokens]])).logits[0, len(context) - 1 : -1]
    return -logits.double().log_softmax(1)[range(len(tokens)), list(tokens)].sum().item()

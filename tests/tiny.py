"""Tiny random models and tokenizers, built offline."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

VOCABULARY = 400
WINDOW = 24
_CORPUS = [
    "the quick brown fox jumps over the lazy dog and the cat sat on the mat",
    "great minds think alike but fools seldom differ in the long run of things",
    "every cloud has a silver lining, and a stitch in time saves nine.\n\nQuestion: what is it?",
    "the capital of the country is a city by the river where people live and work",
] * 3
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_GPT2 = {"max_position_embeddings": 512}
_LLAMA = _GPT2 | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}

FAMILIES = {
    "gpt2": _GPT2,
    "gpt_neox": _GPT2 | {"intermediate_size": 48},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": WINDOW},
    "qwen3": _LLAMA,
    "gemma2": _LLAMA | {"sliding_window": WINDOW, "final_logit_softcapping": 2.0},
    "gemma3_text": _LLAMA | {"sliding_window": WINDOW, "layer_types": _ALTERNATING},
    "phi": _GPT2 | {"intermediate_size": 48},
    "opt": _GPT2 | {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "bloom": {},
    "mixtral": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_neo": _GPT2
    | {"attention_types": [[["global", "local", "local"], 1]], "window_size": WINDOW},
    "cohere": _LLAMA | {"logit_scale": 0.3},
    "granite": _LLAMA | {"logits_scaling": 4.0},
    "falcon": _GPT2 | {"alibi": True},
    "mamba": {"state_size": 4},
}


def tiny_model(family="gpt2", seed=0, **changes):
    """Weights are large and norms and biases uneven, so that a mistake changes the numbers."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | changes)
    return _shaken(AutoModelForCausalLM.from_config(config))


def tiny_image_model(family):
    """A model for text and images. Its vision tower is as deep as its decoder, and heavier."""
    torch.manual_seed(0)
    text, vision = _COMMON | _LLAMA, {"hidden_size": 32, "intermediate_size": 256, "patch_size": 4}
    if family == "mistral3":
        text |= {"model_type": "mistral", "sliding_window": None}
        vision |= {"num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 8}
    else:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        text |= {"rope_parameters": rope}
        if family == "qwen3_5":
            rope["partial_rotary_factor"] = 1.0
            text |= _LINEAR_ATTENTION
        vision |= {"depth": 3, "num_heads": 4, "out_hidden_size": 32}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    return _shaken(AutoModelForImageTextToText.from_config(config))


def _shaken(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def tiny_tokenizer(kind="bytes", **options):
    """Byte-level like GPT-2's, or with SentencePiece's marked spaces and byte fallback."""
    specials = ["<s>", "</s>"]
    if kind == "bytes":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend = Tokenizer(models.BPE(byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        specials += [f"<0x{byte:02X}>" for byte in range(256)]
        alphabet = []
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=specials,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(_CORPUS, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", **options
    )


def save_tiny(folder, family="gpt2", seed=0, **changes):
    tiny_model(family, seed, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder

"""What a model's configuration says before any weights load."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from reslens.tasks.models.blocks import UnsupportedModelError

_LENGTH_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions")


def refuse_other_kinds(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        kind = "an encoder-decoder"
    elif config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    ):
        kind = "an encoder"
    else:
        return
    raise UnsupportedModelError(
        f"it is {kind} ({config.model_type}), and reslens reads decoder-only language models"
    )


def context_length(config: Any) -> int | None:
    """The longest sequence whose numbers do not depend on what it is batched with."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Beyond this the model changes its frequencies for every row of the batch.
        return int(rope.get("original_max_position_embeddings") or config.max_position_embeddings)
    lengths = (getattr(config, name, None) for name in _LENGTH_NAMES)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)

"""DeBERTa's classifier without padding, at about twice the speed of transformers' own.

Its attention adds two terms that depend on the distance between tokens. transformers projects the
distances again in every call, and gathers each term for each pair of tokens. Here they are
projected once, and a term is a strided view of one product. The tests compare the two.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from reslens.tasks.models.products import FastProducts


def is_deberta_v3(config: Any) -> bool:
    """Whether it has the layout that `UnpaddedDeberta` computes."""
    return bool(
        config.model_type == "deberta-v2"
        and config.relative_attention
        and getattr(config, "share_att_key", False)
        and getattr(config, "position_buckets", -1) > 0
        and sorted(config.pos_att_type or ()) == ["c2p", "p2c"]
        and not config.position_biased_input
        and not config.type_vocab_size
        and not getattr(config, "conv_kernel_size", 0)
    )


class UnpaddedDeberta:
    @torch.inference_mode()
    def __init__(self, model: Any) -> None:
        self._model = model
        self._encoder = model.deberta.encoder
        self._n_heads = model.config.num_attention_heads
        distances = self._encoder.get_rel_embedding()
        attentions = [layer.attention.self for layer in self._encoder.layer]
        # By layer, each (head, bucket, width).
        self._distance_keys = [self._by_head(one.key_proj(distances)) for one in attentions]
        self._distance_queries = [self._by_head(one.query_proj(distances)) for one in attentions]

    @torch.inference_mode()
    def logits(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """(sequence, label)"""
        first_states = self._states(sequences, len(self._encoder.layer))
        logits: Tensor = self._model.classifier(self._model.pooler(first_states[:, None]))
        return logits

    @torch.inference_mode()
    def mean_states(self, sequences: Sequence[Sequence[int]], layer: int) -> Tensor:
        """(sequence, width) after that many layers, which must be fewer than all."""
        states = self._states(sequences, layer).float().split(list(map(len, sequences)))
        return torch.stack([of_sequence.mean(0) for of_sequence in states])

    def _states(self, sequences: Sequence[Sequence[int]], n_layers: int) -> Tensor:
        """(token, width). Of the last layer, only each sequence's first token is computed."""
        lengths = [len(token_ids) for token_ids in sequences]
        device = self._model.device
        token_ids = torch.tensor([token for one in sequences for token in one], device=device)
        starts = torch.tensor([0, *lengths[:-1]], device=device).cumsum(0)
        buckets = self._buckets(max(lengths)).to(device)
        states: Tensor = self._model.deberta.embeddings(token_ids[:, None])[:, 0]
        for number, layer in enumerate(self._encoder.layer[:n_layers]):
            attention = layer.attention.self
            with FastProducts():
                projections = (attention.query_proj, attention.key_proj, attention.value_proj)
                projected = [self._by_head(one(states)).split(lengths, 1) for one in projections]
            distance_keys = self._distance_keys[number][:, buckets.flip(0)]
            distance_queries = self._distance_queries[number][:, buckets]
            mixed = torch.cat(
                [
                    _attend(queries, keys, values, distance_keys, distance_queries)
                    for queries, keys, values in zip(*projected, strict=True)
                ]
            )
            if layer is self._encoder.layer[-1]:
                mixed, states = mixed[starts], states[starts]
            with FastProducts():
                states = layer.attention.output(mixed, states)
                states = layer.output(layer.intermediate(states), states)
        return states

    def _buckets(self, length: int) -> Tensor:
        """Of each distance from a key to its query, from 1 - length to length - 1."""
        from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

        n_buckets, longest = self._encoder.position_buckets, self._encoder.max_relative_positions
        signed = make_log_bucket_position(torch.arange(1 - length, length), n_buckets, longest)
        buckets: Tensor = (signed.long() + n_buckets).clamp(0, 2 * n_buckets - 1)
        return buckets

    def _by_head(self, states: Tensor) -> Tensor:
        return states.reshape(len(states), self._n_heads, -1).transpose(
            0, 1
        )  # (head, token, width)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, distance_keys: Tensor, distance_queries: Tensor
) -> Tensor:
    """One sequence's attention, from (head, token, width) to (token, heads' widths)."""
    scale = (3 * queries.shape[-1]) ** -0.5
    bias = _by_distance(queries * scale, distance_keys)
    bias = bias + _by_distance(keys * scale, distance_queries).mT
    mixed = scaled_dot_product_attention(
        queries[None], keys[None], values[None], bias[None], scale=scale
    )
    return mixed[0].transpose(0, 1).flatten(1)


def _by_distance(tokens: Tensor, distances: Tensor) -> Tensor:
    """(head, i, j): token i times the row of `distances` that lies j - i after the middle one."""
    n_heads, length, _ = tokens.shape
    middle, n_distances = distances.shape[1] // 2, 2 * length - 1
    products = torch.bmm(tokens, distances[:, middle - length + 1 : middle + length].mT)
    strides = (length * n_distances, n_distances - 1, 1)
    return products.as_strided((n_heads, length, length), strides, length - 1)

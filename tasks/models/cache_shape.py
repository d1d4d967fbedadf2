"""What a model remembers of one text while it writes. Importing this loads no torch."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CacheShape:
    # For each layer that attends.
    token_bytes: tuple[int, ...]  # of one token's keys and values
    windows: tuple[int | None, ...]
    state_bytes: int = 0  # of all recurrent layers, at any length

    def row_bytes(self, length: int, spare: int = 0) -> int:
        """For a text of `length` tokens, with room in each layer for `spare` more."""
        total = self.state_bytes
        for token_bytes, window in zip(self.token_bytes, self.windows, strict=True):
            total += token_bytes * (min(length, window or length) + spare)
        return total

    @staticmethod
    def of_layers(layers: Iterable[Any]) -> "CacheShape":
        """From a cache that holds one token. Over several devices, the part on the fullest."""
        attending: dict[Any, list[tuple[int, int | None]]] = defaultdict(list)
        state_bytes: dict[Any, int] = defaultdict(int)
        for layer in layers:
            if getattr(layer, "keys", None) is not None:
                token_bytes = layer.keys.nbytes + layer.values.nbytes
                attending[layer.keys.device].append((token_bytes, _window(layer)))
            if hasattr(layer, "conv_states"):
                for state in (*layer.conv_states.values(), *layer.recurrent_states.values()):
                    if state is not None:
                        state_bytes[state.device] += state.nbytes
        fullest = max(attending.values(), key=len, default=[])
        return CacheShape(
            token_bytes=tuple(token_bytes for token_bytes, _ in fullest),
            windows=tuple(window for _, window in fullest),
            state_bytes=max(state_bytes.values(), default=0),
        )


def key_value_width(config: Any) -> int:
    """How many numbers one layer caches for a token, by the names that most models use."""
    config = config.get_text_config()
    n_heads = getattr(config, "num_attention_heads", None) or 1
    head_width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // n_heads
    return int(2 * (getattr(config, "num_key_value_heads", None) or n_heads) * head_width)


def attention_windows(config: Any) -> list[int | None]:
    """For each layer that caches keys and values: its window, if it has one."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    layers = DynamicCache(config=config).layers
    return [_window(layer) for layer in layers if isinstance(layer, DynamicLayer)]


def _window(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)

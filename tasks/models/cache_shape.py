"""What a model remembers of one text while it writes. Importing this loads no torch."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "moe", "mlp")  # of a config's layer types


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
                window = getattr(layer, "sliding_window", None)
                attending[layer.keys.device].append((token_bytes, window))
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
    config = _layer_config(config)
    n_heads = _number(config, "num_attention_heads") or 1
    head_width = _number(config, "head_dim") or _number(config, "hidden_size") // n_heads
    n_if_unsaid = 1 if getattr(config, "multi_query", False) else n_heads
    return 2 * (_number(config, "num_key_value_heads") or n_if_unsaid) * head_width


def attention_windows(config: Any, n_layers: int) -> list[int | None]:
    """For each layer that caches keys and values: its window, if it has one."""
    window = _number(_layer_config(config), "sliding_window") or None
    kinds = getattr(config.get_text_config(), "layer_types", None)
    if kinds is None:
        return [window] * n_layers
    return [window if "sliding" in kind else None for kind in kinds if kind not in _WITHOUT_KEYS]


def _layer_config(config: Any) -> Any:
    """Where layers differ, the first stands for all."""
    config = config.get_text_config()
    return config.per_layer_config[0] if config.is_heterogeneous else config


def _number(config: Any, name: str) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) else 0

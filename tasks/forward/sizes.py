"""How much work to take at once, from one budget of memory beyond the weights."""

from dataclasses import dataclass
from typing import NamedTuple

from reslens.tasks.models.cache_shape import CacheShape

MEGABYTE = 2**20
DEFAULT_WORK_MEMORY = 512 * MEGABYTE
GPU_WORK_SHARE = 2 / 3  # by default, of what a card has free once the weights are loaded
SPARE_COLUMNS = 32  # in a cache with slots, which is therefore copied once in this many steps
_BYTES_OF_A_LOGIT = 12  # with the scratch space that reducing it takes


class _Limits(NamedTuple):
    pack_tokens: int
    attention_block: int
    lens_rows: int  # positions times layers
    tile: int
    strip: int  # on a CPU, for each thread
    rows: int  # texts written at once


_CPU_LIMITS = _Limits(768, 64, 2048, 2**21, 2**18, 64)
_GPU_LIMITS = _Limits(8192, 128, 8192, 2**26, 2**26, 512)
# Each forward pass then reads the weights from disk, so memory alone should limit it.
_OFFLOADED_CPU_LIMITS = _CPU_LIMITS._replace(pack_tokens=4096, rows=512)


@dataclass(frozen=True)
class Sizes:
    pack_tokens: int  # in one forward pass
    attention_block: int  # tokens of a pack that attend together
    lens_positions: int  # read together, each at every layer
    tile: int  # logits from one product
    strip: int  # logits reduced at once
    unsplit_tokens: int  # in one forward pass that cannot be cut into packs
    cache_bytes: int = 0  # for the keys and values of the texts that are being written
    most_rows: int = 1

    def rows_at_once(self, shape: CacheShape, length: int) -> int:
        """How many texts of up to `length` tokens are written together."""
        in_memory = self.cache_bytes // max(1, shape.row_bytes(length, SPARE_COLUMNS))
        return max(1, min(in_memory, self.most_rows))

    def tile_width(self, rows: int) -> int:
        return max(128, self.tile // rows // 128 * 128)

    @staticmethod
    def within(
        memory: int,
        layers: int,
        width: int,
        vocabulary: int,
        threads: int | None,
        is_offloaded: bool = False,
        n_read: int | None = None,
    ) -> "Sizes":
        """Half of `memory` goes to the forward pass, and half to the lens.

        While the model writes, its cache takes all that those two leave.

        The upper limits are where speed stopped rising on a CPU. `threads` is None on a GPU,
        whose limits are reasoned and not measured. The lens reads `n_read` layers, or else all.
        """
        if threads is None:
            limits = _GPU_LIMITS
        else:
            limits = _OFFLOADED_CPU_LIMITS if is_offloaded else _CPU_LIMITS
            limits = limits._replace(strip=threads * limits.strip)
        residual_bytes = 4 * layers * width
        activation_bytes = 4 * 24 * width
        token_bytes = 2 * residual_bytes + activation_bytes  # with its vectors, or keys and values
        position_bytes = 8 * residual_bytes + 6 * vocabulary  # the final logits, in two dtypes
        tokens = max(1, memory // 2 // token_bytes)
        # Of the lens's half, three quarters hold its positions, and one its tile.
        n_inner = max(1, (n_read or layers) - 1)
        positions = min(3 * memory // 8 // position_bytes, limits.lens_rows // n_inner)
        tile = min(limits.tile, memory // 8 // _BYTES_OF_A_LOGIT)
        pack_tokens = min(tokens, limits.pack_tokens)
        lens_bytes = positions * position_bytes + tile * _BYTES_OF_A_LOGIT
        return Sizes(
            pack_tokens=pack_tokens,
            attention_block=limits.attention_block,
            lens_positions=max(1, positions),
            tile=tile,
            strip=min(limits.strip, tile),
            unsplit_tokens=tokens,
            cache_bytes=memory - lens_bytes - pack_tokens * activation_bytes,
            most_rows=limits.rows,
        )

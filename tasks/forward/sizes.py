"""How much work to take at once, from one budget of memory beyond the weights."""

from dataclasses import dataclass

MEGABYTE = 2**20
DEFAULT_WORK_MEMORY = 512 * MEGABYTE


@dataclass(frozen=True)
class Sizes:
    pack_tokens: int  # in one forward pass
    attention_block: int  # tokens of a pack that attend together
    lens_positions: int  # read together, each at every layer
    tile: int  # logits from one product
    strip: int  # logits reduced at once
    cached_tokens: int  # in the key-value cache of one batch that generates

    def tile_width(self, rows: int) -> int:
        return max(128, self.tile // rows // 128 * 128)

    @staticmethod
    def within(
        memory: int, layers: int, width: int, vocabulary: int, threads: int | None
    ) -> "Sizes":
        """Half of `memory` goes to the forward pass, and half to the lens.

        The upper limits are where speed stopped rising on a CPU. `threads` is None on a GPU,
        whose limits are reasoned and not measured.
        """
        if threads is None:
            pack, block, rows, tile, strip = 8192, 128, 8192, 2**26, 2**26
        else:
            pack, block, rows, tile, strip = 768, 64, 2048, 2**21, threads * 2**18
        residuals = 4 * layers * width
        per_token = 2 * residuals + 4 * 24 * width  # vectors or keys and values; activations
        per_position = 8 * residuals + 6 * vocabulary  # the final logits, in two dtypes
        positions = min(3 * memory // 8 // per_position, rows // max(1, layers - 1))
        tile = min(tile, memory // 8 // 12)
        return Sizes(
            pack_tokens=max(1, min(memory // 2 // per_token, pack)),
            attention_block=block,
            lens_positions=max(1, positions),
            tile=tile,
            strip=min(strip, tile),
            cached_tokens=max(1, memory // 2 // per_token),
        )

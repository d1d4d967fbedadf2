"""The lens as one Triton kernel: a tile's logits are made and summed in registers."""

import triton
import triton.language as tl


# Only the number of rows differs between calls, so every call runs the code that was tried.
@triton.jit(do_not_specialize=["rows"])
def sum_logits(
    features,  # (row, FEATURES), where a row is one of a position's DEPTH layers
    weight,  # (VOCABULARY, FEATURES)
    bias,  # (VOCABULARY,), or None
    emitted,  # (position,)
    bar,  # (row,)
    final,  # (position, VOCABULARY) probabilities
    expected_starts,  # (position + 1,): where each position's tokens begin in the next three
    expected_ids,  # (token,)
    expected_logits,  # (token, DEPTH)
    above_expected,  # (token, DEPTH) zeros, to which every tile adds its counts
    out,  # (field of TileSums, tile, row)
    rows,
    DEPTH: tl.constexpr,
    FEATURES: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,  # of one program
    TOKENS: tl.constexpr,  # in one product
    STEPS: tl.constexpr,  # products in one tile
    CHUNK: tl.constexpr,  # features in one step of a product
):
    # Programs that run together take a few blocks of rows through a few tiles, and share the cache.
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS
    if first_row >= rows:
        return
    program_rows = first_row + tl.arange(0, ROWS)
    row = tl.minimum(program_rows, rows - 1).to(tl.int64)  # spare ones repeat the last, unstored
    position = row // DEPTH
    token = tl.load(emitted + position).to(tl.int32)
    level = tl.load(bar + row)
    first_expected = tl.load(expected_starts + position).to(tl.int32)
    n_expected = tl.load(expected_starts + position + 1).to(tl.int32) - first_expected
    n_expected = tl.where(program_rows < rows, n_expected, 0)
    most_expected = tl.max(n_expected)
    layer = (row % DEPTH).to(tl.int32)

    peak = tl.full([ROWS], -1e30, tl.float32)
    total, weighted = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    crossed, mass = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    above, picked = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    top = tl.zeros([ROWS], tl.int32)
    first = tl.program_id(1) * STEPS * TOKENS
    for start in range(first, tl.minimum(first + STEPS * TOKENS, VOCABULARY), TOKENS):
        column = start + tl.arange(0, TOKENS)
        real = column < VOCABULARY
        safe = tl.minimum(column, VOCABULARY - 1)
        left = features + row[:, None] * FEATURES
        right = weight + safe.to(tl.int64)[None, :] * FEATURES
        logits = tl.zeros([ROWS, TOKENS], tl.float32)
        for first_feature in range(0, FEATURES, CHUNK):
            inner = first_feature + tl.arange(0, CHUNK)
            logits = tl.dot(
                tl.load(left + inner[None, :], mask=inner[None, :] < FEATURES, other=0.0),
                tl.load(right + inner[:, None], mask=inner[:, None] < FEATURES, other=0.0),
                logits,
                input_precision="tf32x3",  # for float32: all of its digits, from tensor cores
            )
        if bias is not None:
            logits += tl.load(bias + safe).to(tl.float32)[None, :]
        logits *= SCALE
        if CAP is not None:
            logits = CAP * (1 - 2 / (tl.exp(logits * (2 / CAP)) + 1))  # tanh
        logits = tl.where(real[None, :], logits, -1e30)

        highest = tl.max(logits, 1)
        lowest_id = tl.min(tl.where(logits == highest[:, None], safe[None, :], VOCABULARY - 1), 1)
        top = tl.where(highest > peak, lowest_id, top)
        above += tl.sum((logits > level[:, None]).to(tl.float32), 1)
        picked += tl.sum(tl.where(column[None, :] == token[:, None], logits, 0.0), 1)
        for nth in range(most_expected):
            has_one = nth < n_expected
            its_id = tl.load(expected_ids + first_expected + nth, has_one, 0).to(tl.int32)
            place = (first_expected + nth) * DEPTH + layer
            its_logit = tl.load(expected_logits + place, has_one, 0.0)
            beats = (logits > its_logit[:, None]) & (column[None, :] != its_id[:, None])
            count = tl.sum(beats.to(tl.float32), 1)  # whole numbers add up the same in any order
            tl.atomic_add(above_expected + place, count, has_one, sem="relaxed")

        # The sums so far were taken from the old peak, and move down to the new one.
        drop = peak - tl.maximum(peak, highest)
        peak = tl.maximum(peak, highest)
        logits -= peak[:, None]
        crossed += mass * drop
        # A vector for each position: a whole block of probabilities would not fit the registers.
        last_row = tl.minimum(first_row + ROWS, rows) - 1
        for current in range(first_row // DEPTH, last_row // DEPTH + 1):
            final_p = tl.load(final + tl.cast(current, tl.int64) * VOCABULARY + column, real, 0.0)
            crossed += tl.where(position == current, tl.sum(logits * final_p[None, :], 1), 0.0)
            mass += tl.where(position == current, tl.sum(final_p), 0.0)
        shares = tl.exp(logits)
        weighted = tl.exp(drop) * (weighted + total * drop) + tl.sum(shares * logits, 1)
        total = tl.exp(drop) * total + tl.sum(shares, 1)

    into = out + tl.program_id(1).to(tl.int64) * rows + row
    field = tl.num_programs(1).to(tl.int64) * rows
    sums = (peak, total, weighted, crossed, mass, above, picked, top.to(tl.float32))
    for index in tl.static_range(8):
        tl.store(into + index * field, sums[index], program_rows < rows)

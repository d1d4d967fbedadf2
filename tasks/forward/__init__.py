"""From tokens to residual vectors: packed, padded and stepped."""

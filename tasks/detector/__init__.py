"""A probability of error: its fit, its threshold and its file."""

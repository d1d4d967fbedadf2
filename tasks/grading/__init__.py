"""Whether an answer is correct. It needs no model."""

"""More about answers that exist: samples, hidden states and P(True)."""

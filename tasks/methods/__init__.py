"""The ways to get an answer from a model, and the replica that runs them."""

"""A model's files, facts, loading and blocks."""

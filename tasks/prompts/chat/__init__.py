"""Conversations, by a model's chat template."""

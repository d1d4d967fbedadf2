"""Stored rows as arrays, and the scores that are computed from them."""

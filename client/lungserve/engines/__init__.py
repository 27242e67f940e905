"""Implementations of the `infer` step."""

"""Runs a model repository on Triton: on a developer's machine (`local`) or a node (`stack`)."""

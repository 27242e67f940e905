"""Keras backbones and classification heads."""

"""Loads trained models as functions from images to the outputs of the served graph."""

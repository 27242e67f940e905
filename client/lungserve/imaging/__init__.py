"""Decoding of image files, and preprocessing of their frames."""

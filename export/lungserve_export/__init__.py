"""Calibration, out-of-distribution detection, and export to a Triton model repository."""

"""Metrics, bootstrap intervals, audits and the regression check. Needs no TensorFlow."""

"""Inference on ONNX Runtime in the caller's process."""

"""Inference on Triton servers, over gRPC."""

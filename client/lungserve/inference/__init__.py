"""The steps around a model call: input validation, aggregation and thresholds."""

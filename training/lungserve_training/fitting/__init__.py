"""Training loops, run directories and hyperparameter search."""

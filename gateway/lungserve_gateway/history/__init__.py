"""Cases stored for review, and exported to evaluate and retrain the models. Off by default."""

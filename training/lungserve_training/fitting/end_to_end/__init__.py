"""Training of every layer of a network."""

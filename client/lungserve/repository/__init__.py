"""The on-disk format of a model repository."""

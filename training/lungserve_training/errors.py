"""The exception that training, evaluation and export raise for invalid input."""


class TrainingError(Exception):
    """A dataset, recipe or run cannot be used. The message names the cause and the fix."""

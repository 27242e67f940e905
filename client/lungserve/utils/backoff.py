"""Exponential backoff."""


def compute_backoff(retry_index: int, initial_s: float, max_s: float) -> float:
    """Return `initial_s` for `retry_index` 0, doubled for each further retry, up to `max_s`."""
    return min(initial_s * 2.0 ** min(retry_index, 64), max_s)

"""The errors of load tests and benchmarks."""


class MeasurementError(Exception):
    """A measurement could not be completed. The message names the cause."""


class ConfigError(MeasurementError):
    """An option or an input is invalid, or conflicts with another."""

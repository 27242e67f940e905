"""Open-loop load tests with SLO checks. `runner` has the entry points."""

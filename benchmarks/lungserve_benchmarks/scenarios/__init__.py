"""One module for each value of `--rows`, with a `run_scenario(context)` function."""

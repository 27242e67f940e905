"""The benchmarks of docs/speed.md. `runner` has the entry point."""

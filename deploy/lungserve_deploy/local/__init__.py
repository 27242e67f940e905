"""Real Triton on this machine, without Docker."""

"""Load generation: a Locust master, its workers, and the pacer that sends the requests."""

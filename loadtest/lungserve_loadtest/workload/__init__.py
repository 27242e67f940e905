"""The requests of a load test, their expected responses, and the protocols that send them."""

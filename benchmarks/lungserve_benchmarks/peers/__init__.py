"""BentoML, LitServe and mosec. The `*_server` modules run in a separate environment."""

"""The evaluation report: its schema, and its JSON, HTML and text forms."""

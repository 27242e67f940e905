"""One module per command. Each imports its libraries inside the function, for a quick `--help`."""

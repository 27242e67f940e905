"""The checks that decide whether a report can be trusted. Each yields `Finding`s."""

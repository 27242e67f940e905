"""Utilities that all packages of the distribution share. They are not public API."""

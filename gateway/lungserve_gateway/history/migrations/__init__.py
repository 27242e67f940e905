"""Alembic migrations. A released migration is immutable."""

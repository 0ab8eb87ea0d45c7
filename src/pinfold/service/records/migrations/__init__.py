"""Alembic's scripts. A change to a table, or to a record's JSON, is a new file in `versions`."""

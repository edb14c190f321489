"""Writes a `Results` as results.json, and reads one back."""

FORMAT = 1
"""Within a format, fields are only ever added. migration.py fills in those that a file lacks."""

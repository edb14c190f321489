"""Writes a run's `Results` as results.json, and reads such a file back."""

FORMAT = 1
"""The version number of the format of results.json.

Within a version, fields are only ever added. migration.py fills in the fields that a file lacks.
"""

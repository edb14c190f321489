"""The recording: all that a run has observed, with no verdict, and the file that holds it."""

FILE_NAME = "recording.jsonl"
FORMAT = 2
"""The version of the recording's format that is written. migration.py upgrades version 1."""

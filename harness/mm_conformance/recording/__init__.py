"""What a run has observed, with no verdict, and the file that holds it."""

FILE_NAME = "recording.jsonl"
FORMAT = 2
"""The format that is written. migration.py brings format 1 up to date."""

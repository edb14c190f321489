"""What was observed, with no opinion, and its file."""

FILE_NAME = "recording.jsonl"
FORMAT = 1

"""What was observed, with no opinion, and its file."""

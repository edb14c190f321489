"""Writes checkpoints in each quantised format."""

"""Builds a miniature of each model family that the harness supports."""

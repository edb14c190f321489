"""Reads the JSON that people write, and holds the limits on the size of cases and media."""

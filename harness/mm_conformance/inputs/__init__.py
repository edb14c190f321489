"""Reads the JSON that people write, and holds the upper bounds on all input."""

"""Writes the files that outlive a run: whole, without secrets, and never over a user's file."""

"""Inspects the repository that a run starts in, and runs the user's `setup` commands on a copy."""

"""The repository that a run starts in: its commit, its packages, and `setup` on a copy of it."""

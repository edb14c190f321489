"""Compares a run's results with an earlier run's, for `compare` and for a pull request."""

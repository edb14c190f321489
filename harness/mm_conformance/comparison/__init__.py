"""One run's results beside an earlier one's, for `compare` and for the pull request."""

"""Finished reports as a comment, a check run or a status, and the steps of the action."""

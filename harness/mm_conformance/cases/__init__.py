"""Finds, reads and checks the test cases of a run, and the media files that they use."""

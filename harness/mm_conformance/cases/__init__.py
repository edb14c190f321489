"""The case format: finding, reading and checking cases, and their assets."""

"""Helps to store what outlives a run.

It has atomic writes, the cache, the masking of secrets, and a check that a run would overwrite none
of the user's files.
"""

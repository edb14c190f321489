"""Finds the first module of a target that computes wrongly."""

"""Scores the targets' answers with the reference, in three steps: plan, compute, assemble.

A *pass* is one forward pass of the reference over a request and a given answer. A *reading* is one
of the correct ways to compute a request, such as one way to flatten a transparent image.
"""

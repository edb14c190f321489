"""Scores answers with the reference, in three steps: plan, compute, assemble."""

"""Scores the targets' answers with the reference, in three steps: plan, compute, assemble."""

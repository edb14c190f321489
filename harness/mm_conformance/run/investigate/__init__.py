"""Gathers the evidence for a diagnosis."""

"""Puts the cases to the targets, and records their answers."""

"""Drives the workers: order, deadlines, restarts and the reference cache."""

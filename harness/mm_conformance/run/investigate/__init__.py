"""Runs experiments on failing requests, and records the evidence that `diagnose` reads."""

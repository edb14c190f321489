"""Carries out a run: records the targets' answers, scores them, and investigates failures."""

"""Judges the answers that a target gave under `stress`, reading one burst at a time."""

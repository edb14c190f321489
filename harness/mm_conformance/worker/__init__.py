"""Runs an engine's or the reference's adapter in a separate process, under any interpreter."""

"""Measures `stress` on real engines: healthy ones, planted faults, and its own cost."""

"""Implements `init`, `doctor` and `validate`, which a new user needs before the first run."""

"""Puts cases to the targets."""

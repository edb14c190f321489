"""Measurements whose results stand in the docs. None of this ships in the wheel."""

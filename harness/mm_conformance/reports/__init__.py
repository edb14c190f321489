"""Presents a run's results as terminal lines, JSON, JUnit XML, markdown and HTML."""

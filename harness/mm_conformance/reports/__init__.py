"""Verdicts as terminal lines, JSON, JUnit XML, markdown and HTML."""

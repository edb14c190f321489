"""Builds report.html, a single file that holds its own script, styles, data and media."""

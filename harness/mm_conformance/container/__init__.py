"""Starts the image on a host, with its devices."""

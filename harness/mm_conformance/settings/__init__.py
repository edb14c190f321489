"""Declares each setting once, and reads and checks the config file."""

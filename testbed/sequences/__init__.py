"""Runs random sequences of commands on the toy engine, and checks each verdict."""

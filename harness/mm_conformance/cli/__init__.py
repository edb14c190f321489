"""Defines the command line with click.

Each command imports the code that does its work only when it is called, so that --help is instant.
"""

"""The data that passes between the harness and its worker processes.

It imports no engine's library, so any engine's interpreter can take part.
"""

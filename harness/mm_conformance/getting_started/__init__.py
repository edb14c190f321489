"""What a new user needs before the first run: a start, and a look at the machine."""

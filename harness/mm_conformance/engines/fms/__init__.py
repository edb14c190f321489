"""IBM's Foundation Model Stack, as a target and as the reference."""

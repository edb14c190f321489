"""A failed verdict to a stage and a cause, from what the engines returned alone."""

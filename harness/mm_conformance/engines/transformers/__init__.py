"""transformers, as a target on any torch device and as the reference on the CPU."""

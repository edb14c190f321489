"""Judges an engine's sampler, against the logprobs that the engine itself has reported."""

"""transformers as the engine under test."""

"""The adapter for Hugging Face transformers as the engine under test."""

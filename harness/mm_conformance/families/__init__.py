"""One generic way to load and prompt a Hugging Face model, and what a family needs beyond it."""

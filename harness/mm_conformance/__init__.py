"""Check that an inference engine still computes a multimodal language model."""

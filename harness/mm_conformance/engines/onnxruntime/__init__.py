"""ONNX Runtime, on a model that is exported as those on the Hugging Face hub are."""

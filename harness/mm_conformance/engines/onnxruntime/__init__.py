"""The adapter for ONNX Runtime. It takes exports in the layout that the Hugging Face hub uses."""

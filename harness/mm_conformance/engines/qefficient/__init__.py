"""The adapter for Qualcomm's QEfficient, which prepares models for the Cloud AI 100 card.

Each of three stages can be tested: the transformed PyTorch model, its ONNX export, and the program
that is compiled for the card (`qaic`).
"""

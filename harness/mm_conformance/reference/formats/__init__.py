"""The formats in which quantised checkpoints are stored, each read as plain float32 weights."""

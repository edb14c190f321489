"""The adapter for IBM's Foundation Model Stack (FMS). The `fms` reference shares this code."""

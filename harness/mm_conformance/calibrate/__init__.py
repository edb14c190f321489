"""`calibrate`: whether the verdict holds on an engine and its device."""

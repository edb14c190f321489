"""The references, which score a target's answers in float32 and, as twins, at its precision."""

"""A recording and a policy to verdicts. Pure: no torch and no I/O."""

"""Turns a recording and a policy into verdicts. It uses no torch, and does no I/O of its own."""

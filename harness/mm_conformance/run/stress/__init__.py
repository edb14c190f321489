"""Puts a schedule to a target, scores its distinct answers, and shrinks a failing schedule."""

"""Qualcomm's QEfficient, at each stage on the way to a Cloud AI 100."""

"""Implements `calibrate`, which shows that an engine passes when healthy and fails when not."""

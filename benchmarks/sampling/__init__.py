"""Runs `@sampling` on healthy and on faulty engines, and simulates its statistics."""

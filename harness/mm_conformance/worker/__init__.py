"""Hosts an adapter in a process of its own, under any interpreter."""

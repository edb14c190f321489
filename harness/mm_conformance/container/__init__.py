"""Runs a harness command in a Docker or Podman container, with the host's devices and caches."""

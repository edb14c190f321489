from testbed.podman import bare_image, base_image, daemon

__all__ = ["bare_image", "base_image", "daemon"]

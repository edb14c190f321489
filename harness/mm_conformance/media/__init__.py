"""Decodes images, video and audio as a viewer would show them."""

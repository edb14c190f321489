"""Decodes images, video and audio into arrays, with pictures turned as a viewer shows them."""

"""Spells a number of bytes for people."""


def spoken_size(count: int) -> str:
    """Return a number of bytes in decimal units, such as `518 MB` or `1.5 GB`."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{int(count < 10 * size)}f} {unit}"
    return f"{count} bytes"

"""Extracts the end of a worker's log, for use in a report."""

from pathlib import Path

_TAIL_BYTES, _TAIL_LINES, _LONGEST_LINE = 64_000, 30, 300
# faulthandler lists the innermost frame first, and ends with every extension module.
_DUMP_START = "(most recent call first):"
_DUMP_LINES = 12


def log_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def log_tail(path: Path, start: int = 0) -> str:
    """Return the last lines of a worker's log, with long lines and stack dumps shortened.

    The bytes before the offset `start` are from an earlier worker and are skipped, unless the log
    has since been cut to less than that size.
    """
    size = log_size(path)
    try:
        with path.open("rb") as log:
            log.seek(max(start if start <= size else 0, size - _TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()
    except OSError:
        return ""
    kept, frames = [], 0
    for line in lines:
        if line.endswith(_DUMP_START):
            frames = 1
        elif frames and line.startswith("  File "):
            frames += 1
            if frames > _DUMP_LINES:
                continue
        elif line.strip():
            frames = 0
        if line.strip() and not line.startswith("Extension modules:"):
            kept.append(line[:_LONGEST_LINE])
    return "\n".join(kept[-_TAIL_LINES:])

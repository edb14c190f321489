"""The reports' file names."""

from pathlib import Path

REPORTS = ("results.json", "junit.xml", "summary.md", "report.html")


def remove_reports(out: Path) -> None:
    """So that an earlier run's reports cannot be taken for this one's."""
    for name in REPORTS:
        (out / name).unlink(missing_ok=True)
        for draft in out.glob(f".{name}.*.tmp"):  # What a kill has left of an atomic write.
            draft.unlink(missing_ok=True)

"""The reports' file names."""

from pathlib import Path

from mm_conformance.storage.own_files import refuse_to_overwrite

REPORTS = ("results.json", "junit.xml", "summary.md", "report.html")
OUTDATED = ".mm-conformance-outdated"
"""Lies beside reports after a later command for their folder was mistyped, and says how."""


def remove_reports(out: Path) -> None:
    """Removes an earlier run's reports, so that they cannot be taken for this one's."""
    refuse_to_overwrite(out)
    for name in (*REPORTS, OUTDATED):
        (out / name).unlink(missing_ok=True)
        for draft in out.glob(f".{name}.*.tmp"):  # What a kill has left of an atomic write.
            draft.unlink(missing_ok=True)

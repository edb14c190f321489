"""Names the files of a run's reports, and removes those files from a folder."""

from pathlib import Path

from mm_conformance.storage.own_files import refuse_to_overwrite

REPORTS = ("results.json", "junit.xml", "summary.md", "report.html")
OUTDATED = ".mm-conformance-outdated"
"""The name of a file that marks the reports in its folder as out of date.

It is written when a later command for that folder is mistyped, and holds the usage error.
"""


def remove_reports(out: Path) -> None:
    """Remove an earlier run's reports, so that they cannot be taken for the present run's.

    The `OUTDATED` mark goes too, and the recording stays. Raise `InputError`, and remove nothing,
    if a user's own file in `out` has the name of a report or of the recording.
    """
    refuse_to_overwrite(out)
    for name in (*REPORTS, OUTDATED):
        (out / name).unlink(missing_ok=True)
        for draft in out.glob(f".{name}.*.tmp"):  # Left by a process killed while writing.
            draft.unlink(missing_ok=True)

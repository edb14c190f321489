"""Writes the four reports into a run's folder, and the schedules that they name."""

from collections.abc import Mapping
from pathlib import Path

from mm_conformance.cases.schedule_file import schedule_json
from mm_conformance.errors import ConformanceError
from mm_conformance.recording.file import Recording
from mm_conformance.reports.html.page import html_report
from mm_conformance.reports.junit import junit
from mm_conformance.reports.names import remove_reports
from mm_conformance.reports.results_file.writing import results_json
from mm_conformance.reports.summary import summary
from mm_conformance.results.run import Results
from mm_conformance.storage.atomic import write_atomically
from mm_conformance.storage.own_files import refuse_to_overwrite


def write_schedules(results: Results) -> None:
    """Save each target's smallest failing schedule, in the file that its Repeat command names."""
    for serving in results.serving:
        if serving.schedule_file:
            write_atomically(Path(serving.schedule_file), schedule_json(serving.schedule))


def write_reports(
    out: Path, results: Results, recordings: Mapping[str, Recording] | None = None
) -> None:
    """Write all four reports into `out`, or none if any cannot be written.

    report.html takes the answers and the media from `recordings`, whose keys are the models' names.
    In a run of one model, the key is the empty string. If writing fails, remove the reports and
    raise `ConformanceError`.
    """
    try:
        refuse_to_overwrite(out)
        write_atomically(out / "junit.xml", junit(results))
        write_atomically(out / "summary.md", summary(results))
        write_atomically(out / "report.html", html_report(results, recordings or {}))
        # This file comes last, since a program takes it as the sign that the others are written.
        write_atomically(out / "results.json", results_json(results))
    except OSError as error:
        remove_reports(out)
        raise ConformanceError(
            f"the reports cannot be written to {out}: {error.strerror}. Make room there, and "
            "write them with `mm-conformance judge`."
        ) from None

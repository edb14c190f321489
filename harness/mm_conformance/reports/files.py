"""The four reports in a run's folder."""

from pathlib import Path

from mm_conformance.errors import ConformanceError
from mm_conformance.files import write_atomically
from mm_conformance.judge.verdicts import Results
from mm_conformance.own_files import refuse_to_overwrite
from mm_conformance.policy import Policy
from mm_conformance.recording.file import Recording
from mm_conformance.reports.context import describe
from mm_conformance.reports.html.page import html_report
from mm_conformance.reports.junit import junit
from mm_conformance.reports.names import remove_reports
from mm_conformance.reports.results_json import results_json
from mm_conformance.reports.summary import summary


def write_reports(
    out: Path, results: Results, recording: Recording | None = None, policy: Policy | None = None
) -> None:
    policy = policy or Policy()
    context = describe(recording, policy)
    try:
        refuse_to_overwrite(out)
        write_atomically(out / "junit.xml", junit(results, context))
        write_atomically(out / "summary.md", summary(results, context))
        write_atomically(out / "report.html", html_report(results, context, recording, policy))
        # Last, since this is the one that a program reads.
        write_atomically(out / "results.json", results_json(results, context))
    except OSError as error:
        remove_reports(out)
        raise ConformanceError(
            f"the reports cannot be written to {out}: {error.strerror}. Make room there, and "
            "write them with `mm-conformance judge`."
        ) from None

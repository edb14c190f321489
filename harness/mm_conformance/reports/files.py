"""The four reports in a run's folder."""

from collections.abc import Mapping
from pathlib import Path

from mm_conformance.errors import ConformanceError
from mm_conformance.judge.verdicts import Results
from mm_conformance.recording.file import Recording
from mm_conformance.reports.context import Context, describe
from mm_conformance.reports.html.data import Source, Sources
from mm_conformance.reports.html.page import html_report
from mm_conformance.reports.junit import junit
from mm_conformance.reports.names import remove_reports
from mm_conformance.reports.results_json import results_json
from mm_conformance.reports.summary import summary
from mm_conformance.settings.policy import Policy
from mm_conformance.storage.atomic import write_atomically
from mm_conformance.storage.own_files import refuse_to_overwrite


def write_reports(
    out: Path, results: Results, recording: Recording | None = None, policy: Policy | None = None
) -> None:
    policy = policy or Policy()
    sources = {"": Source(recording, policy)} if recording else {}
    _write(out, results, describe(recording, policy), sources)


def write_joined_reports(
    out: Path, results: Results, context: Context, recordings: Mapping[str, Recording]
) -> None:
    sources = {name: Source(each, each.header.config.policy) for name, each in recordings.items()}
    _write(out, results, context, sources)


def _write(out: Path, results: Results, context: Context, sources: Sources) -> None:
    try:
        refuse_to_overwrite(out)
        write_atomically(out / "junit.xml", junit(results, context))
        write_atomically(out / "summary.md", summary(results, context))
        write_atomically(out / "report.html", html_report(results, context, sources))
        # Last, since this is the one that a program reads.
        write_atomically(out / "results.json", results_json(results, context))
    except OSError as error:
        remove_reports(out)
        raise ConformanceError(
            f"the reports cannot be written to {out}: {error.strerror}. Make room there, and "
            "write them with `mm-conformance judge`."
        ) from None

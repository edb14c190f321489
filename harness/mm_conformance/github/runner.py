"""Talks to the Actions runner: log lines, annotations, outputs and the job summary."""

import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from mm_conformance.comparison.changes import Changes
from mm_conformance.container.daemon import handling_signals
from mm_conformance.github.check import Annotation
from mm_conformance.github.markdown import VERDICTS, case_line, changes_line
from mm_conformance.github.rows import MOST_CASES, listed_cases
from mm_conformance.reports.escape import code_span, log_safe, shorten
from mm_conformance.reports.opening import remarks
from mm_conformance.results.run import Results
from mm_conformance.storage.redaction import find_secrets, redact

# The runner drops a job summary altogether if it has more bytes than this.
LARGEST_SUMMARY = 2**20
# The runner shows ten errors for each step, and uses one of them itself.
_MOST_ERRORS = 9


def say(text: str) -> None:
    """Print a line in the job's log, with secrets masked and runner commands made harmless."""
    print(log_safe(redact(text, find_secrets())), flush=True)


def warn(message: str) -> None:
    _command("warning", message, title="mm-conformance")


def stream(
    command: Sequence[str], environ: Mapping[str, str], deadline: float | None = None
) -> tuple[int, str]:
    """Run a command, and copy its output to the job's log with runner commands made harmless.

    Secrets are masked in the log. Return the exit code, and what follows "Error: " in the last line
    that begins so, or else "". At `deadline`, a value of `time.monotonic`, the command is told to
    stop, as when the job is cancelled.
    """
    problem = ""

    def stop() -> None:
        warn("the input timeout-minutes has run out, so the run is stopped")
        child.send_signal(signal.SIGTERM)

    timer = threading.Timer(0 if deadline is None else deadline - time.monotonic(), stop)
    with (
        subprocess.Popen(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as child,
        # The runner signals only this process, which must pass the signal on to the child.
        handling_signals(lambda *_: child.send_signal(signal.SIGTERM)),
    ):
        if deadline is not None:
            timer.daemon = True
            timer.start()
        for line in child.stdout or ():
            say(line.rstrip("\n"))
            if line.startswith("Error: "):
                problem = line.removeprefix("Error: ").strip()
    timer.cancel()
    return child.returncode, problem


def annotate(results: Results, notes: Sequence[Annotation]) -> None:
    """Print GitHub error annotations: one for the run, and up to eight of the cases' `notes`.

    Nothing is printed if the run passes.
    """
    if results.verdict == "pass":
        return
    shown = sorted(notes, key=lambda note: not note.path)[: _MOST_ERRORS - 1]
    lines = [results.headline, *(remark.text for remark in remarks(results)[:3])]
    if len(notes) > len(shown):
        lines.append(f"{len(notes) - len(shown)} more annotations were cut; see the job summary.")
    message = "\n".join(shorten(line, 1000) for line in dict.fromkeys(lines))
    _command("error", message, title=f"mm-conformance: {VERDICTS[results.verdict]}")
    for note in shown:
        place = {"file": note.path, "line": "1"} if note.path else {}
        _command("error", note.message, **place, title=note.title)


def set_outputs(environ: Mapping[str, str], outputs: Mapping[str, str]) -> None:
    end = secrets.token_hex(16)
    text = "".join(f"{name}<<{end}\n{value}\n{end}\n" for name, value in outputs.items())
    _append(environ.get("GITHUB_OUTPUT"), text)


def write_summary(
    environ: Mapping[str, str], report: Path, results: Results, changes: Changes | None
) -> None:
    """Add the run's summary.md, at `report`, to the job summary, after any `changes` from the base.

    If that file is missing, or the text would be over 1 MiB, write only the verdict, the changes,
    up to 50 cases and the headline.
    """
    verdict = "one shard, and no verdict" if results.is_no_verdict else VERDICTS[results.verdict]
    lead = [f"## mm-conformance: {verdict} ({results.tally})"]
    lead += [changes_line(changes.counts)] if changes else []
    listed = list(listed_cases(results, changes))
    lines = [
        case_line(
            what, shorten(case.id, 120), shorten(case.explanation, 300) if case.is_red else ""
        )
        for what, case in listed[:MOST_CASES]
    ]
    said = (*changes.growth, *changes.remarks) if changes else ()
    lines += [f"- {code_span(shorten(text, 400))}" for text in said[:MOST_CASES]]
    lead.append("\n".join(lines))
    if len(listed) > MOST_CASES:
        lead.append(f"{len(listed) - MOST_CASES} more cases were cut from this list.")
    readable = report.is_file() and not report.is_symlink()
    body = report.read_text("utf-8", "replace") if readable else ""
    text = redact("\n\n".join([*lead, body]) if changes else body, find_secrets())
    if not body or len(text.encode()) > LARGEST_SUMMARY:
        lead.append(code_span(shorten(results.headline, 1000)))
        lead += ["`summary.md` was cut to fit; the job's results have it."] if body else []
        text = "\n\n".join(lead) + "\n"
    add_to_summary(environ, text)


def add_to_summary(environ: Mapping[str, str], markdown: str) -> None:
    _append(environ.get("GITHUB_STEP_SUMMARY"), markdown)


def _command(name: str, message: str, **properties: str) -> None:
    """Print a workflow command, such as `::warning`, with its message and properties escaped."""

    def escaped(text: str, reserved: str) -> str:
        safe = log_safe(redact(text, find_secrets()))
        return safe.translate({ord(mark): f"%{ord(mark):02X}" for mark in reserved})

    listed = ",".join(f"{key}=" + escaped(value, "%\n:,") for key, value in properties.items())
    print(f"::{name} {listed}::" + escaped(message, "%\n"), flush=True)


def _append(path: str | None, text: str) -> None:
    if path:
        with Path(path).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)

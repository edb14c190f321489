"""Reads results.json, which may come from a stranger's pull request."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator

from mm_conformance.errors import EXIT_CODES, InputError
from mm_conformance.redaction import find_secrets, redact
from mm_conformance.reports.escape import shorten
from mm_conformance.reports.names import OUTDATED

STATUSES = ("fail", "error", "xpass", "pass", "xfail", "skip")
_BAD_STATUSES = STATUSES[:3]
_LARGEST_FILE = 128 * 2**20

_TEXT = {"type": ["string", "null"]}
_STRINGS = {"type": "array", "items": {"type": "string"}}
# How the first release said it, which had no field for it.
_SHARD_NOTE = re.compile(r"This is shard (\d+/(?!1\.)\d+)\.")
_UNFINISHED = ("not run", "not scored")


def _objects(*required: str, **fields: object) -> dict[str, object]:
    return {
        "type": "array",
        "items": {"type": "object", "required": list(required), "properties": fields},
    }


_CASE_TEXTS = ("file", "reason", "stage", "cause", "repeat")
_TARGET_TEXTS = ("engine", "model", "device", "dtype")
_VALIDATOR = Draft202012Validator(
    {
        "type": "object",
        "required": ["format", "verdict", "cases"],
        "properties": {
            "format": {"const": 1},
            "verdict": {"enum": list(EXIT_CODES)},
            "complete": {"type": "boolean"},
            "headline": _TEXT,
            "shard": _TEXT,
            "excluded": _STRINGS,
            "notes": _STRINGS,
            "problems": _STRINGS,
            "findings": _objects("text", text=_TEXT),
            "targets": _objects(**dict.fromkeys(_TARGET_TEXTS, _TEXT)),
            "cases": _objects(
                "id",
                "status",
                id={"type": "string"},
                status={"enum": list(STATUSES)},
                **dict.fromkeys(("target", *_CASE_TEXTS), _TEXT),
            ),
        },
    }
)


@dataclass(frozen=True)
class Case:
    id: str
    status: str
    target: str = ""
    file: str = ""
    reason: str = ""
    stage: str = ""
    cause: str = ""
    repeat: str = ""

    @property
    def is_bad(self) -> bool:
        return self.status in _BAD_STATUSES

    @property
    def explanation(self) -> str:
        where = ", ".join(filter(None, (self.stage, self.cause)))
        return f"[{where}] {self.reason}" if where else self.reason or self.status


@dataclass(frozen=True)
class Results:
    verdict: str
    headline: str
    # The run's problems and findings.
    remarks: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    cases: tuple[Case, ...] = ()
    excluded: tuple[str, ...] = ()
    shard: str | None = None

    @property
    def is_no_verdict(self) -> bool:
        """A shard's failure is the run's, but its pass says nothing of the other shards."""
        return self.shard is not None and self.verdict == "pass"

    @property
    def tally(self) -> str:
        counts = Counter(case.status for case in self.cases)
        tally = ", ".join(f"{counts[s]} {s}" for s in STATUSES if counts[s]) or "no cases"
        return f"{tally}; {len(self.excluded)} excluded" if self.excluded else tally


@dataclass(frozen=True)
class Changes:
    newly_failing: tuple[Case, ...]
    fixed: tuple[Case, ...]
    still_failing: tuple[Case, ...]

    @property
    def counts(self) -> tuple[int, int, int]:
        return len(self.newly_failing), len(self.fixed), len(self.still_failing)


def load_results(path: Path) -> Results:
    """`path` is results.json, or the folder that holds it."""
    path = path / "results.json" if path.is_dir() else path
    data = _read(path)
    secrets = find_secrets()

    def text(holder: dict[str, Any], key: str) -> str:
        return redact(holder.get(key) or "", secrets)

    cases = tuple(
        Case(
            case["id"],
            case["status"],
            case.get("target") or "",
            *(text(case, key) for key in _CASE_TEXTS),
        )
        for case in data["cases"]
    )
    if data["verdict"] == "pass" and (flaw := next(_flaws_of_a_pass(data, cases), None)):
        raise InputError(f"{path}: verdict is 'pass' although {flaw}; run again")
    return Results(
        verdict=data["verdict"],
        headline=text(data, "headline"),
        remarks=(
            *(redact(problem, secrets) for problem in data.get("problems", [])),
            *(text(finding, "text") for finding in data.get("findings", [])),
        ),
        targets=tuple(
            ", ".join(filter(None, (text(target, key) for key in _TARGET_TEXTS)))
            for target in data.get("targets", [])
        ),
        cases=cases,
        excluded=tuple(data.get("excluded", ())),
        shard=data.get("shard")
        or next((m[1] for m in map(_SHARD_NOTE.match, data.get("notes", ())) if m), None),
    )


def current_results(path: Path) -> Results:
    """As `load_results`, but no pass that a later command for the same folder has outdated."""
    results, mark = load_results(path), (path if path.is_dir() else path.parent) / OUTDATED
    if results.verdict == "pass" and mark.is_file():
        why = mark.read_text("utf-8", "replace")
        return Results("error", f"these results are older than a command that did not start: {why}")
    return results


def results_or_error(path: Path) -> Results:
    """A job with no readable results is reported as such, so that no earlier pass stands."""
    try:
        return current_results(path)
    except InputError as error:
        return Results("error", str(error))


def compare(results: Results, baseline: Results) -> Changes:
    failed_before = {
        (case.target, case.id)
        for case in baseline.cases
        if case.is_bad and case.reason not in _UNFINISHED
    }
    known = [case for case in results.cases if (case.target, case.id) in failed_before]
    return Changes(
        newly_failing=tuple(
            c for c in results.cases if c.is_bad and (c.target, c.id) not in failed_before
        ),
        # A case that is now skipped, removed or excused has not been fixed.
        fixed=tuple(case for case in known if case.status == "pass"),
        still_failing=tuple(case for case in known if case.is_bad),
    )


def _read(path: Path) -> Any:
    if path.is_symlink() or not path.is_file():
        raise InputError(f"{path}: no results there; the job's log says why it wrote none")
    if path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path}: larger than {_LARGEST_FILE >> 20} MiB; split the run")
    try:
        data = json.loads(path.read_bytes())
        error = next(_VALIDATOR.iter_errors(data), None)
    except (OSError, ValueError, RecursionError) as problem:
        raise InputError(f"{path}: not a results.json: {problem}") from None
    if error:
        raise InputError(
            f"{path}: {error.json_path}: {shorten(error.message, 200)}; "
            "was it written by this version of mm-conformance?"
        )
    return data


def _flaws_of_a_pass(data: dict[str, Any], cases: tuple[Case, ...]) -> Iterator[str]:
    if data.get("complete") is False:
        yield "the run is incomplete"
    if any(case.is_bad for case in cases):
        yield "a case did not pass"
    if all(case.status == "skip" for case in cases):
        yield "no case was judged"

"""Reads results.json into a `Results`. The file may come from a stranger's pull request."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mm_conformance.errors import InputError
from mm_conformance.reports.escape import shorten
from mm_conformance.reports.names import OUTDATED
from mm_conformance.reports.results_file.migration import Data, upgraded
from mm_conformance.reports.results_file.outline import ResultsOutline
from mm_conformance.results.checks import Problem
from mm_conformance.results.run import Results, unjudged
from mm_conformance.results.statuses import Verdict, rank
from mm_conformance.storage.redaction import find_secrets, redact

_LARGEST_FILE = 128 * 2**20
_RESULTS = TypeAdapter(Results)
# The fields that hold ids, numbers or fixed words. Secrets are masked in all others.
_WITHOUT_SECRETS = {
    *("id", "target", "status", "verdict", "awaits", "routing", "relation", "checks", "noise"),
    *("tags", "weaknesses", "excluded", "commits", "models", "shard", "trouble"),
}


def load_results(path: Path) -> Results:
    """Read a results.json, given as the file or its folder.

    An older file is migrated, and secrets are masked. Raise `InputError` if the file is missing, a
    link, too large or malformed, or claims a pass that it contradicts.
    """
    path = path / "results.json" if path.is_dir() else path
    data = _read(path)
    try:
        ResultsOutline.model_validate(data)
        results = _RESULTS.validate_python(_cleaned(_fields(upgraded(data)), find_secrets()))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in first["loc"])
        raise InputError(
            f"{path}: ${shorten(place, 200)}: {first['msg']}; "
            "was it written by this version of mm-conformance?"
        ) from None
    except RecursionError:
        raise InputError(f"{path}: not a results.json: it is nested too deeply") from None
    return _checked_against(data["verdict"], results, path)


def outdating_mistake(path: Path) -> str | None:
    """Return the usage error of a later command that was meant to replace the results at `path`.

    A mistyped command leaves that error in a marker file beside the results. `path` is results.json
    or its folder. Return None if there is no marker.
    """
    mark = (path if path.is_dir() else path.parent) / OUTDATED
    return mark.read_text("utf-8", "replace") if mark.is_file() else None


def current_results(path: Path) -> Results:
    """Read a results.json, but replace an outdated pass by results whose verdict is `error`.

    A pass is out of date if a later command for the same folder was mistyped, and so never ran.
    `path` is the file or its folder. Raise `InputError` if the file is missing or unusable.
    """
    results = load_results(path)
    if results.verdict == "pass" and (why := outdating_mistake(path)) is not None:
        return no_results(f"these results are older than a command that did not start: {why}")
    return results


def results_or_error(path: Path) -> Results:
    """Read a results.json, given as the file or its folder, and raise no `InputError`.

    If the file is missing or unusable, return results whose verdict is `error` and whose headline
    says why. The same goes for a pass that is out of date, because a later command for its folder
    was mistyped and never ran.
    """
    try:
        return current_results(path)
    except InputError as error:
        return no_results(str(error))


def no_results(why: str) -> Results:
    """Return results whose verdict is `error` and whose headline is `why`.

    They are posted for a job that left no results, so that an earlier pass does not stay on show.
    """
    return replace(unjudged(why), fixed_headline=why)


def _read(path: Path) -> Any:
    if path.is_symlink() or not path.is_file():
        raise InputError(f"{path}: no results there; the job's log says why it wrote none")
    if path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path}: larger than {_LARGEST_FILE >> 20} MiB; split the run")
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as problem:
        raise InputError(f"{path}: not a results.json: {problem}") from None


def _fields(data: Data) -> Data:
    """Rearrange the migrated data of a results.json into a dict with the fields of `Results`."""
    cases = list(map(_case, data["cases"]))
    by_name = {(case["id"], case["target"]): case for case in cases}
    same = "notes", "cautions", "complete", "seconds", "excluded", "shard", "models", "samplers"
    return {name: data.get(name) for name in same} | {
        "fixed_headline": data.get("headline"),
        "stored_parity": data.get("parity"),
        "cases": cases,
        "targets": list(dict.fromkeys(case["target"] for case in cases)),
        "problems": [
            scope | {"text": text}
            for text, scope in zip(data.get("problems", ()), data["problem_scopes"], strict=True)
        ],
        "findings": [_finding(finding, by_name) for finding in data["findings"]],
        "checks": {target: _checks(each) for target, each in data.get("run_checks", {}).items()},
        "tested": {
            "targets": data.get("targets"),
            "references": [data["reference"]] if data.get("reference") else [],
            "models": data["model_identities"],
            "settings": data.get("settings"),
            "commits": data.get("commits"),
            "packages": data.get("imported"),
            "is_set_up": data.get("setup"),
        },
    }


def _case(case: Data) -> Data:
    names = "error", "floor", "steps", "source"
    return case | {
        "target": case.get("target") or "",
        "finished": not case["awaits"],
        "checks": _checks(case),
        "noise": [dict(zip(names, each, strict=True)) for each in case.get("noise", ())],
    }


def _checks(holder: Data) -> list[Data]:
    lacking = holder.get("not_run", {})
    statuses = holder.get("checks", {}).items()
    return [{"id": name, "status": status, "lacks": lacking.get(name)} for name, status in statuses]


def _finding(finding: Data, cases: dict[tuple[str, str], Data]) -> Data:
    """Turn a finding from results.json into the fields of a `Finding`.

    Its first case, looked up in `cases` by id and target, becomes the example, and is given the
    diagnosis that is stored with the finding.
    """
    ids, target = finding.get("cases", []), finding.get("target") or ""
    unlisted = {"id": "", "target": target, "status": finding.get("status", "fail")}
    example = cases.get((next(iter(ids), ""), target), unlisted)
    names = "stage", "cause", "module", "setting", "repeat", "further"
    inquiry = {"tried": finding.get("tried"), "is_out_of_time": finding.get("out_of_time")}
    diagnosis = {name: finding[name] for name in names if finding.get(name)} | {"inquiry": inquiry}
    return {"text": finding["text"] or "", "cases": ids, "example": example | diagnosis}


def _cleaned(value: Any, secrets: Sequence[str]) -> Any:
    """Return JSON data with `secrets` masked, and without null fields, so that defaults apply.

    The nulls of `trouble`, `error` and `floor` are kept. Nothing is masked in the fields of
    `_WITHOUT_SECRETS`, which hold ids, numbers or fixed words.
    """
    if isinstance(value, dict):
        return {
            name: item if name in _WITHOUT_SECRETS else _cleaned(item, secrets)
            for name, item in value.items()
            if item is not None or name in ("trouble", "error", "floor")
        }
    if isinstance(value, list):
        return [_cleaned(item, secrets) for item in value]
    return redact(value, secrets) if isinstance(value, str) else value


def _checked_against(stated: Verdict, results: Results, path: Path) -> Results:
    """Return the results, after checking them against the verdict that their file has `stated`.

    Raise `InputError` if the file, at `path`, states a pass that the results contradict. If the
    stated verdict is worse than the one that follows from the results, add a problem that gives
    them the stated verdict.
    """
    if stated == "pass" and (flaw := next(_flaws_of_a_pass(results), None)):
        raise InputError(f"{path}: verdict is 'pass' although {flaw}; run again")
    if stated != "pass" and rank(stated) < rank(results.verdict):
        return replace(results, problems=(*results.problems, Problem(stated, results.headline)))
    return results


def _flaws_of_a_pass(results: Results) -> Iterator[str]:
    """Yield each reason why these results cannot be a pass."""
    if not results.complete:
        yield "the run is incomplete"
    if any(case.is_red for case in results.cases):
        yield "a case did not pass"
    if results.problems:
        yield "the run has a problem"
    if results.verdict != "pass":
        yield "no case was judged"

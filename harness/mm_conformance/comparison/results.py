"""Reads results.json, which may come from a stranger's pull request."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator

from mm_conformance.errors import EXIT_CODES, InputError
from mm_conformance.judge.verdicts import Noise
from mm_conformance.reports.escape import shorten
from mm_conformance.reports.names import OUTDATED
from mm_conformance.storage.redaction import find_secrets, redact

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


_CASE_TEXTS = ("file", "reason", "stage", "cause", "repeat", "model", "digest", "answers")
_POSITIVE = {"type": "number", "minimum": 1e-12, "maximum": 1e12}
_NOISE = {
    "type": "array",
    "prefixItems": [_POSITIVE | {"minimum": 0}, _POSITIVE, _POSITIVE, {"type": "string"}],
    "minItems": 4,
    "maxItems": 4,
}
_TARGET_TEXTS = ("engine", "model", "device", "dtype")
_VALIDATOR = Draft202012Validator(
    {
        "type": "object",
        "required": ["format", "verdict", "cases"],
        "properties": {
            "format": {"const": 1},
            "verdict": {"enum": list(EXIT_CODES)},
            "complete": {"type": "boolean"},
            **dict.fromkeys(("headline", "where", "repeat"), _TEXT),
            "shard": _TEXT,
            "excluded": _STRINGS,
            "notes": _STRINGS,
            "problems": _STRINGS,
            "problem_scopes": _objects(model=_TEXT, target=_TEXT),
            "cautions": _STRINGS,
            "settings": {"type": "object", "additionalProperties": {"type": "string"}},
            "commits": _objects("sha", sha={"type": "string"}, merges=_STRINGS),
            "imported": _objects("name", "path", name=_TEXT, path=_TEXT),
            "findings": _objects("text", text=_TEXT),
            "targets": _objects(**dict.fromkeys(_TARGET_TEXTS, _TEXT)),
            "cases": _objects(
                "id",
                "status",
                id={"type": "string"},
                status={"enum": list(STATUSES)},
                **dict.fromkeys(("tags", "weaknesses"), _STRINGS),
                trouble=_TEXT,
                noise={"type": "array", "items": _NOISE},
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
    # Its name, in a run of several.
    model: str = ""
    digest: str = ""
    answers: str = ""
    noise: tuple[Noise, ...] = ()
    seconds: float = 0.0
    speed: float = 0.0
    # What has gone wrong other than the answer. The results of 1.0.0 do not say.
    trouble: str | None = None
    tags: tuple[str, ...] = ()
    weaknesses: tuple[str, ...] = ()

    @property
    def own_id(self) -> str:
        """Its id without its model's name."""
        return self.id.removeprefix(f"{self.model}/") if self.model else self.id

    @property
    def is_finished(self) -> bool:
        return self.reason not in _UNFINISHED

    @property
    def is_bad(self) -> bool:
        return self.status in _BAD_STATUSES

    @property
    def explanation(self) -> str:
        where = ", ".join(filter(None, (self.stage, self.cause)))
        return f"[{where}] {self.reason}" if where else self.reason or self.status


@dataclass(frozen=True)
class Problem:
    """What is wrong with a run as a whole. Without a model or a target, it is so for all."""

    text: str
    model: str | None = None
    target: str | None = None


@dataclass(frozen=True)
class Results:
    verdict: str
    headline: str
    # The run's problems and findings, with the one that says where to look first.
    remarks: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    cases: tuple[Case, ...] = ()
    excluded: tuple[str, ...] = ()
    shard: str | None = None
    cautions: tuple[str, ...] = ()
    # The one that was checked out, and those that it merges.
    commits: tuple[str, ...] = ()
    imported: tuple[str, ...] = ()
    # `setup` has run, or the checkout holds a package of the engine's.
    tests_checkout: bool = False
    # Each model's id, and its commit or hash, by its name. A run of one has the empty name.
    models: dict[str, tuple[str, ...]] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()
    complete: bool = True
    repeat: str = ""

    @property
    def is_no_verdict(self) -> bool:
        """A shard's failure is the run's, but its pass says nothing of the other shards."""
        return self.shard is not None and self.verdict == "pass"

    @property
    def tally(self) -> str:
        counts = Counter(case.status for case in self.cases)
        tally = ", ".join(f"{counts[s]} {s}" for s in STATUSES if counts[s]) or "no cases"
        return f"{tally}; {len(self.excluded)} excluded" if self.excluded else tally


def load_results(path: Path) -> Results:
    """`path` is results.json, or the folder that holds it."""
    path = path / "results.json" if path.is_dir() else path
    return results_from(_read(path), path)


def results_from(data: dict[str, Any], path: Path) -> Results:
    secrets, packages = find_secrets(), data.get("imported", ())

    def text(holder: dict[str, Any], key: str) -> str:
        return redact(holder.get(key) or "", secrets)

    cases = tuple(
        Case(
            case["id"],
            case["status"],
            case.get("target") or "",
            **{key: text(case, key) for key in _CASE_TEXTS},
            noise=tuple(Noise(*each) for each in case.get("noise", ())),
            seconds=_number(case.get("timing"), "seconds"),
            speed=_number(case.get("timing"), "tokens_per_second"),
            trouble=case.get("trouble"),
            tags=tuple(case.get("tags", ())),
            weaknesses=tuple(case.get("weaknesses", ())),
        )
        for case in data["cases"]
    )
    if data["verdict"] == "pass" and (flaw := next(_flaws_of_a_pass(data, cases), None)):
        raise InputError(f"{path}: verdict is 'pass' although {flaw}; run again")
    problems = tuple(redact(problem, secrets) for problem in data.get("problems", []))
    scopes: list[dict[str, str]] = [*data.get("problem_scopes", ()), *[{}] * len(problems)]
    findings = [text(finding, "text") for finding in data.get("findings", [])]
    remarks = (*findings, *problems) if data["verdict"] == "fail" else (*problems, *findings)
    return Results(
        verdict=data["verdict"],
        headline=text(data, "headline"),
        remarks=tuple(dict.fromkeys(filter(None, (text(data, "where"), *remarks)))),
        repeat=text(data, "repeat"),
        problems=tuple(
            Problem(problem, scope.get("model"), scope.get("target"))
            for problem, scope in zip(problems, scopes, strict=False)
        ),
        complete=data.get("complete", True),
        targets=tuple(
            ", ".join(filter(None, (text(target, key) for key in _TARGET_TEXTS)))
            for target in data.get("targets", [])
        ),
        cases=cases,
        excluded=tuple(data.get("excluded", ())),
        cautions=tuple(redact(caution, secrets) for caution in data.get("cautions", ())),
        commits=tuple(s for c in data.get("commits", ()) for s in (c["sha"], *c.get("merges", ()))),
        imported=tuple(f"{text(p, 'name')} from {text(p, 'path')}" for p in packages),
        tests_checkout=bool(data.get("setup"))
        or any(p.get("relation") != "none" for p in packages),
        models=_models(data),
        settings={n: redact(value, secrets) for n, value in data.get("settings", {}).items()},
        shard=data.get("shard")
        or next((m[1] for m in map(_SHARD_NOTE.match, data.get("notes", ())) if m), None),
    )


def _models(data: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    if isinstance(model := data.get("model"), dict):
        return {"": tuple(str(each) for each in model.values() if each)}
    settings, names = data.get("settings", {}), {case.get("model") for case in data["cases"]}
    return {
        name: tuple(filter(None, map(settings.get, (f"{name}: model", f"{name}: model files"))))
        for name in filter(None, names)
    }


def outdating_mistake(path: Path) -> str | None:
    """Say how a later command for the folder of these results was mistyped, if one was."""
    mark = (path if path.is_dir() else path.parent) / OUTDATED
    return mark.read_text("utf-8", "replace") if mark.is_file() else None


def current_results(path: Path) -> Results:
    """As `load_results`, but no pass that a later command for the same folder has outdated."""
    results = load_results(path)
    if results.verdict == "pass" and (why := outdating_mistake(path)) is not None:
        return Results("error", f"these results are older than a command that did not start: {why}")
    return results


def results_or_error(path: Path) -> Results:
    """A job with no readable results is reported as such, so that no earlier pass stands."""
    try:
        return current_results(path)
    except InputError as error:
        return Results("error", str(error))


def _number(holder: Any, name: str) -> float:
    value = holder.get(name) if isinstance(holder, dict) else None
    return float(value) if isinstance(value, int | float) and 0 < value < 1e12 else 0.0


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
    if all(case.status == "skip" for case in cases) and not data.get("shard"):
        yield "no case was judged"

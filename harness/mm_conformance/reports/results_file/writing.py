"""Turns a run's `Results` into the text of results.json."""

import json
from collections.abc import Sequence
from typing import Any

from mm_conformance.protocol.codec import json_leaf, to_data
from mm_conformance.reports.opening import opening
from mm_conformance.reports.parity import parities
from mm_conformance.reports.results_file import FORMAT
from mm_conformance.results.case import CaseResult, Finding
from mm_conformance.results.checks import CheckResult, Problem
from mm_conformance.results.measures import Noise
from mm_conformance.results.run import Results
from mm_conformance.results.serving import Serving


def results_json(results: Results) -> str:
    start, tested = opening(results), results.tested
    is_one_model = "" in tested.models
    head = {
        "format": FORMAT,
        "verdict": results.verdict,
        "headline": results.headline,
        "where": start and start.where,
        "repeat": start and start.repeat,
        "complete": results.complete,
        "model": to_data(tested.models.get("")),
        "model_identities": to_data(tested.models),
        "commits": to_data(tested.commits),
        "imported": to_data(tested.packages),
        "setup": tested.is_set_up,
        "cautions": results.cautions,
        "reference": to_data(tested.references[0]) if is_one_model and tested.references else None,
        "targets": [
            {**to_data(side), "verdict": results.verdict_of(side.name)} for side in tested.targets
        ],
        "models": results.models,
        "settings": tested.settings,
        "counts": results.counts,
        "parity": to_data(parities(results)),
        "serving": list(map(_serving, results.serving)),
        "samplers": to_data(results.samplers, json_leaf),
        "shard": results.shard,
        "excluded": results.excluded,
        "findings": list(map(_finding, results.findings)),
        "problems": [problem.text for problem in results.problems],
        "problem_scopes": list(map(_scope, results.problems)),
        "run_checks": {target: _checks(checks) for target, checks in results.checks.items()},
        "notes": results.notes,
        "seconds": {
            phase: round(results.seconds.get(phase, 0.0), 3)
            for phase in ("target", "reference", "diagnosis")
        },
    }
    # Each case takes one line. That is short enough to read, and `json` is several times slower
    # when it indents.
    cases = ",\n".join(f"    {json.dumps(_case(case))}" for case in results.cases)
    return f'{json.dumps(head, indent=2)[:-2]},\n  "cases": [\n{cases}\n  ]\n}}\n'


def _finding(finding: Finding) -> dict[str, Any]:
    example = finding.example
    return {
        **{name: getattr(finding, name) for name in ("text", "target", "stage", "cause", "cases")},
        "status": "fail" if example.status == "pass" else example.status,
        "module": example.module,
        "setting": example.setting,
        "tried": example.inquiry.tried,
        "out_of_time": example.inquiry.is_out_of_time,
        "repeat": example.repeat,
        "further": example.further,
    }


def _serving(serving: Serving) -> dict[str, Any]:
    """Return a target's entry in `serving`, which leaves the time line to report.html."""
    names = "target", "model", "requests", "wrong", "unanswered"
    return {
        **{name: getattr(serving, name) for name in names},
        "in_waves": serving.in_waves,
        "conditions": to_data(serving.conditions, json_leaf),
        "condition": serving.condition or None,
        "schedule": serving.schedule_file,
    }


def _scope(problem: Problem) -> dict[str, Any]:
    """Return a problem's entry in `problem_scopes`: the stored fields other than its text."""
    names = "model", "target", "verdict", "check", "bad_input", "repeat"
    return {name: getattr(problem, name) for name in names}


def _checks(checks: Sequence[CheckResult]) -> dict[str, Any]:
    """Return each check's status by its id, and what each check that could not run was lacking."""
    return {
        "checks": {check.id: check.status for check in checks},
        "not_run": {check.id: check.lacks for check in checks if check.status == "not-run"},
    }


def _case(case: CaseResult) -> dict[str, Any]:
    noise = case.worst_noise
    return {
        "id": case.id,
        "target": case.target,
        "model": case.model,
        "file": case.file,
        "line": case.line,
        "left_out": case.left_out,
        "tags": case.tags,
        "digest": case.digest,
        "answers": case.answers,
        "status": case.status,
        "reason": case.reason,
        "trouble": case.all_trouble,
        "awaits": case.awaits,
        **_checks(case.checks),
        "stage": case.stage,
        "cause": case.cause,
        "module": case.module,
        "setting": case.setting,
        "evidence": case.evidence or None,
        "ruled_out": case.ruled_out,
        "prompt": case.prompt or None,
        "figure": to_data(case.figure, json_leaf),
        "error": noise and round(noise.error, 6),
        "floor": noise and round(noise.floor, 6),
        "noise": [_noise(each) for each in case.noise if each.floor > 1e-12 and each.error < 1e12],
        "divergence": to_data(case.divergence, json_leaf),
        "text": case.text,
        "reference_text": case.reference_text,
        "depends_on_media": case.depends_on_media,
        "deterministic": case.deterministic,
        "routing": case.routing,
        "preempted": case.preempted,
        "weaknesses": case.weaknesses,
        "timing": to_data(case.timing, json_leaf),
        "repeat": case.repeat if case.is_red else None,
    }


def _noise(noise: Noise) -> list[Any]:
    return [float(f"{noise.error:.4g}"), float(f"{noise.floor:.4g}"), noise.steps, noise.source]

"""results.json. Within a format, fields are only ever added."""

import json
from typing import Any

from mm_conformance.judge.verdicts import CaseResult, Finding, Noise, Results
from mm_conformance.protocol.codec import digest, json_leaf, to_data
from mm_conformance.reports.context import Context
from mm_conformance.reports.details import BAD_STATUSES
from mm_conformance.reports.opening import opening
from mm_conformance.reports.parity import parities
from mm_conformance.reports.settings import settings_of

FORMAT = 1


def results_json(results: Results, context: Context) -> str:
    start = opening(results, context)
    head = {
        "format": FORMAT,
        "verdict": results.verdict,
        "headline": results.headline,
        "where": start and start.where,
        "repeat": start and start.repeat,
        "complete": results.complete,
        "model": context.config and {"id": context.config.model, "revision": context.revision},
        "commits": to_data(context.tested.commits),
        "imported": to_data(context.tested.packages),
        "setup": context.tested.is_set_up,
        "cautions": context.cautions(results),
        "reference": to_data(context.reference),
        "targets": [
            {**to_data(side), "verdict": results.verdict_of(side.name)} for side in context.targets
        ],
        "models": results.models,
        "settings": settings_of(context),
        "counts": results.counts,
        "parity": to_data(parities(results)),
        "shard": results.shard,
        "excluded": results.excluded,
        "findings": [_finding(finding, context) for finding in results.findings],
        "problems": [problem.text for problem in results.problems],
        "problem_scopes": [{"model": p.model, "target": p.target} for p in results.problems],
        "notes": results.notes,
        "seconds": {
            phase: round(results.seconds.get(phase, 0.0), 3)
            for phase in ("target", "reference", "diagnosis")
        },
    }
    # One case a line: short enough to read, and json is several times slower when it indents.
    cases = ",\n".join(f"    {json.dumps(_case(case, context))}" for case in results.cases)
    return f'{json.dumps(head, indent=2)[:-2]},\n  "cases": [\n{cases}\n  ]\n}}\n'


def _finding(finding: Finding, context: Context) -> dict[str, Any]:
    example = finding.example
    return {
        **{name: getattr(finding, name) for name in ("text", "target", "stage", "cause", "cases")},
        "status": "fail" if example.status == "pass" else example.status,
        "module": example.module,
        "setting": example.setting,
        "tried": example.inquiry.tried,
        "out_of_time": example.inquiry.is_out_of_time,
        "further": context.further_command(example),
    }


def _case(case: CaseResult, context: Context) -> dict[str, Any]:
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
        "trouble": case.way,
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
        "repeat": context.repeat_command(case) if case.status in BAD_STATUSES else None,
    }


def _noise(noise: Noise) -> list[Any]:
    """Its source is hashed, since it can hold a prompt."""
    source = f"{noise.source.partition(':')[0]}:{digest(noise.source)[:8]}"
    return [float(f"{noise.error:.4g}"), float(f"{noise.floor:.4g}"), noise.steps, source]

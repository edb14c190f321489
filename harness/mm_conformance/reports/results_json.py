"""results.json. Within a format, fields are only ever added."""

import json
from typing import Any

from mm_conformance.codec import json_leaf, to_data
from mm_conformance.judge.verdicts import CaseResult, Results
from mm_conformance.reports.context import Context
from mm_conformance.reports.details import BAD_STATUSES

FORMAT = 1


def results_json(results: Results, context: Context) -> str:
    head = {
        "format": FORMAT,
        "verdict": results.verdict,
        "complete": results.complete,
        "headline": results.headline,
        "model": context.config and {"id": context.config.model, "revision": context.revision},
        "reference": to_data(context.reference),
        "targets": [
            {**to_data(side), "verdict": results.verdict_of(side.name)} for side in context.targets
        ],
        "counts": results.counts,
        "shard": results.shard,
        "excluded": results.excluded,
        "findings": to_data(results.findings),
        "problems": [problem.text for problem in results.problems],
        "notes": results.notes,
        "seconds": {
            phase: round(results.seconds.get(phase, 0.0), 3)
            for phase in ("target", "reference", "diagnosis")
        },
    }
    # One case a line: short enough to read, and json is several times slower when it indents.
    cases = ",\n".join(f"    {json.dumps(_case(case, context))}" for case in results.cases)
    return f'{json.dumps(head, indent=2)[:-2]},\n  "cases": [\n{cases}\n  ]\n}}\n'


def _case(case: CaseResult, context: Context) -> dict[str, Any]:
    noise = case.worst_noise
    return {
        "id": case.id,
        "target": case.target,
        "file": case.file,
        "status": case.status,
        "reason": case.reason,
        "stage": case.stage,
        "cause": case.cause,
        "evidence": case.evidence or None,
        "ruled_out": case.ruled_out,
        "error": noise and round(noise.error, 6),
        "floor": noise and round(noise.floor, 6),
        "divergence": to_data(case.divergence, json_leaf),
        "text": case.text,
        "reference_text": case.reference_text,
        "depends_on_media": case.depends_on_media,
        "deterministic": case.deterministic,
        "routing": case.routing,
        "weaknesses": case.weaknesses,
        "timing": to_data(case.timing, json_leaf),
        "repeat": context.repeat_command(case) if case.status in BAD_STATUSES else None,
    }

"""Fills in the fields that an older results.json lacks, so that no other code knows old files."""

import re
from typing import Any

Data = dict[str, Any]

# An older file has no fields `shard` and `awaits`. A note and a case's reason tell them instead.
_SHARD_NOTE = re.compile(r"This is shard (\d+/(?!1\.)\d+)\.")
_AWAITED_BY_REASON = {"not run": "target", "not scored": "reference"}


def upgraded(data: Data) -> Data:
    """Return the data of a results.json, with the fields added that an older file lacks."""
    notes = map(_SHARD_NOTE.match, data.get("notes", ()))
    return data | {
        "shard": data.get("shard") or next((match[1] for match in notes if match), None),
        "model_identities": data.get("model_identities") or _model_identities(data),
        "problem_scopes": _problem_scopes(data),
        "findings": [
            {"repeat": _repeat_for(each["text"], data)} | each for each in data.get("findings", ())
        ],
        "cases": [
            {"trouble": None, "awaits": _AWAITED_BY_REASON.get(str(case.get("reason")))} | case
            for case in data["cases"]
        ],
    }


def _model_identities(data: Data) -> Data:
    if data.get("model"):
        return {"": data["model"]}
    settings, names = data.get("settings", {}), {case.get("model") for case in data["cases"]}
    return {
        name: {
            "id": settings.get(f"{name}: model"),
            "revision": settings.get(f"{name}: model files"),
        }
        for name in filter(None, names)
    }


def _problem_scopes(data: Data) -> list[Data]:
    """Return, for each problem in the data of a results.json, its fields other than its text.

    They come from the file's `problem_scopes`, with the verdict and the Repeat command filled in
    where an older file lacks them. A missing verdict is `fail` if the run fails although no case
    does, and otherwise `error`.
    """
    has_failing_case = any(case["status"] in ("fail", "xpass") for case in data["cases"])
    verdict = "fail" if data["verdict"] == "fail" and not has_failing_case else "error"
    scopes = iter(data.get("problem_scopes", ()))
    return [
        {"verdict": verdict, "repeat": _repeat_for(text, data)} | next(scopes, {})
        for text in data.get("problems", ())
    ]


def _repeat_for(text: str, data: Data) -> str | None:
    """Return the Repeat command that an older results.json has for a finding's or problem's `text`.

    Such a file has only one command for them all, which belongs to the text in its field `where`.
    Any other text gets None.
    """
    return data.get("repeat") if text == data.get("where") else None

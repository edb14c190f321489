"""What the page's script shows. Every case has a row; details and media go to the worst first."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mm_conformance.cases.model import Request
from mm_conformance.judge.case import judgements
from mm_conformance.judge.subject import Subject, subjects
from mm_conformance.judge.verdicts import CaseResult, Results
from mm_conformance.policy import Policy
from mm_conformance.recording.entries import Planned, preview_key
from mm_conformance.recording.file import Recording
from mm_conformance.reports.context import Context
from mm_conformance.reports.escape import shorten, visible
from mm_conformance.reports.html.answers import answer_data, number

_ALL_BYTES, _DETAIL_BYTES = 18_000_000, 8_000_000
# A cancelled job has only seconds left for its reports.
_MOST_DETAILED, _MOST_DETAILED_IF_CUT_SHORT = 1000, 200
_LONGEST_REASON, _LONGEST_TEXT = 300, 4000
_WORST_FIRST = ("fail", "xpass", "error", "xfail", "pass", "skip")
# A recording can come from a stranger.
_MEDIA_URI = re.compile(r"data:(image/(webp|png|jpeg)|audio/mpeg);base64,[A-Za-z0-9+/=]+")


@dataclass(frozen=True)
class PageData:
    """JSON texts."""

    cases: str
    details: str
    media: str
    left_out: tuple[str, ...]


def page_data(
    results: Results, context: Context, recording: Recording | None, policy: Policy
) -> PageData:
    by_id: dict[str, list[CaseResult]] = {}
    for case in results.cases:
        by_id.setdefault(case.id, []).append(case)
    groups = _worst_first(list(by_id.values()))
    position = {group[0].id: index for index, group in enumerate(groups)}
    cases = _json(
        {
            "targets": [visible(target) for target in results.targets],
            "rows": list(map(_row, groups)),
            "findings": [[position[name] for name in f.cases] for f in results.findings],
        }
    )
    if recording is None:
        return PageData(cases, "[]", _json({"uris": [], "previews": {}}), ())
    most = _MOST_DETAILED if results.complete else _MOST_DETAILED_IF_CUT_SHORT
    details, keys = _details(groups[:most], context, recording, subjects(recording, policy))
    room = _ALL_BYTES - len(cases) - sum(map(len, details))
    media, dropped = _media(keys if recording.header.config.embed_media else [], recording, room)
    left_out = []
    if missing := len(groups) - sum(text != "null" for text in details):
        left_out.append(f"the prompts and answers of {missing:,} of {len(groups):,} cases")
    if dropped:
        left_out.append(f"{dropped:,} of {len(keys):,} pictures, clips and sounds")
    return PageData(cases, f"[{','.join(details)}]", media, tuple(left_out))


def _worst_first(groups: list[list[CaseResult]]) -> list[list[CaseResult]]:
    """Within a status, one case of each diagnosis leads, so that none is crowded out."""
    leaders = {
        (case.target, case.status, case.stage, case.cause): case.id
        for group in reversed(groups)
        for case in group
        if case.finished
    }
    leading = {name for (_, status, *_), name in leaders.items() if status in _WORST_FIRST[:3]}

    def rank(group: list[CaseResult]) -> tuple[bool, int]:
        ranks = (_WORST_FIRST.index(c.status) if c.finished else len(_WORST_FIRST) for c in group)
        return group[0].id not in leading, min(ranks)

    return sorted(groups, key=rank)


def _row(group: Sequence[CaseResult]) -> dict[str, Any]:
    return {
        "id": visible(group[0].id),
        "tags": [visible(tag) for tag in group[0].tags],
        "results": [
            [
                case.status,
                case.worst_noise and number(case.worst_noise.ratio),
                _text(case.reason, _LONGEST_REASON),
                case.stage,
                case.cause,
            ]
            for case in group
        ],
    }


def _details(
    groups: Sequence[Sequence[CaseResult]],
    context: Context,
    recording: Recording,
    everyone: Sequence[Subject],
) -> tuple[list[str], list[str]]:
    """A JSON text for each case, and the keys of their previews."""
    texts, keys, room = [], dict[str, None](), _DETAIL_BYTES
    by_label = {subject.target.label: subject for subject in everyone}
    for group in groups:
        entries = recording.entries_of(group[0].id)
        case = next((entry.content for entry in entries if isinstance(entry, Planned)), None)
        requests, outcomes = case.requests if case else (), []
        for result in group:
            judged = case and judgements(case, entries, by_label[result.target], result.attempt)
            outcomes.append(
                _outcome(result, context) | {"answers": [*map(answer_data, judged or ())]}
            )
        text = _json({"requests": [*map(_request, requests)], "outcomes": outcomes})
        if len(text) > room:
            if room < _DETAIL_BYTES // 2:
                break
            text, requests = "null", ()  # One huge case must not cost the rest their place.
        room -= len(text)
        texts.append(text)
        keys |= {preview_key(a, r.resize_factor): None for r in requests for a in r.assets}
    return texts, list(keys)


def _outcome(case: CaseResult, context: Context) -> dict[str, Any]:
    return {
        "reason": _text(case.reason),
        "evidence": _text(case.evidence),
        "ruledOut": [_text(name) for name in case.ruled_out],
        "request": case.request,
        "seconds": case.timing and number(case.timing.seconds),
        "idle": case.depends_on_media is False,
        "unsteady": case.deterministic is False,
        "log": visible(case.log_tail[-_LONGEST_TEXT:]),
        "repeat": visible(context.repeat_command(case) or ""),
    }


def _request(request: Request) -> dict[str, Any]:
    return {
        "messages": [
            [_text(m.role), [_text(part) if isinstance(part, str) else part for part in m.parts]]
            for m in request.messages
        ],
        "assets": [
            [_text(asset.name), asset.modality, preview_key(asset, request.resize_factor)]
            for asset in request.assets
        ],
        "resize": number(request.resize_factor),
    }


def _media(keys: Sequence[str], recording: Recording, room: int) -> tuple[str, int]:
    """Each URI once, and how many previews did not fit."""
    numbers: dict[str, int] = {}
    previews: dict[str, list[int]] = {}
    dropped = 0
    for key in keys:
        uris = [uri for uri in recording.preview(key) if _MEDIA_URI.fullmatch(uri)]
        size = sum(len(uri) for uri in set(uris) if uri not in numbers)
        if size > max(room, 0):
            dropped += 1
        elif uris:
            room -= size + len(key)
            previews[key] = [numbers.setdefault(uri, len(numbers)) for uri in uris]
    return _json({"uris": list(numbers), "previews": previews}), dropped


def _text(text: str, limit: int = _LONGEST_TEXT) -> str:
    return visible(shorten(text, limit))


def _json(data: Any) -> str:
    """With no `<`, nothing can end the script element that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")

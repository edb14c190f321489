"""Builds the JSON data that the script of report.html shows.

Every case gets a row in the list. The page's size is limited, so the worst cases are the first to
get their prompts, answers and media.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mm_conformance.cases.model import Case, Request
from mm_conformance.judge.attempt import judgements
from mm_conformance.judge.sampling.words import spelt
from mm_conformance.judge.serving.outcomes import OutcomeJudge
from mm_conformance.judge.subject import Subject, subjects
from mm_conformance.protocol.query import Message
from mm_conformance.recording.entries import CaseEntry, Planned, preview_key
from mm_conformance.recording.file import Recording
from mm_conformance.reports.escape import shorten, visible
from mm_conformance.reports.html.answers import answer_data, number
from mm_conformance.reports.html.prose import code_apart
from mm_conformance.results.case import CaseResult
from mm_conformance.results.run import Results
from mm_conformance.results.statuses import WORST_FIRST, rank

_ALL_BYTES, _DETAIL_BYTES = 18_000_000, 8_000_000
# The number of cases that get details. A run that was cut short gets fewer, since a cancelled job
# has only seconds left for its reports.
_MOST_DETAILED, _MOST_DETAILED_IF_CUT_SHORT = 1000, 200
_LONGEST_REASON, _LONGEST_TEXT = 300, 4000
# The fields that change a request's prompt, besides its messages, by their names in a case file.
_SHOWN_FIELDS = {
    "prompt_template": "templates",
    "placeholder": "placeholders",
    **{name: name for name in ("tools", "chat_template_kwargs", "processor_options", "lora")},
    **{name: name for name in ("add_generation_prompt", "continue_final_message")},
}
# Only media of these forms are embedded, since a recording can come from a stranger.
_MEDIA_URI = re.compile(r"data:(image/(webp|png|jpeg)|audio/mpeg);base64,[A-Za-z0-9+/=]+")


@dataclass(frozen=True)
class PageData:
    """The three JSON texts that are embedded in report.html, and what did not fit into them."""

    cases: str
    """JSON with the targets, the findings, and a row for each case in the page's list."""
    details: str
    """A JSON list of the cases' prompts, answers and diagnoses, in the order of the page's rows.

    To keep the page small, the list may end early, and has null for a case that is too large.
    """
    media: str
    """JSON with the previews of the pictures, videos and audio clips, as data URIs."""
    left_out: tuple[str, ...]
    """Phrases that tell the reader what was left out to keep the page small."""


Recordings = Mapping[str, Recording]
"""The recording of each model, by the model's name. In a run of one model, the name is empty."""


def page_data(results: Results, recordings: Recordings) -> PageData:
    by_id: dict[str, list[CaseResult]] = {}
    biased = {(case.id, case.target): case for case in results.biased}
    for case in results.cases:
        by_id.setdefault(case.id, []).append(biased.get((case.id, case.target), case))
    groups = _worst_first(
        [_one_for_each_target(results.targets, group) for group in by_id.values()]
    )
    position = {group[0].id: index for index, group in enumerate(groups)}
    cases = _json(
        {
            "targets": [visible(target) for target in results.targets],
            "rows": list(map(_row, groups)),
            "findings": [
                {"text": _text(finding.text), "rows": [position[name] for name in finding.cases]}
                for finding in results.findings
            ],
        }
    )
    if not recordings:
        return PageData(cases, "[]", _json({"uris": [], "previews": {}}), ())
    most = _MOST_DETAILED if results.complete else _MOST_DETAILED_IF_CUT_SHORT
    details, keys = _details(groups[:most], recordings)
    room = _ALL_BYTES - len(cases) - sum(map(len, details))
    media, dropped = _media(keys, room)
    left_out = []
    if missing := len(groups) - sum(text != "null" for text in details):
        left_out.append(f"the prompts and answers of {missing:,} of {len(groups):,} cases")
    if dropped:
        left_out.append(f"{dropped:,} of {len(keys):,} pictures, videos and audio clips")
    return PageData(cases, f"[{','.join(details)}]", media, tuple(left_out))


def _one_for_each_target(targets: Sequence[str], group: list[CaseResult]) -> list[CaseResult]:
    """Return one case's results, `group`, in the order of `targets`.

    The models of a run need not have the same targets, so a target with no result gets a stand-in
    whose `target` is empty. The page shows nothing for that.
    """
    first, own = group[0], {case.target: case for case in group}
    other = CaseResult(first.id, "", "skip", "", tags=first.tags, model=first.model)
    return [own.get(target, other) for target in targets]


def _worst_first(groups: list[list[CaseResult]]) -> list[list[CaseResult]]:
    """Sort the cases, each given as its results on all targets, with the worst status first.

    One case of each kind of failure goes before all others, so that no kind is crowded out.
    Unfinished cases go last.
    """
    leaders = {
        case.failure: case.id
        for group in reversed(groups)
        for case in group
        if case.finished and case.is_red
    }
    leading = set(leaders.values())

    def place(group: list[CaseResult]) -> tuple[bool, int]:
        ranks = (rank(c.status) if c.finished else len(WORST_FIRST) for c in group)
        return group[0].id not in leading, min(ranks)

    return sorted(groups, key=place)


def _row(group: Sequence[CaseResult]) -> dict[str, Any]:
    return {
        "id": visible(group[0].id),
        "ownId": visible(group[0].own_id) if group[0].model else None,
        "file": _text(group[0].file or "", _LONGEST_REASON),
        "tags": [visible(tag) for tag in group[0].tags],
        "results": [
            {
                "status": case.status,
                "figure": case.figure and case.figure.spelt,
                "reason": _prose(case.reason, _LONGEST_REASON),
                "stage": case.stage,
                "cause": case.cause,
            }
            if case.target
            else None
            for case in group
        ],
    }


def _details(
    groups: Sequence[Sequence[CaseResult]], recordings: Recordings
) -> tuple[list[str], dict[str, Recording]]:
    """Return the prompts and answers of the cases as JSON texts, and the previews that they need.

    Each of `groups` holds one case's results on all targets. The texts follow that order, and end
    when their 8 MB of room is used up. A case that does not fit gets "null" if at least half of the
    room is still free, and otherwise ends the list. The dict maps the key of each media preview to
    the recording that holds it.
    """
    texts, keys, room = [], dict[str, Recording](), _DETAIL_BYTES
    everyone = {
        (model, subject.target.label): subject
        for model, recording in recordings.items()
        for subject in subjects(recording, recording.header.config.policy)
    }
    for group in groups:
        recording = recordings[model := group[0].model or ""]
        entries = recording.entries_of(group[0].own_id)
        case = next((entry.content for entry in entries if isinstance(entry, Planned)), None)
        requests, outcomes = case.requests if case else (), []
        for result in group:
            subject = everyone.get((model, result.target))
            answers = (
                _answers(result, case, entries, subject, recording) if case and subject else []
            )
            outcomes.append(_outcome(result) | {"answers": answers})
        text = _json({"requests": [*map(_request, requests)], "outcomes": outcomes})
        if len(text) > room:
            if room < _DETAIL_BYTES // 2:
                break
            text, requests = "null", ()  # Skip one huge case, so that later cases still fit.
        room -= len(text)
        texts.append(text)
        shown = requests if recording.header.config.embed_media else ()
        keys |= {preview_key(a, r.resize_factor): recording for r in shown for a in r.assets}
    return texts, keys


def _answers(
    result: CaseResult,
    case: Case,
    entries: Sequence[CaseEntry],
    subject: Subject,
    recording: Recording,
) -> list[dict[str, Any] | None]:
    """Return the data of the answer to each of the case's requests, or none if there are none.

    Under `stress`, that is each request's worst answer, and None for a request that had no answer.
    """
    if not result.served:
        judged = judgements(case, entries, subject, result.attempt) or ()
        return [answer_data(judgement, subject.standard(case)) for judgement in judged]
    answers: list[dict[str, Any] | None] = [None] * len(case.requests)
    judge = OutcomeJudge(recording, subject)
    for position, index in result.served:
        served = recording.burst_at(position)
        worst = judge.judge(served.burst.arrivals[index], served.outcomes[index])
        if worst and worst.judgement:
            answers[worst.arrival.request] = answer_data(worst.judgement, worst.standard)
    return answers


def _outcome(case: CaseResult) -> dict[str, Any]:
    return {
        "reason": _prose(case.reason),
        "evidence": _prose(case.evidence),
        "change": _prose(case.inquiry.change),
        "tried": [_prose(step) for step in case.inquiry.tried],
        "traced": visible(case.inquiry.traced),
        "module": _text(case.module or ""),
        "modules": [
            [_text(p.module), p.kind, number(p.ratio), p.spelt, index == case.inquiry.suspect]
            for index, p in enumerate(case.inquiry.points)
            if p.kind != "input" or p.ratio
        ],
        "further": visible(case.further or ""),
        "request": case.request,
        "seconds": case.timing and number(case.timing.seconds),
        "idle": case.depends_on_media is False,
        "unsteady": case.deterministic is False,
        "log": visible((case.withheld or case.log_tail)[-_LONGEST_TEXT:]),
        "repeat": visible(case.repeat or ""),
    }


def _request(request: Request) -> dict[str, Any]:
    return {
        "messages": [
            [_text(m.role), [_ends(part) if isinstance(part, str) else part for part in _parts(m)]]
            for m in request.messages
        ],
        "assets": [
            [_text(asset.name), asset.modality, preview_key(asset, request.resize_factor)]
            for asset in request.assets
        ],
        "sampling": _text(spelt(request.sampling)) if request.sampling else "",
        "fields": [
            [name, _ends(json.dumps(value, ensure_ascii=False))]
            for name, field in _SHOWN_FIELDS.items()
            if (value := getattr(request, field)) not in (None, (), {})
        ],
        "resize": number(request.resize_factor),
    }


def _parts(message: Message) -> list[str | int]:
    """Return a turn's content, followed by any other fields that it has, such as `tool_calls`."""
    details = json.dumps(message.details, ensure_ascii=False)
    return [*message.parts, *([f"\n{details}"] if message.details else [])]


def _media(keys: Mapping[str, Recording], room: int) -> tuple[str, int]:
    """Return the media previews that fit into `room` bytes as JSON, and how many did not fit.

    `keys` maps each preview's key to the recording that holds it. Equal URIs are stored only once.
    A URI is left out unless it is a `data:` URI of a known picture or audio type.
    """
    numbers: dict[str, int] = {}
    previews: dict[str, tuple[list[int], str]] = {}
    dropped = 0
    for key, recording in keys.items():
        preview = recording.preview(key)
        uris = [uri for uri in preview.uris if _MEDIA_URI.fullmatch(uri)]
        size = sum(len(uri) for uri in set(uris) if uri not in numbers)
        if size > max(room, 0):
            dropped += 1
        elif uris:
            room -= size + len(key)
            previews[key] = (
                [numbers.setdefault(uri, len(numbers)) for uri in uris],
                _text(preview.share),
            )
    return _json({"uris": list(numbers), "previews": previews}), dropped


def _text(text: str, limit: int = _LONGEST_TEXT) -> str:
    return visible(shorten(text, limit))


def _prose(text: str, limit: int = _LONGEST_TEXT) -> list[str]:
    return code_apart(_text(text, limit))


def _ends(text: str) -> str | list[str | int]:
    """Return a piece of a prompt whole, or as its start, the length of its middle, and its end.

    The end is kept because a long prompt usually has its question there.
    """
    half = _LONGEST_TEXT // 2
    if len(text) <= _LONGEST_TEXT:
        return visible(text)
    return [visible(text[:half]), len(text) - _LONGEST_TEXT, visible(text[-half:])]


def _json(data: Any) -> str:
    """Return compact JSON with every `<` escaped, so that it cannot end its script element."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")

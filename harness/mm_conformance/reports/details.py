"""Describes a failing case in plain text, for the terminal, junit.xml and summary.md."""

import itertools
import math
from collections.abc import Iterator

from mm_conformance.reports.escape import shorten
from mm_conformance.results.case import CaseResult
from mm_conformance.results.measures import Candidate, Divergence

_TEXT_BEFORE = 240
_LONGEST_ANSWER = 2000


def details(case: CaseResult) -> str:
    """Describe in several lines what went wrong with a case, and how to look into the failure."""
    return "\n".join(_lines(case))


def _lines(case: CaseResult) -> Iterator[str]:
    """Yield the lines that describe a failing case.

    The first lines say what is wrong and, if that is known, where to look and how to repeat the
    failure. The prompt, the answer, the end of the log and the diagnosis's steps follow, where the
    case has them. The prompt and the answer are left out if the request is private.
    """
    reason, *rest = case.reason.split("\n")
    yield reason
    yield from _where(case)
    if case.repeat:
        yield f"Repeat: {case.repeat}"
    yield from rest
    if case.left_out:
        yield f"Left out of the request: {', '.join(case.left_out)}."
    if not case.is_private:
        yield from _prompt_and_answer(case)
    elif case.line:
        yield "The request is private. report.html has its text, and --show-requests puts it here."
    if case.log_tail:
        yield from ("", "The end of its log:", case.log_tail)
    if case.inquiry.tried:
        yield from ("", "What the diagnosis did:")
        yield from (f"- {step}" for step in case.inquiry.tried)
    if case.further:
        yield f"Go further: {case.further}"


def _prompt_and_answer(case: CaseResult) -> Iterator[str]:
    if case.prompt:
        yield from ("", f"Prompt: {case.prompt!r}")
    if case.divergence:
        yield from _divergence(case.divergence)
    if case.reference_text is not None:
        yield ""
        yield f"Target's answer:    {shorten(repr(case.text), _LONGEST_ANSWER)}"
        yield f"Reference's answer: {shorten(repr(case.reference_text), _LONGEST_ANSWER)}"


def _where(case: CaseResult) -> Iterator[str]:
    """Yield at most one line on where to look for a case's fault.

    The line gives the diagnosed stage and cause, or says that no stage was shown, or points to the
    log. It also names any setting with which the target conforms.
    """
    sentences = []
    if case.stage:
        cause = f", cause {case.cause}" if case.cause else ""
        sentences.append(f"Stage {case.stage}{cause}: {case.evidence}.")
    elif case.inquiry.tried:
        sentences.append(f"No stage could be shown: {case.inquiry.modules or 'see below'}.")
    elif case.log_tail:
        sentences.append("Look at the end of its log, below. All of it is in logs/.")
    if case.inquiry.change:
        sentences.append(f"It conforms {case.inquiry.change}, and fails again when that is undone.")
    yield from filter(None, [" ".join(sentences)])


def _divergence(place: Divergence) -> Iterator[str]:
    """Yield the lines that show the step at which an answer first goes wrong.

    They give the text before that step, and a table of the target's and the reference's best tokens
    there, with their logprobs.
    """
    before = place.text_before
    before = before if len(before) <= _TEXT_BEFORE else "…" + before[-_TEXT_BEFORE:]
    yield f"First bad step: {place.step}, " + (f"after {before!r}" if before else "at the start")
    yield f"  {'target':<32}reference"
    for ours, theirs in itertools.zip_longest(place.target, place.reference):
        yield f"  {_candidate(ours):<32}{_candidate(theirs)}".rstrip()


def _candidate(candidate: Candidate | None) -> str:
    if candidate is None:
        return ""
    number = "" if math.isnan(candidate.logprob) else f"{candidate.logprob:.3f}"
    return f"{number:>8} {shorten(repr(candidate.token), 22)}"

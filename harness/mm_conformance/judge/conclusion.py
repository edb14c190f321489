"""Turns what the checks have found in one attempt into its status and its reason."""

from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.judge.checks.check import Checked, Found
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Flaw, Problem, Weakness
from mm_conformance.settings.policy import SAMPLER, WEAKNESSES, Policy

_MODEL_CONFORMS = "the model's own numbers agree with the reference's"
_MODEL_UNSEEN = "the target gave too few logprobs to rule out that the model is wrong instead"
_UNMEASURED = Problem(
    "error",
    "the reference refused to measure its prompt, so it was not sent at its exact length. The "
    "reference's log says why. Start a new run once that is mended.",
    summary="a prompt could not be given its exact length",
)


def failed(result: CaseResult, case: Case, flaw: Flaw) -> CaseResult:
    """Return the result marked as failed because of this flaw, with the reason filled in.

    A flaw of the sampler also gives the result its stage.
    """
    count = len(case.requests)
    place = f"request {flaw.request + 1} of {count}: " if count > 1 else ""
    text = (flaw.without_quotes if result.is_private else None) or flaw.text
    if flaw.kind == SAMPLER:
        evidence = _MODEL_UNSEEN if "tokens-only" in result.weaknesses else _MODEL_CONFORMS
        result = replace(result, stage=SAMPLER, evidence=evidence, mistake=flaw.symptom)
    return replace(
        result,
        status="fail",
        flaw=flaw,
        request=flaw.request,
        figure=flaw.figure,
        reason=place + text,
        trouble=flaw.trouble,
    )


def concluded(result: CaseResult, case: Case, found: Sequence[Found], policy: Policy) -> CaseResult:
    """Return the attempt's result with the status that follows from what the checks found.

    The first flaw makes the attempt fail. Without a flaw, the first problem gives its verdict.
    Without either, a weakness that the policy does not accept makes the attempt an error, except
    for `all-spikes`. Otherwise the attempt passes. A missed exact length counts as a problem.
    """
    found = [*found, _UNMEASURED] if case.is_unmeasured else found
    weaknesses = sorted({each.id for each in found if isinstance(each, Weakness)})
    result = replace(result, weaknesses=tuple(weaknesses))
    if flaw := next((each for each in found if isinstance(each, Flaw)), None):
        return failed(result, case, flaw)
    if problem := next((each for each in found if isinstance(each, Problem)), None):
        return replace(
            result,
            status=problem.verdict,
            reason=problem.text,
            trouble=problem.summary,
            bad_input=problem.bad_input,
        )
    for name in weaknesses:
        # A healthy engine has a few answers of all spikes, so the check `few-spikes` counts them.
        if name not in (*policy.accept, "all-spikes"):
            trouble = f"the evidence is weak ({name})"
            return replace(result, status="error", reason=weak_evidence(name), trouble=trouble)
    return replace(result, status="pass")


def with_inexcusable(attempt: CaseResult, checks: Sequence[Checked]) -> CaseResult:
    """Add to an attempt the findings of checks that no known failure excuses, such as budgets.

    A flaw makes the attempt fail, even if a known failure had excused it. Without a flaw, a problem
    gives its verdict. Call this after known failures have been applied. An attempt that already
    fails is unchanged.
    """
    if attempt.status == "fail":
        return attempt
    found = [(each, check.inexcusable) for check in checks for each in check.found]
    for each, why in found:
        if isinstance(each, Flaw):
            reason = f"{each.text}. {why}" if attempt.status == "xfail" else each.text
            return replace(
                attempt, status="fail", flaw=each, figure=None, reason=reason, trouble=each.trouble
            )
    for each, _ in found:
        if isinstance(each, Problem):
            return replace(attempt, status=each.verdict, reason=each.text)
    return attempt


def weak_evidence(name: str) -> str:
    """Return the text that explains the weakness with this id, and says how to accept it."""
    return f"weak evidence: {WEAKNESSES[name]}. If that is enough for you, pass --accept {name}."

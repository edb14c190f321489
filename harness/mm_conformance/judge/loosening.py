"""Says how a run's rule differs from the default one, so that every report can show it."""

from collections.abc import Iterator, Sequence

from mm_conformance.cases.model import Case
from mm_conformance.judge.notes import first_few
from mm_conformance.settings.policy import Policy


def has_own_rule(case: Case, policy: Policy) -> bool:
    """Return whether the case raises the tolerance or `top_k`, or sets any check but `noise`."""
    is_wider = (case.tolerance or 1) > 1 or (case.top_k or 0) > policy.top_k
    return is_wider or case.check not in (None, "noise")


def loosened(policy: Policy, with_own_rule: Sequence[str]) -> Iterator[str]:
    """Yield up to two sentences on how the run's rule differs from the default rule.

    One lists the policy's `--tolerance`, `--check` and `--accept` flags, even a stricter tolerance.
    The other names the first few of `with_own_rule`, the ids of the cases that loosen the limits or
    set another check themselves.
    """
    flags = [f"--accept {name}" for name in policy.accept]
    if policy.check != "noise":
        k = f" --top-k {policy.top_k}" if policy.check == "top-k" else ""
        flags.insert(0, f"--check {policy.check}{k}")
    if policy.tolerance != 1:
        flags.insert(0, f"--tolerance {policy.tolerance:g}")
    if flags:
        yield f"This verdict was not reached by the default rule, but with {' '.join(flags)}."
    if with_own_rule:
        yield f"These cases set their own tolerance or check: {first_few(with_own_rule)}."

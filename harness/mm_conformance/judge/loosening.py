"""Says how a run's rule differs from the default one, so that every report can show it."""

from collections.abc import Iterator, Sequence

from mm_conformance.cases.model import Case
from mm_conformance.judge.notes import some
from mm_conformance.settings.policy import Policy


def has_own_rule(case: Case, policy: Policy) -> bool:
    is_wider = (case.tolerance or 1) > 1 or (case.top_k or 0) > policy.top_k
    return is_wider or case.check not in (None, "noise")


def loosened(policy: Policy, with_own_rule: Sequence[str]) -> Iterator[str]:
    """`with_own_rule` holds the ids of the cases that set a tolerance or a check themselves."""
    flags = [f"--accept {name}" for name in policy.accept]
    if policy.check != "noise":
        k = f" --top-k {policy.top_k}" if policy.check == "top-k" else ""
        flags.insert(0, f"--check {policy.check}{k}")
    if policy.tolerance != 1:
        flags.insert(0, f"--tolerance {policy.tolerance:g}")
    if flags:
        yield f"This verdict is not by the default rule, but with {' '.join(flags)}."
    if with_own_rule:
        yield f"These cases set their own tolerance or check: {some(with_own_rule)}."

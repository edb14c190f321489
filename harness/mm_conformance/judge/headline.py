"""A run's verdict in one line, with the reason that it is red."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mm_conformance.judge.verdicts import CaseResult, Results

_LEADS = {"fail": "Does not conform", "error": "Could not be judged", "pass": "Conforms"}
_MOST_REASONS, _LONGEST_REASON = 2, 160


def headline(results: "Results") -> str:
    red, *others = _leads(results)
    if reason := results.reason:
        red += f", where {reason}" if results.models else f": {reason}"
    lead = "; ".join([red, *others])
    tally = ", ".join(f"{count} {status}" for status, count in results.counts.items() if count)
    tally += f"; {len(results.excluded)} excluded" if results.excluded else ""
    return f"{lead} ({tally})" if tally else lead


def reason_for(results: "Results") -> str:
    """Empty for a run that passes."""
    reasons = list(dict.fromkeys(_reasons(results)))
    more = ", and more" * (len(reasons) > _MOST_REASONS)
    return "; ".join(reasons[:_MOST_REASONS]) + more


def counted(count: int) -> str:
    return "1 case" if count == 1 else f"{count:,} cases"


def _reasons(results: "Results") -> Iterator[str]:
    """Only those that give the run its verdict."""
    verdict = results.verdict
    statuses = {"fail": ("fail", "xpass"), "error": ("error",)}.get(verdict, ())
    # Of several targets, the headline names the first that fails.
    named = next((t for t in results.targets if results.verdict_of(t) == "fail"), None)
    named = None if results.models else named
    red = [c for c in results.cases if c.status in statuses and named in (None, c.target)]
    problems = [
        p.summary or _first_sentence(p.text)
        for p in results.problems
        if p.verdict == verdict and (not named or p.target in (None, named))
    ]
    # A case is red on each of its targets, and is counted once.
    troubles = Counter(trouble for trouble, _ in {(_trouble(case), case.id): 0 for case in red})
    of_cases = [f"{trouble} in {counted(count)}" for trouble, count in troubles.most_common()]
    yield from (*of_cases, *problems) if verdict == "fail" else (*problems, *of_cases)


def _trouble(case: "CaseResult") -> str:
    if case.status == "xpass":
        return "a known failure passes"
    if case.status == "fail":
        return case.trouble or "the answer differs from the reference"
    return case.trouble or "there is no result"


def _first_sentence(text: str) -> str:
    sentence = text.partition("\n")[0].partition(". ")[0].rstrip(".")
    return sentence if len(sentence) <= _LONGEST_REASON else f"{sentence[:_LONGEST_REASON]}…"


def _leads(results: "Results") -> list[str]:
    """The first is that which the reason is for."""
    verdict, models = results.verdict, results.models
    if results.shard and verdict == "pass":
        return [f"Nothing fails in shard {results.shard}, which is no verdict"]
    groups = {v: [name for name in models if models[name] == v] for v in _LEADS}
    leads = [f"{_LEADS[v]}: {', '.join(names)}" for v, names in groups.items() if names]
    return leads or [_lead_of_targets(results)]


def _lead_of_targets(results: "Results") -> str:
    verdict, targets = results.verdict, results.targets
    verdicts = [results.verdict_of(target) for target in targets] if len(targets) > 1 else []
    if verdicts and verdict == "fail":
        first = verdicts.index("fail")
        verb = "" if verdicts[:first][-1:] == ["pass"] else " conform"
        last = f"{targets[first]} is the first that does not{verb}"
        return "; ".join([*_rungs(targets[:first], verdicts), last])
    if "pass" in verdicts:
        return "; ".join(_rungs(targets, verdicts)) + ("" if results.complete else "; incomplete")
    return _LEADS[verdict] + ("" if results.complete else ", incomplete")


def _rungs(targets: Sequence[str], verdicts: Sequence[str]) -> list[str]:
    return [f"{t} {_LEADS[verdict].lower()}" for t, verdict in zip(targets, verdicts, strict=False)]

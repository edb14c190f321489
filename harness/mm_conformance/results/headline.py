"""Words a run's verdict in one line, with the reason if the run does not pass."""

from collections import Counter
from collections.abc import Mapping, Sequence

from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem
from mm_conformance.results.statuses import Verdict, rank, verdict_for

_LEADS: dict[Verdict, str] = {
    "fail": "Does not conform",
    "error": "Could not be judged",
    "pass": "Conforms",
}
_MOST_REASONS, _LONGEST_REASON = 2, 160


def leads_for_models(verdicts: Mapping[str, Verdict]) -> list[str]:
    """Return a phrase for each verdict that some model has, such as "Conforms: a, b".

    `verdicts` has each model's verdict by its name. The worst verdict comes first.
    """
    return [
        f"{_LEADS[verdict]}: {', '.join(name for name in verdicts if verdicts[name] == verdict)}"
        for verdict in sorted(set(verdicts.values()), key=rank)
    ]


def lead_for_targets(verdict: Verdict, by_target: Mapping[str, Verdict], *, complete: bool) -> str:
    """Return the headline's opening words, such as "Conforms" or "Does not conform".

    With several targets, the words say how each has fared, up to the first target that fails. If no
    target could be judged, they only say that. Unless a failing target is named, the words also say
    if the run is not `complete`.
    """
    targets, verdicts = list(by_target), list(by_target.values())
    each = [f"{target} {_LEADS[by_target[target]].lower()}" for target in targets]
    if len(targets) > 1 and verdict == "fail":
        first = verdicts.index("fail")
        verb = "" if verdicts[:first][-1:] == ["pass"] else " conform"
        return "; ".join([*each[:first], f"{targets[first]} is the first that does not{verb}"])
    if len(targets) > 1 and "pass" in verdicts:
        return "; ".join(each if complete else [*each, "incomplete"])
    return _LEADS[verdict] if complete else f"{_LEADS[verdict]}, incomplete"


def reason_for(verdict: Verdict, cases: Sequence[CaseResult], problems: Sequence[Problem]) -> str:
    """Sum up, in a few words, the cases and problems that cause this verdict.

    At most two reasons are given, and ", and more" stands for any others. The text is empty for a
    pass.
    """
    red = [case for case in cases if case.is_red and verdict_for(case.status) == verdict]
    # A case that is red on several targets is counted once.
    troubles = Counter(trouble for trouble, _ in dict.fromkeys((_trouble(c), c.id) for c in red))
    of_cases = [f"{trouble} in {counted(count)}" for trouble, count in troubles.most_common()]
    of_run = [p.summary or _first_sentence(p.text) for p in problems if p.verdict == verdict]
    reasons = list(dict.fromkeys(of_cases + of_run if verdict == "fail" else of_run + of_cases))
    more = ", and more" if len(reasons) > _MOST_REASONS else ""
    return "; ".join(reasons[:_MOST_REASONS]) + more


def counted(count: int) -> str:
    """Return "1 case", "2 cases" and so on."""
    return "1 case" if count == 1 else f"{count:,} cases"


def _trouble(case: CaseResult) -> str:
    if case.status == "xpass":
        return "a known failure passes"
    if case.status == "fail":
        return case.trouble or "the answer differs from the reference"
    return case.trouble or "there is no result"


def _first_sentence(text: str) -> str:
    sentence = text.partition("\n")[0].partition(". ")[0].rstrip(".")
    return sentence if len(sentence) <= _LONGEST_REASON else f"{sentence[:_LONGEST_REASON]}…"

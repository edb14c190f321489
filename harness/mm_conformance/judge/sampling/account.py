"""Sums up what a run has shown of a target's sampler and of its speculation, for the reports."""

import functools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from mm_conformance.cases.model import Case
from mm_conformance.judge.checks.observed import TargetRun
from mm_conformance.judge.checks.sampler import untested
from mm_conformance.judge.sampling.bets import visible_percent
from mm_conformance.recording.entries import Answered, CaseEntry
from mm_conformance.results.sampling import SamplerAccount, independent

_UNTESTED = {
    "stop": "reached a `stop` string",
    "stop_token_ids": "reached one of its stop_token_ids",
    "min_tokens": "was about to end before its min_tokens",
}


@dataclass
class Speculation:
    """An engine's own counts of drafted and accepted tokens, summed over a run's cases."""

    everything: Counter[str] = field(default_factory=Counter)
    random: Counter[str] = field(default_factory=Counter)
    """The counts in the cases all of whose requests are random."""

    def enter(self, case: Case, entries: Sequence[CaseEntry], label: str) -> None:
        is_random = bool(case.samplings) and all(each.is_random for each in case.samplings)
        for entry in entries:
            if isinstance(entry, Answered) and entry.target == label:
                for counts in (self.everything, self.random)[: 1 + is_random]:
                    counts.update(entry.counts)


def account_of(run: TargetRun, speculation: Speculation) -> SamplerAccount | None:
    """Return the account of a target, or None if it has neither drawn nor drafted any token."""
    account, counts = SamplerAccount(run.label), speculation.everything
    if "drafted_tokens" in counts:
        drafted, accepted = counts["drafted_tokens"], counts["accepted_tokens"]
        account = replace(account, drafted=_whole(drafted), accepted=_whole(accepted))
    judged = (case.sampler for case in run.cases if case.sampler and case.status != "xfail")
    if totals := independent(draws for sums in judged for draws in sums.draws):
        total = functools.reduce(operator.add, totals)
        visible = visible_percent(totals, run.subject.chance_for_the_run)
        account = replace(account, tokens=total.tokens, visible=visible)
        account = replace(account, expected=total.expected, observed=total.observed)
    return account if account.tokens or account.drafted is not None else None


def sampler_notes(run: TargetRun, speculation: Speculation) -> Iterator[str]:
    """Yield a note for each thing that the run seems to test, and does not."""
    label = run.label
    for name in untested(run):
        if name in _UNTESTED:
            yield f"On {label}, no answer {_UNTESTED[name]}, so little of {name} was tested."
    is_unseeded = any(d.seed is None for sums in run.sampler_sums for d in sums.draws)
    if is_unseeded and not any(sums.has_unseeded_pair for sums in run.sampler_sums):
        yield (
            f"On {label}, no random request was answered twice, so it was not tested whether "
            "requests share their random numbers. `--repeat 2` and @sampling test that."
        )
    sampler = run.subject.info and run.subject.info.sampler
    if sampler and not sampler.shows_all_tokens and any("stop" in s.met for s in run.sampler_sums):
        yield (
            f"{label} may leave out the tokens of a `stop` string. An answer that goes past one "
            "is caught all the same, but not always one that stops before it."
        )
    if any("response_format" in sums.asked for sums in run.sampler_sums):
        yield (
            "Under a response_format the text is checked, and the choice of tokens is not, since "
            "only the engine knows which tokens its grammar allows."
        )
    for counts, kind in ((speculation.everything, ""), (speculation.random, " of a random answer")):
        if "accepted_tokens" in counts and not counts["accepted_tokens"]:
            yield (
                f"{label} accepted no drafted token{kind}, so this run proves nothing about "
                f"speculation{' under sampling' if kind else ''}."
            )
            break


def _whole(count: float) -> int:
    """Return an engine's count as a whole number, or 0 if no count can have that value."""
    return round(count) if 0 <= count < 1e18 else 0

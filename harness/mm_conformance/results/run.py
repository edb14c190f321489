"""The outcome of a whole run, and the one rule that gives its verdict."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from mm_conformance.errors import EXIT_CODES, InputError
from mm_conformance.results.case import CaseResult, Finding
from mm_conformance.results.checks import CheckResult, Problem
from mm_conformance.results.headline import lead_for_targets, leads_for_models, reason_for
from mm_conformance.results.parity import Parity
from mm_conformance.results.sampling import SamplerAccount
from mm_conformance.results.serving import Serving
from mm_conformance.results.statuses import (
    STATUSES,
    WORST_FIRST,
    Status,
    Verdict,
    verdict_for,
    worst,
)
from mm_conformance.results.tested import Provenance


@dataclass(frozen=True)
class Results:
    """The outcome of a run. The attributes that are listed here are public, and no others.

    Attributes:
        verdict: `pass`; `fail` if a case or the run as a whole does not conform; or `error` if
            nothing failed, but something could not be judged.
        exit_code: The code with which the command would exit: 0, 1, 2 for bad input, or 3.
        headline: The verdict in one line, with the reason if it is not a pass.
        cases: A `CaseResult` for each case on each target.
    """

    cases: tuple[CaseResult, ...] = ()
    problems: tuple[Problem, ...] = ()
    targets: tuple[str, ...] = ()
    """The labels of the targets, in the order in which they ran."""
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    """Sentences that are worth knowing, and change no verdict."""
    cautions: tuple[str, ...] = ()
    """Sentences that a reader must know before relying on the verdict, such as a loosened rule."""
    complete: bool = True
    """Whether the run went to its end, so that every case has its result."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The time that the target, the reference and the diagnosis have each taken."""
    excluded: tuple[str, ...] = ()
    """The ids of the cases that `--exclude` left out."""
    shard: str | None = None
    """The shard, such as `2/4`, if these results are only a part of a run, and otherwise None."""
    models: dict[str, Verdict] = field(default_factory=dict)
    """The verdict of each model by its name. It is empty unless the run has several models."""
    checks: dict[str, tuple[CheckResult, ...]] = field(default_factory=dict)
    """How the checks of the whole run have fared, by the target's label.

    With several models, a key is the model's name, a slash and the target's label.
    """
    tested: Provenance = field(default_factory=Provenance)
    fixed_headline: str = ""
    """A headline to show as it is, such as that of stored results. If empty, one is worked out."""
    stored_parity: tuple[Parity, ...] = ()
    """The parity figures of stored results, whose cases lack the sums to work them out from."""
    serving: tuple[Serving, ...] = ()
    """The account of each target under `stress`. It is empty for any other run."""
    samplers: tuple[SamplerAccount, ...] = ()
    """The account of each target that has sampled or speculated."""

    @property
    def verdict(self) -> Verdict:
        return self.verdict_of(None)

    @property
    def exit_code(self) -> int:
        bad_input = any(p.bad_input for p in self.problems) or any(c.bad_input for c in self.cases)
        usage = self.verdict == "error" and bad_input
        return InputError.exit_code if usage else EXIT_CODES[self.verdict]

    @property
    def is_no_verdict(self) -> bool:
        """Whether this is a shard that passes, which says nothing about the other shards."""
        return self.shard is not None and self.verdict == "pass"

    @property
    def biased(self) -> list[CaseResult]:
        """For each bias that passing cases share, the case that was diagnosed on behalf of all."""
        return [f.example for f in self.findings if f.example.status == "pass"]

    @property
    def counts(self) -> dict[Status, int]:
        """The number of cases that have each status."""
        counts = Counter(case.status for case in self.cases)
        return {status: counts[status] for status in STATUSES}

    @property
    def tally(self) -> str:
        """The counts in words, the worst status first, as in "1 fail, 4 pass; 2 excluded"."""
        return self._tally(WORST_FIRST, "no cases")

    @property
    def headline(self) -> str:
        if self.fixed_headline:
            return self.fixed_headline
        first, *others = self._leads()
        if reason := self.reason:
            first += f", where {reason}" if self.models else f": {reason}"
        lead, tally = "; ".join([first, *others]), self._tally(STATUSES, "")
        return f"{lead} ({tally})" if tally else lead

    @property
    def reason(self) -> str:
        """Why the run does not pass, in a few words. It is empty for a pass.

        If several targets fail in a run of one model, only the first of them is described.
        """
        failing = (target for target in self.targets if self.verdict_of(target) == "fail")
        target = None if self.models else next(failing, None)
        return reason_for(self.verdict, *self._about(target))

    def verdict_of(self, target: str | None) -> Verdict:
        """Return the verdict of one target, or with None that of the whole run.

        The verdict is the worst that the cases and problems call for. It is at best `error` if no
        case passes or is excused, except in a shard. The whole run's verdict is also at best
        `error` if the run is incomplete.
        """
        cases, problems = self._about(target)
        statuses = {case.status for case in cases}
        verdicts: list[Verdict] = [*map(verdict_for, statuses), *(p.verdict for p in problems)]
        # A shard may hold nothing to judge. It is `merge` that needs a judged case.
        is_judged = statuses & {"pass", "xfail"} or self.shard
        # An incomplete run counts only against the whole. A target's own unfinished cases are
        # already errors, and another target's cases do not concern it.
        if not is_judged or (target is None and not self.complete):
            verdicts.append("error")
        return worst(verdicts)

    def _about(self, target: str | None) -> tuple[list[CaseResult], list[Problem]]:
        return (
            [case for case in self.cases if target in (None, case.target)],
            [each for each in self.problems if target is None or each.target in (None, target)],
        )

    def _leads(self) -> list[str]:
        if self.is_no_verdict:
            return [f"Nothing fails in shard {self.shard}, which is no verdict"]
        if self.models:
            return leads_for_models(self.models)
        by_target = {target: self.verdict_of(target) for target in self.targets}
        return [lead_for_targets(self.verdict, by_target, complete=self.complete)]

    def _tally(self, order: Iterable[Status], if_none: str) -> str:
        counts = self.counts
        tally = ", ".join(f"{counts[s]} {s}" for s in order if counts[s]) or if_none
        return f"{tally}; {len(self.excluded)} excluded" if self.excluded else tally


def unjudged(why: str, *, bad_input: bool = False) -> Results:
    """Return the results of a run that has judged nothing, with `why` as its only problem."""
    return Results(problems=(Problem("error", why, bad_input=bad_input),), complete=False)

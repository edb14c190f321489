"""What the judge concludes."""

from dataclasses import dataclass, field
from typing import Literal

from mm_conformance.errors import EXIT_CODES, InputError

Status = Literal["pass", "fail", "error", "skip", "xfail", "xpass"]
STATUSES: tuple[Status, ...] = ("pass", "fail", "error", "skip", "xfail", "xpass")


@dataclass(frozen=True)
class Flaw:
    """One way in which an answer does not conform."""

    kind: str
    text: str
    step: int | None = None
    layer: int | None = None


@dataclass(frozen=True)
class Candidate:
    token: str
    logprob: float


@dataclass(frozen=True)
class Divergence:
    """Where an answer left the reference."""

    request: int
    step: int
    text_before: str
    target: tuple[Candidate, ...]
    reference: tuple[Candidate, ...]
    error: float | None
    floor: float | None


@dataclass(frozen=True)
class Noise:
    """One request's error beside its floor."""

    error: float
    floor: float
    steps: int
    source: str
    """Requests with the same source share rounding, so they are not independent."""

    @property
    def ratio(self) -> float:
        return self.error / self.floor


@dataclass(frozen=True)
class Timing:
    seconds: float
    first_token_seconds: float | None
    tokens_per_second: float | None


@dataclass(frozen=True)
class CaseResult:
    """One case on one target. The fields up to `cause` are public."""

    id: str
    target: str
    status: Status
    reason: str = ""
    stage: str | None = None
    cause: str | None = None
    file: str | None = None
    tags: tuple[str, ...] = ()
    flaw: Flaw | None = None
    attempt: int = 0
    request: int = 0
    """The attempt and the request that `flaw` is in."""
    divergence: Divergence | None = None
    noise: tuple[Noise, ...] = ()
    text: str | None = None
    reference_text: str | None = None
    depends_on_media: bool | None = None
    deterministic: bool | None = None
    weaknesses: tuple[str, ...] = ()
    timing: Timing | None = None
    ruled_out: tuple[str, ...] = ()
    evidence: str = ""
    """What shows the stage or the cause."""
    log_tail: str = ""
    bad_input: bool = False
    finished: bool = True
    failing_requests: tuple[int, ...] = ()
    target_failed: bool = False
    """The target crashed, hung or refused."""
    routing: Literal["replayed", "black-box"] | None = None
    """How a mixture of experts was judged."""

    @property
    def worst_noise(self) -> Noise | None:
        return max(self.noise, key=lambda noise: noise.ratio, default=None)


@dataclass(frozen=True)
class Problem:
    """What is wrong with a run as a whole."""

    verdict: Literal["fail", "error"]
    text: str
    target: str | None = None
    bad_input: bool = False
    log_tail: str = ""


@dataclass(frozen=True)
class Finding:
    text: str
    target: str
    stage: str | None
    cause: str | None
    cases: tuple[str, ...]


@dataclass(frozen=True)
class Results:
    """A run's outcome. `verdict`, `exit_code`, `headline` and `cases` are public."""

    cases: tuple[CaseResult, ...] = ()
    problems: tuple[Problem, ...] = ()
    targets: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    complete: bool = True
    seconds: dict[str, float] = field(default_factory=dict)
    excluded: tuple[str, ...] = ()
    shard: str | None = None
    """Set if these are a part of a run, whose `verdict` is not the run's."""

    @property
    def verdict(self) -> str:
        return self.verdict_of(None)

    @property
    def exit_code(self) -> int:
        bad_input = any(p.bad_input for p in self.problems) or any(c.bad_input for c in self.cases)
        usage = self.verdict == "error" and bad_input
        return InputError.exit_code if usage else EXIT_CODES[self.verdict]

    @property
    def counts(self) -> dict[str, int]:
        return {status: sum(case.status == status for case in self.cases) for status in STATUSES}

    @property
    def headline(self) -> str:
        tally = ", ".join(f"{count} {status}" for status, count in self.counts.items() if count)
        if len(self.targets) > 1 and self.verdict == "fail":
            lead = self._ladder()
        elif len(self.targets) > 1 and "pass" in map(self.verdict_of, self.targets):
            lead = "; ".join(self._rungs(self.targets)) + ("" if self.complete else "; incomplete")
        else:
            lead = _LEADS[self.verdict] + ("" if self.complete else ", incomplete")
        if self.shard and self.verdict == "pass":
            lead = f"Nothing fails in shard {self.shard}, which is no verdict"
        tally += f"; {len(self.excluded)} excluded" if self.excluded else ""
        return f"{lead} ({tally})" if tally else lead

    def verdict_of(self, target: str | None) -> str:
        """Of one target, or with None of the whole run."""
        statuses = {case.status for case in self.cases if target in (None, case.target)}
        found = {p.verdict for p in self.problems if target is None or p.target in (None, target)}
        if statuses & {"fail", "xpass"} or "fail" in found:
            return "fail"
        judged = statuses & {"pass", "xfail"}
        # A target's unfinished cases are errors, and another target's are not its concern.
        unfinished = target is None and not self.complete
        return "error" if found or "error" in statuses or not judged or unfinished else "pass"

    def _ladder(self) -> str:
        first = [self.verdict_of(target) for target in self.targets].index("fail")
        last = f"{self.targets[first]} is the first that does not{'' if first else ' conform'}"
        return "; ".join([*self._rungs(self.targets[:first]), last])

    def _rungs(self, targets: tuple[str, ...]) -> list[str]:
        return [f"{target} {_LEADS[self.verdict_of(target)].lower()}" for target in targets]


_LEADS = {"pass": "Conforms", "fail": "Does not conform", "error": "Could not be judged"}

"""What the judge concludes."""

from dataclasses import dataclass, field
from typing import Literal

from mm_conformance.errors import EXIT_CODES, InputError
from mm_conformance.judge.headline import headline, reason_for
from mm_conformance.judge.parity import Sums
from mm_conformance.protocol.modules import Point

Status = Literal["pass", "fail", "error", "skip", "xfail", "xpass"]
STATUSES: tuple[Status, ...] = ("pass", "fail", "error", "skip", "xfail", "xpass")


@dataclass(frozen=True)
class Figure:
    """A multiple of a noise floor, and the most that it may be."""

    ratio: float
    limit: float

    @property
    def spelt(self) -> tuple[str, str]:
        """Both numbers, with enough digits that one over its limit never reads as equal to it."""
        digits = next((n for n in (1, 2) if round(self.ratio, n) != round(self.limit, n)), 3)
        return f"{self.ratio:.{digits}f}", f"{self.limit:.{digits}f}"

    def __str__(self) -> str:
        return "{} times the noise floor (limit {})".format(*self.spelt)


@dataclass(frozen=True)
class Flaw:
    """One way in which an answer does not conform."""

    kind: str
    text: str
    step: int | None = None
    layer: int | None = None
    figure: Figure | None = None
    without_quotes: str | None = None
    """For a private request, in place of a `text` that quotes the prompt or the answer."""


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
    prompt: str = ""
    """A digest of the request's text. With the same source too, two requests are one."""
    tolerance: float = 1.0
    """The case's own."""
    is_resampled: bool = False
    """Whether the target scales or resamples the media in a way of its own."""

    @property
    def ratio(self) -> float:
        return self.error / self.floor


@dataclass(frozen=True)
class Timing:
    seconds: float
    first_token_seconds: float | None
    tokens_per_second: float | None


@dataclass(frozen=True)
class Inquiry:
    """What a diagnosis did, beside what it found."""

    tried: tuple[str, ...] = ()
    """Each step, with its outcome and what that rules out, or why it was not taken."""
    is_out_of_time: bool = False
    modules: str = ""
    """What comparing them has shown."""
    points: tuple[Point, ...] = ()
    suspect: int | None = None
    change: str = ""
    """The setting with which it conforms, as in "with enforce_eager=true"."""
    traced: str = ""
    """The case whose modules were compared, on behalf of those that fail as it does."""


@dataclass(frozen=True)
class CaseResult:
    """One case on one target. The fields up to `cause` are public, and `module` and `setting`."""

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
    has_unfit_routing: bool = False
    """The target told one, which could not be replayed."""
    batched: bool | None = None
    """Whether some of its requests shared a batch. None if they need not, or nothing tells."""
    spiked_requests: int = 0
    """Those with the weakness `all-spikes`."""
    preempted: bool | None = None
    """Whether the engine preempted any of its requests. None if it does not tell."""
    digest: str | None = None
    answers: str | None = None
    """Digests of the case, and of the tokens and logprobs of all its attempts."""
    model: str | None = None
    """Its name, in a run of several."""
    module: str | None = None
    setting: str | None = None
    inquiry: Inquiry = Inquiry()
    figure: Figure | None = None
    """That of `flaw`, or without one that of the request which is nearest to its limit."""
    prompt: str = ""
    """Of `request`, unless the case passes."""
    trouble: str = ""
    """What has gone wrong other than the answer, as in "the target crashed"."""
    sums: tuple[Sums, ...] = ()
    last_noise: tuple[Noise, ...] = ()
    """That of its last attempt, under `--repeat`."""
    failed_later: bool = False
    """Whether the target also crashed, hung or refused, after what `reason` begins with."""
    is_first: bool = False
    """Whether `attempt` holds the engine's first answers after a start."""
    line: int | None = None
    left_out: tuple[str, ...] = ()
    """For a request from a JSONL file: its line, and those of its fields that were not sent."""
    is_private: bool = False
    """Whether only report.html and results.json may show its prompt and its answer."""
    withheld: str = ""
    """In a private run: the engine's message and the end of its log, for report.html alone."""

    @property
    def failure(self) -> tuple[object, ...]:
        """Equal for cases that go wrong in the same way."""
        place = self.stage, self.cause, self.module, self.setting
        return self.target, self.status, self.trouble, *place

    @property
    def way(self) -> str:
        """Say how it goes wrong, beyond an answer that is merely off."""
        is_not_finite = self.flaw is not None and self.flaw.kind == "not-finite"
        parts = [self.trouble, "a logprob is not finite" if is_not_finite else ""]
        return "; ".join(filter(None, [*parts, "the target then failed" * self.failed_later]))

    @property
    def own_id(self) -> str:
        """Without its model's name."""
        return self.id.removeprefix(f"{self.model}/") if self.model else self.id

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
    is_bias: bool = False
    summary: str = ""
    """For the headline, in place of the first sentence of `text`."""
    model: str | None = None


@dataclass(frozen=True)
class Finding:
    text: str
    target: str
    stage: str | None
    cause: str | None
    cases: tuple[str, ...]
    example: CaseResult
    """The case that stands for them, with its diagnosis."""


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
    models: dict[str, str] = field(default_factory=dict)
    """The verdict of each, in a run of several."""
    loosened: tuple[str, ...] = ()
    """A sentence for each way in which the rule of the verdict is not the default one."""

    @property
    def verdict(self) -> str:
        return self.verdict_of(None)

    @property
    def exit_code(self) -> int:
        bad_input = any(p.bad_input for p in self.problems) or any(c.bad_input for c in self.cases)
        usage = self.verdict == "error" and bad_input
        return InputError.exit_code if usage else EXIT_CODES[self.verdict]

    @property
    def biased(self) -> list[CaseResult]:
        """The passing cases that stand for a common bias, with its diagnosis."""
        return [f.example for f in self.findings if f.example.status == "pass"]

    @property
    def counts(self) -> dict[str, int]:
        return {status: sum(case.status == status for case in self.cases) for status in STATUSES}

    @property
    def headline(self) -> str:
        return headline(self)

    @property
    def reason(self) -> str:
        """Why the run is red."""
        return reason_for(self)

    def verdict_of(self, target: str | None) -> str:
        """Of one target, or with None of the whole run."""
        statuses = {case.status for case in self.cases if target in (None, case.target)}
        found = {p.verdict for p in self.problems if target is None or p.target in (None, target)}
        if statuses & {"fail", "xpass"} or "fail" in found:
            return "fail"
        # A shard may hold nothing to judge. It is `merge` that needs a judged case.
        judged = statuses & {"pass", "xfail"} or self.shard
        # A target's unfinished cases are errors, and another target's are not its concern.
        unfinished = target is None and not self.complete
        return "error" if found or "error" in statuses or not judged or unfinished else "pass"

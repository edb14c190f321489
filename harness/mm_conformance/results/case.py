"""The result of one case on one target, and the findings that group failures of one kind."""

from dataclasses import dataclass
from typing import Literal

from mm_conformance.protocol.modules import Point
from mm_conformance.results.checks import CheckResult, Flaw
from mm_conformance.results.measures import Divergence, Figure, Noise, Sums, Timing
from mm_conformance.results.sampling import SamplerSums
from mm_conformance.results.statuses import Status, verdict_for

GROSS = 10
"""The number of noise floors from which an error is too large for rounding to obscure it."""


@dataclass(frozen=True)
class Inquiry:
    """The steps that a diagnosis took, and what it saw, on its way to a stage and a cause."""

    tried: tuple[str, ...] = ()
    """A sentence for each step: its outcome and what that rules out, or why it was not taken."""
    is_out_of_time: bool = False
    """Whether `--diagnosis-seconds` ran out, or was 0, before every step was taken."""
    modules: str = ""
    """A sentence on what comparing the target's modules with the reference's has shown."""
    points: tuple[Point, ...] = ()
    """The error of each module that was compared, in the order in which the model computes them."""
    suspect: int | None = None
    """The index of the point at which the fault enters, or None if no point is suspect."""
    change: str = ""
    """The setting with which the target conforms, as in "with enforce_eager=true"."""
    traced: str = ""
    """The id of the case whose modules were compared, on behalf of all cases that fail alike."""
    is_steady: bool = False
    """Whether the failure is known to come each time, so that more attempts would tell nothing."""


@dataclass(frozen=True)
class CaseResult:
    """One case on one target. The attributes that are listed here are public, and no others.

    Attributes:
        id: The case's id. In a run of several models it begins with the model's name and a slash.
        target: The target's name.
        status: `pass`; `fail` for a wrong answer; `error` if the case could not be judged; `skip`;
            `xfail` if a known failure excuses it; or `xpass` if it passes in spite of one.
        reason: Why the case did not pass, in words. It is empty for a pass.
        stage: The part of the engine in which the fault lies, or None if that was not shown.
        cause: The known mistake that accounts for the failure, or None.
        module: The name of the first module that computes wrongly, or None.
        setting: The option or variable without which the failure goes away, or None.
    """

    id: str
    target: str
    status: Status
    reason: str = ""
    stage: str | None = None
    cause: str | None = None
    module: str | None = None
    setting: str | None = None

    # What the case is.
    model: str | None = None
    """The model's name in a run of several models, and otherwise None."""
    file: str | None = None
    line: int | None = None
    """The number of the request's line, if the case comes from a JSONL file."""
    left_out: tuple[str, ...] = ()
    """The fields of a JSONL request that were not sent to the target."""
    tags: tuple[str, ...] = ()
    digest: str | None = None
    """A digest of the case's content, by which `compare` tells that a case was edited."""
    is_private: bool = False
    """Whether only report.html and results.json may show the prompt and the answer."""

    # What went wrong.
    checks: tuple[CheckResult, ...] = ()
    """How each check that applies has fared, over all requests and attempts."""
    flaw: Flaw | None = None
    """The first flaw of the first failing request in the worst attempt, or None."""
    attempt: int = 0
    """The number of the attempt that this result describes, counted from 0."""
    request: int = 0
    """The index of the request that `flaw`, `prompt` and `text` belong to."""
    failing_requests: tuple[int, ...] = ()
    """The indices of all requests whose answers differ from the reference in this attempt."""
    separate_flaws: tuple[Flaw, ...] = ()
    """The attempt's flaws that no mistake in the logprobs accounts for, such as a wrong text."""
    is_first: bool = False
    """Whether the attempt holds the engine's first answers after a start."""
    trouble: str | None = ""
    """What has gone wrong other than the answer, as in "the target crashed".

    It is empty if nothing has, and None if stored results do not say.
    """
    target_failed: bool = False
    """Whether the target crashed, hung or refused, instead of answering."""
    failed_later: bool = False
    """Whether the target also crashed, hung or refused, besides the failure described first."""
    bad_input: bool = False
    """Whether the case itself is at fault, so that the exit code is 2."""
    finished: bool = True
    """Whether every attempt has been made and scored."""
    awaits: Literal["target", "reference"] | None = None
    """The side that has yet to work on this unfinished case.

    It is None if the case is finished, or if a worse result is already known.
    """
    weaknesses: tuple[str, ...] = ()
    """The ids of the ways in which the case's evidence is weak, such as `tokens-only`."""
    log_tail: str = ""
    withheld: str = ""
    """The engine's error message and log, which a private run shows only in report.html."""

    # What the answers were like.
    prompt: str = ""
    """The text of the request. A long text keeps only its first and last 200 characters.

    It is empty if the case passes or is skipped.
    """
    text: str | None = None
    """The text that the target's tokens spell, or None if the reference has not scored them."""
    reference_text: str | None = None
    """The reference's own answer, if that was asked for."""
    answers: str | None = None
    """A digest of the answers' prompt ids, tokens, logprobs and endings, for `compare --exact`.

    It covers the first `--repeat` attempts, and is None if none of those was answered in full.
    """
    figure: Figure | None = None
    """The size of `flaw`, in multiples of the noise floor, with its limit.

    Without a flaw, it is the error of the request that is nearest to its limit. It is None if there
    is no such number.
    """
    divergence: Divergence | None = None
    noise: tuple[Noise, ...] = ()
    """The logprob error and the noise floor of each request that gave enough logprobs.

    It is empty unless the case is judged by the noise check.
    """
    last_noise: tuple[Noise, ...] = ()
    """Each request's logprob error and noise floor in the last attempt, under `--repeat`."""
    sums: tuple[Sums, ...] = ()
    """For each request, the totals from which the reports work out the parity figures."""
    spiked_requests: int = 0
    """The number of short answers that pass only because their errors count as router flips.

    In a mixture of experts, a flip is a nearly tied router that rounding sends to another expert.
    These answers have the weakness `all-spikes`.
    """
    timing: Timing | None = None
    depends_on_media: bool | None = None
    """Whether the case would have failed on blank media. It is None if that was not tried."""
    deterministic: bool | None = None
    """Whether the first `--repeat` attempts all gave the same tokens and logprobs.

    It is None if fewer than two of them were answered in full, or if the case is skipped.
    """
    routing: Literal["replayed", "black-box"] | None = None
    """How a mixture of experts was judged: on the target's own routing, or without it.

    It is None for a dense model, and if the reference cannot follow the model's routers.
    """
    has_unfit_routing: bool = False
    """Whether the target reported its choice of experts in a form that could not be replayed."""
    batched: bool | None = None
    """Whether the engine put some of the case's requests into one batch.

    It is None if the case is no batch, or if the engine does not tell.
    """
    preempted: bool | None = None
    """Whether the engine preempted any of the requests. It is None if the engine does not tell."""

    sampler: SamplerSums | None = None
    """What the case's answers have shown of the sampler, or None if they were not sampled."""

    served: tuple[tuple[int, int], ...] = ()
    """Under `stress`, where the worst answer to each request that came up lies in the recording.

    Each pair is the position of a burst, and an index among the burst's arrivals.
    """

    unsent: int = 0
    """Under `stress`, the number of the case's requests that were never sent whole with logprobs.

    It is 0 for a case that was left out on purpose, such as one that the model cannot take.
    """

    # Where to look.
    evidence: str = ""
    """The observation that shows the stage or the cause, in words."""
    mistake: str = ""
    """For the stage `sampler`, an id of the mistake that fits, or else of the symptom."""
    ruled_out: tuple[str, ...] = ()
    """The known mistakes that were tried and do not account for the failure."""
    inquiry: Inquiry = Inquiry()
    repeat: str | None = None
    """The command line that reproduces this result, or None if there is none."""
    further: str | None = None
    """The command line that takes the diagnosis further, or None if there is none."""

    @property
    def is_red(self) -> bool:
        """Whether the status is `fail`, `error` or `xpass`, which keeps the run from passing."""
        return verdict_for(self.status) != "pass"

    @property
    def failure(self) -> tuple[object, ...]:
        """A key that is equal for cases that go wrong in the same way on the same target.

        It holds the target, status, trouble, stage, cause, module, setting and mistake. The reason
        is left out.
        """
        place = self.stage, self.cause, self.module, self.setting, self.mistake
        return self.target, self.status, self.trouble, *place

    @property
    def all_trouble(self) -> str | None:
        """All that went wrong other than an inexact answer, in words, for `compare`.

        It adds to `trouble` a logprob that is not finite, and a later failure of the target. It is
        None if stored results do not say.
        """
        if self.trouble is None:
            return None
        parts = [self.trouble]
        if self.flaw is not None and self.flaw.kind == "not-finite":
            parts.append("a logprob is not finite")
        if self.failed_later:
            parts.append("the target then failed")
        return "; ".join(filter(None, parts))

    @property
    def explanation(self) -> str:
        """The reason, preceded by any known stage and cause, as in "[media, mirrored] ...".

        With no reason, stage or cause, as for a pass, the text is the status.
        """
        where = ", ".join(filter(None, (self.stage, self.cause)))
        return f"[{where}] {self.reason}" if where else self.reason or self.status

    @property
    def own_id(self) -> str:
        """The case's id without its model's name."""
        return self.id.removeprefix(f"{self.model}/") if self.model else self.id

    @property
    def worst_noise(self) -> Noise | None:
        return max(self.noise, key=lambda noise: noise.ratio, default=None)


@dataclass(frozen=True)
class Finding:
    """A group of cases that go wrong in the same way on one target, with a summary of why."""

    text: str
    cases: tuple[str, ...]
    example: CaseResult
    """The case that represents the group, with its diagnosis.

    If the finding is a bias that passing cases share, this case passes.
    """

    @property
    def target(self) -> str:
        return self.example.target

    @property
    def stage(self) -> str | None:
        return self.example.stage

    @property
    def cause(self) -> str | None:
        return self.example.cause

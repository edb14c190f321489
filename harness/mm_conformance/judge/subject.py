"""The target that is being judged, and the standard to which its answers are held."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from mm_conformance.cases.model import Case
from mm_conformance.protocol.deviations import WeightCheck
from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.protocol.precision import Precision, parse_precision
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.protocol.sampling import SamplerInfo
from mm_conformance.recording.entries import ReferenceLoaded, TargetLoaded, WeightsChecked
from mm_conformance.recording.file import Recording
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target

_UNKNOWN_MODEL = ModelFacts((), 0, ())
FALSE_ALARM = 1e-6
"""The highest chance that the statistical checks fail a run of one model on correct samplers.

Each target has an equal share. A quarter of that goes to the check of all its draws together, and a
quarter each to the three checks of a case, divided among the cases.
"""


@dataclass(frozen=True)
class Standard:
    """What an answer is held to: the model's facts, the target's precision and a policy."""

    facts: ModelFacts
    precision: Precision
    policy: Policy = field(default_factory=Policy)
    sampler: SamplerInfo | None = None
    """The conventions of the target's sampler, or None if the case has no `sampling`."""
    parameters: Collection[str] = ()
    """The names of the sampling parameters that some request of the case uses."""
    is_random: bool = False
    """Whether some request of the case is random."""
    bans_end: bool = False
    """Whether the target keeps the end tokens from being chosen under `ignore_eos`."""
    hides_end: bool = False
    """Whether the target has declared that its answers may lack the token that ended them."""
    has_checked_weights: bool = False
    """Whether the run holds the target's dequantised weights to the model's."""

    def banned_ids(self, *, ignore_eos: bool) -> tuple[int, ...]:
        """Return the ids that the target never chooses in such a request, even if they are best."""
        ends = *self.facts.end_ids, *self.facts.optional_end_ids
        return ends if ignore_eos and self.bans_end else ()


@dataclass(frozen=True)
class Subject:
    """One target of a recording, with the policy by which it is being judged."""

    config: Config
    policy: Policy
    target: Target
    info: EngineInfo | None
    """What the target reported about itself when it last started, or None if it never started."""
    facts: ModelFacts | None
    """What the reference reported about the model, or None if no reference has started."""
    suite: Collection[str] = ()
    """The ids of all cases that were found, selected or not."""
    selected: int = 1
    """The number of cases in all shards of the run together."""
    weights: WeightCheck | None = None
    """How the target's dequantised weights compare with the model's, or None without those."""

    @property
    def chance_for_the_run(self) -> float:
        """The chance with which the check of all draws together may fail a correct sampler."""
        return FALSE_ALARM / len(self.config.targets) / 4

    @property
    def chance_for_a_case(self) -> float:
        """The chance with which each statistical check of one case may fail a correct sampler."""
        return self.chance_for_the_run / max(self.selected, 1)

    @property
    def precision(self) -> Precision:
        """The precision that was declared, with all that the engine and the checkpoint tell."""
        precision = parse_precision(self.target.dtype, self.target.declare)
        precision = precision.with_words(self.info.declares if self.info else ())
        precision = precision.with_words(self.weights.words if self.weights else ())
        return precision.on(self.facts.storage if self.facts else None)

    @property
    def is_own_reference(self) -> bool:
        """Whether the target is compared with itself, under `--reference self`."""
        return self.config.reference == SELF_REFERENCE

    def standard(self, case: Case) -> Standard:
        """Return the standard to which this case's answers are held.

        The case's `check` and `top_k`, if set, replace the policy's. The case's `tolerance`
        multiplies the policy's.
        """
        policy = replace(
            self.policy,
            check=case.check_under(self.policy),
            top_k=case.top_k or self.policy.top_k,
            tolerance=self.policy.tolerance * (case.tolerance or 1),
        )
        sampler = (self.info and self.info.sampler) or SamplerInfo()
        facts = self.facts or _UNKNOWN_MODEL
        standard = Standard(
            facts,
            self.precision,
            policy,
            bans_end=sampler.bans_end,
            hides_end=not sampler.shows_all_tokens,
        )
        if self.weights and self.weights.deviations and self.policy.check == "noise":
            standard = replace(standard, has_checked_weights=True)
        if not (samplings := case.samplings):
            return standard
        return replace(
            standard,
            sampler=sampler,
            parameters={name for each in samplings for name in each.asked},
            is_random=any(each.is_random for each in samplings),
        )


def subjects(recording: Recording, policy: Policy) -> list[Subject]:
    """Return a subject for each target of the recording, in the order in which they ran."""
    config = recording.header.config
    infos = {loaded.target: loaded.info for loaded in recording.of_type(TargetLoaded)}
    facts = next((loaded.facts for loaded in recording.of_type(ReferenceLoaded)), None)
    cases = recording.header.suite, len(recording.header.selected)
    weights = {each.target: each.found for each in recording.of_type(WeightsChecked)}
    return [
        Subject(config, policy, t, infos.get(t.label), facts, *cases, weights.get(t.label))
        for t in config.targets
    ]


def subject_of(recording: Recording, policy: Policy, target: Target) -> Subject:
    return next(s for s in subjects(recording, policy) if s.target.label == target.label)

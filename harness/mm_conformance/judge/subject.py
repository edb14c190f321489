"""The target that is being judged, and the standard to which its answers are held."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from mm_conformance.cases.model import Case
from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.protocol.precision import Precision, parse_precision
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording.entries import ReferenceLoaded, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target

_UNKNOWN_MODEL = ModelFacts((), 0, ())


@dataclass(frozen=True)
class Standard:
    """What an answer is held to: the model's facts, the target's precision and a policy."""

    facts: ModelFacts
    precision: Precision
    policy: Policy = field(default_factory=Policy)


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

    @property
    def precision(self) -> Precision:
        """The precision that was declared, with any rounding that the checkpoint asks for."""
        declared = parse_precision(self.target.dtype, self.target.declare)
        return declared.on(self.facts.storage if self.facts else None)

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
            check=case.check or self.policy.check,
            top_k=case.top_k or self.policy.top_k,
            tolerance=self.policy.tolerance * (case.tolerance or 1),
        )
        return Standard(self.facts or _UNKNOWN_MODEL, self.precision, policy)


def subjects(recording: Recording, policy: Policy) -> list[Subject]:
    """Return a subject for each target of the recording, in the order in which they ran."""
    config = recording.header.config
    infos = {loaded.target: loaded.info for loaded in recording.of_type(TargetLoaded)}
    facts = next((loaded.facts for loaded in recording.of_type(ReferenceLoaded)), None)
    suite = recording.header.suite
    return [Subject(config, policy, t, infos.get(t.label), facts, suite) for t in config.targets]


def subject_of(recording: Recording, policy: Policy, target: Target) -> Subject:
    return next(s for s in subjects(recording, policy) if s.target.label == target.label)

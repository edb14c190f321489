"""A target, and what a run has learnt about it."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from mm_conformance.cases.model import Case
from mm_conformance.judge.request import Standard
from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.protocol.precision import Precision, parse_precision
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording.entries import ReferenceLoaded, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target


@dataclass(frozen=True)
class Subject:
    config: Config
    policy: Policy
    target: Target
    info: EngineInfo | None
    facts: ModelFacts | None
    suite: Collection[str] = ()
    """The ids of all cases that were found, selected or not."""

    @property
    def precision(self) -> Precision:
        declared = parse_precision(self.target.dtype, self.target.declare)
        return declared.on(self.facts.storage if self.facts else None)

    def standard(self, case: Case) -> Standard:
        assert self.facts is not None
        policy = replace(
            self.policy,
            check=case.check or self.policy.check,
            top_k=case.top_k or self.policy.top_k,
            tolerance=self.policy.tolerance * (case.tolerance or 1),
        )
        return Standard(self.facts, self.precision, policy)


def subjects(recording: Recording, policy: Policy) -> list[Subject]:
    config = recording.header.config
    infos = {loaded.target: loaded.info for loaded in recording.of_type(TargetLoaded)}
    facts = next((loaded.facts for loaded in recording.of_type(ReferenceLoaded)), None)
    suite = recording.header.suite
    return [Subject(config, policy, t, infos.get(t.label), facts, suite) for t in config.targets]


def subject_of(recording: Recording, policy: Policy, target: Target) -> Subject:
    return next(s for s in subjects(recording, policy) if s.target.label == target.label)

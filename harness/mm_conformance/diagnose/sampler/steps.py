"""Holds the sampled steps on which mistakes are tried, and gives their tokens' probabilities."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mm_conformance.cases.model import Case
from mm_conformance.judge.sampling.answer import SampledAnswer
from mm_conformance.judge.sampling.candidates import Candidates, Counts, Table
from mm_conformance.judge.sampling.distribution import (
    NARROW,
    Distribution,
    distribution_of,
    is_chosen_allowed,
)
from mm_conformance.protocol.sampling import SamplerInfo, Sampling

_MOST_GROUPS = 60


@dataclass(frozen=True)
class Steps:
    """The steps of some answers that have the same sampling parameters."""

    sampling: Sampling
    sampler: SamplerInfo
    seen: Candidates
    owners: Counts
    """For each step, the number of the failure that it belongs to."""
    answers: Counts
    """For each step, the number of its answer within this group."""
    neighbours: tuple[Sampling, ...]
    """The parameters of the other requests in the same cases."""
    _known: dict[tuple[str, str], Table] = field(default_factory=dict)

    def distribution(self, sampling: Sampling | None = None) -> Distribution:
        return distribution_of(self.seen, sampling or self.sampling, self.sampler, NARROW)

    def chances(
        self,
        sampling: Sampling | None = None,
        sampler: SamplerInfo | None = None,
        seen: Candidates | None = None,
    ) -> Table:
        """Return the probability of each chosen token. What is given replaces the group's own."""
        sampling, sampler = sampling or self.sampling, sampler or self.sampler
        key = sampling.distribution, repr(sampler)
        if seen is None and key in self._known:
            return self._known[key]
        distribution = distribution_of(seen or self.seen, sampling, sampler, NARROW)
        chances = self.seen.at_chosen(distribution.probabilities)
        # `REST` may be allowed in part, and the chosen token lie far below that part.
        if (is_far := (chances > 0) & (self.seen.at_chosen(self.seen.ids) < 0)).any():
            chances[is_far] *= is_chosen_allowed(
                (seen or self.seen).rows(is_far), sampling, sampler
            )
        return chances if seen else self._known.setdefault(key, chances)

    def reweighted(self, weights: Table) -> Table:
        """Return the probability of each chosen token under these weights of the candidates."""
        return np.asarray(self.seen.at_chosen(weights) / weights.sum(axis=1).clip(1e-300))


def grouped(answers: Iterable[tuple[int, Case, SampledAnswer]]) -> list[Steps]:
    """Group answers by their parameters. Each follows its failure's number and its case."""
    groups: dict[str, list[tuple[int, Case, SampledAnswer]]] = {}
    for each in answers:
        if len(each[2].seen):
            groups.setdefault(each[2].sampling.distribution, []).append(each)
    return [_joined(own) for own in list(groups.values())[:_MOST_GROUPS]]


def _joined(own: list[tuple[int, Case, SampledAnswer]]) -> Steps:
    owners, cases, answers = zip(*own, strict=True)
    lengths = [len(each.seen) for each in answers]
    by_id = {case.id: case for case in cases}
    neighbours = {each.distribution: each for case in by_id.values() for each in case.samplings}
    return Steps(
        answers[0].sampling,
        answers[0].sampler,
        Candidates.joined([each.seen for each in answers]),
        np.repeat(owners, lengths),
        np.repeat(np.arange(len(answers)), lengths),
        tuple(neighbours.values()),
    )

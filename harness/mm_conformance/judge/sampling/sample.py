"""Gathers all sampled answers to one case, for the checks that one answer is too little for."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from mm_conformance.cases.model import Case
from mm_conformance.judge.sampling import stopping
from mm_conformance.judge.sampling.answer import SampledAnswer
from mm_conformance.judge.sampling.bets import best_win
from mm_conformance.judge.sampling.masks import rough_surprise
from mm_conformance.judge.sampling.repeats import Drawn, Independence, Seeds
from mm_conformance.judge.sampling.words import sampler_flaw, spelt
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.sampling import FIELDS
from mm_conformance.recording.scores import Scores
from mm_conformance.results.checks import Flaw
from mm_conformance.results.sampling import Draws, SamplerSums, independent

WRONG_DISTRIBUTION = "wrong-distribution"
"""The id of the symptom that a bet against the sampler has won."""
ENDINGS = ("stop", "stop_token_ids", "min_tokens", "response_format")
"""The parameters that an answer puts to the test only if it happens to meet them."""


@dataclass
class _Group:
    """The draws of a case's requests that have the same parameters, apart from `seed` and `n`."""

    request: int
    """The index of the first such request."""
    draws: dict[tuple[str, int | None], Draws] = field(default_factory=dict)


@dataclass
class Sample:
    """What is kept of the answers to one case on one target, however many they are."""

    case: Case
    chance: float
    """The chance with which each of the three checks of a sample may fail a correct sampler."""
    independence: Independence = field(default_factory=Independence)
    seeds: Seeds = field(default_factory=Seeds)
    _groups: dict[str, _Group] = field(default_factory=dict)
    _met: set[str] = field(default_factory=set)
    _bet_on: Counter[tuple[int | None, str]] = field(default_factory=Counter)
    """The number of answers that were bet on, by their seed and their request's key."""

    def enter(
        self,
        index: int,
        answer: Answer,
        scores: Scores,
        sampled: SampledAnswer | None,
        start: str,
        reported: Answer | None,
    ) -> None:
        """Add an answer to the request `index`, which the engine's start `start` has given.

        `reported` is a constrained answer as the engine gave it, and None for any other.
        """
        request = self.case.requests[index]
        if not (sampling := request.sampling):
            return
        met = {
            "stop": stopping.has_met_stop(answer, scores, replace(sampling, stop_token_ids=())),
            "stop_token_ids": stopping.has_stop_token(answer, sampling),
            "min_tokens": sampled and sampled.was_held_back,
            "response_format": stopping.is_whole(answer, scores, sampling),
        }
        self._met.update(name for name in sampling.asked if met.get(name))
        if not sampling.is_random:
            return
        draws, surprise = sampled.evidence if sampled else (None, np.zeros(0))
        seed = sampling.of_answer(request.choice or 0).seed
        drawn = Drawn(answer, index, start, seed, surprise)
        self.independence.enter(drawn)
        if seed is not None:
            drawn = replace(drawn, surprise=rough_surprise(reported)) if reported else drawn
            self.seeds.enter(self._keys[index], drawn, sampling.temperature)
        if draws:
            self._bet_on[seed, self._keys[index]] += 1
            kept = self._groups.setdefault(sampling.distribution, _Group(index)).draws
            draws = replace(draws, start=start, seed=seed)
            if earlier := kept.get((start, seed)):
                draws = earlier + draws if seed is None else earlier
            kept[start, seed] = draws

    def distribution_flaws(self) -> Iterator[Flaw]:
        """Yield a flaw if a bet wins on the requests with equal parameters, or on all together."""
        groups: list[tuple[_Group | None, list[Draws]]] = [
            (group, independent(group.draws.values())) for group in self._groups.values()
        ]
        if len(groups) > 1:
            groups.append((None, independent(self.sums.draws)))
        for group, totals in groups:
            if win := best_win(totals, self.chance / len(groups)):
                index = group.request if group else 0
                asked = spelt(self.case.samplings[index], set(FIELDS) - {"seed", "n", "stop"})
                text = f"under {asked}, {win}" if group else f"over all its requests, {win}"
                yield sampler_flaw(WRONG_DISTRIBUTION, text, request=index)
                return

    @property
    def sums(self) -> SamplerSums:
        samplings = self.case.samplings
        return SamplerSums(
            tuple(draws for group in self._groups.values() for draws in group.draws.values()),
            any(each.is_random and not each.response_format for each in samplings),
            tuple(name for name in ENDINGS if any(name in each.asked for each in samplings)),
            tuple(sorted(self._met)),
            tuple(seed for seed, _ in self._bet_on if seed is not None),
            *self.seeds.counts,
            any(seed is None and count > 1 for (seed, _), count in self._bet_on.items()),
        )

    @functools.cached_property
    def _keys(self) -> list[str]:
        """A key for each request, which is equal for those that differ only in length or choice."""
        return [
            digest(replace(each.content(), max_tokens=0, choice=None))
            for each in self.case.requests
        ]

"""Judges the tokens of one sampled answer against what a correct sampler could have chosen."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mm_conformance.judge.sampling.bets import draws_of
from mm_conformance.judge.sampling.candidates import Candidates, Table
from mm_conformance.judge.sampling.distribution import (
    NARROW,
    WIDE,
    distribution_of,
    is_chosen_allowed,
)
from mm_conformance.judge.sampling.words import sampler_flaw, spelt
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.sampling import PENALTIES, SamplerInfo, Sampling
from mm_conformance.recording.scores import Scores
from mm_conformance.results.checks import Flaw
from mm_conformance.results.sampling import Draws

FORBIDDEN_TOKEN = "forbidden-token"
"""The id of the symptom that a token was chosen which the request's parameters rule out."""


@dataclass(frozen=True)
class SampledAnswer:
    """An answer that is free of a `response_format`, with the candidates at each of its steps."""

    answer: Answer
    scores: Scores
    sampling: Sampling
    sampler: SamplerInfo
    seen: Candidates

    def flaws(self) -> Iterator[Flaw]:
        """Yield a flaw for the first token that no correct sampler could have chosen."""
        for part in self.seen.in_parts():
            if not (allowed := is_chosen_allowed(part, self.sampling, self.sampler)).all():
                row = int(allowed.argmin())
                yield self._forbidden(part.rows(slice(row, row + 1)))
                return

    @functools.cached_property
    def evidence(self) -> tuple[Draws | None, Table]:
        """The outcome of the bets on a random answer, and how surprising its first tokens are.

        The second is a number for each step: minus the logarithm of the highest chance that a
        correct sampler gives the answer's tokens up to that step. A best token counts as certain,
        and so does the same token as before. A sampler that is too cold, or is stuck on one token,
        is then not taken for one that repeats its random numbers.
        """
        if not self.sampling.is_random or not len(self.seen):
            return None, np.zeros(len(self.seen))
        draws, chances = [], []
        for part in self.seen.in_parts():
            distribution = distribution_of(part, self.sampling, self.sampler, NARROW)
            draws.append(draws_of(part, distribution, self.sampler))
            high = part.at_chosen(distribution.high)
            others = distribution.low.sum(axis=1) - part.at_chosen(distribution.low)
            counts = (high > 0) & (part.at_chosen(distribution.ranks) > 0)
            chances.append(np.where(counts, high / (high + others.clip(0)).clip(1e-300), 1))
        # A server that leaves out a stop string's tokens shows a biased choice of the others.
        is_fair = self.sampler.shows_all_tokens or not self.sampling.stop
        total = functools.reduce(operator.add, draws) if is_fair else None
        is_new = np.diff(self.seen.chosen_id[:, 0], prepend=-1) != 0
        return total, -(np.log(np.concatenate(chances)) * is_new).cumsum()

    @property
    def was_held_back(self) -> bool:
        """Whether `min_tokens` has kept the answer from an ending that was likely."""
        seen = self.seen
        is_ending = seen.is_end | np.isin(seen.ids, self.sampling.stop_token_ids)
        is_banned = is_ending & (seen.position < self.sampling.min_tokens)
        return bool(np.exp(seen.logprobs).sum(where=is_banned) > 0.5)

    def _forbidden(self, at: Candidates) -> Flaw:
        """Return the flaw for the one step `at`, with the parameters that rule its token out."""
        step, sampling = int(at.position[0, 0]), self.sampling
        names = {"temperature", "top_k", "top_p", "min_p", "logit_bias", *PENALTIES}
        rule = spelt(sampling, names) or "`ignore_eos` on this engine"
        if is_chosen_allowed(at, replace(sampling, min_tokens=0), self.sampler)[0]:
            rule = spelt(sampling, {"min_tokens"})
        rank = int(at.at_chosen(distribution_of(at, sampling, self.sampler, WIDE).ranks)[0]) + 1
        place = f"rank {rank}" if at.at_chosen(at.ids)[0] >= 0 else "a far rank"
        piece, why = self.scores.piece(self.answer.tokens[step]), f"is ruled out under {rule}"
        flaw = sampler_flaw(FORBIDDEN_TOKEN, f"at step {step} the token of {place} {why}", step)
        text = f"at step {step} the token {piece!r}, of {place}, {why}"
        return replace(flaw, text=text, without_quotes=flaw.text)

"""Draws the schedule of `stress` from a seed.

The schedule is an endless series of rounds, cut off after the wanted number of requests. A round
opens with batches of the user's requests that have not been sent yet, and goes on with a shuffled
list of *episodes*. Each episode is one or a few bursts that bring about one serving condition, such
as a batch of 17, or a cancellation followed by the same prompt. At the default concurrency, one
round is a little under 1,000 requests.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.protocol.sampling import Sampling
from mm_conformance.protocol.serving import AT_ONCE, Arrival, Burst

LENGTHS, LONG, _PREFIXES = "serving/lengths", "serving/long", "serving/prefixes"
BUNDLED = (
    LENGTHS,
    LONG,
    _PREFIXES,
    "serving/pictures",
    "serving/videos",
    "serving/sounds",
)
"""The ids of the cases of `@serving`."""

Episode = list[Burst]

_CANCELLATIONS: tuple[int | str, ...] = (AT_ONCE, 0, 1, 2, 5, 7)
# The share of a crowd that comes from the user's cases, unless these are many.
_LEAST_SHARE = 0.15
# The share of a crowd's text requests that find nothing in the engine's caches.
_COLD_SHARE = 0.05
_MOST_AS_WRITTEN = 24
# A round opens with up to this many of the user's requests, which leaves room for its episodes.
_MOST_IN_AN_OPENING = 600
_STAGGERED, _SMALL_CROWD = 6, 12


def is_bundled(case_id: str) -> bool:
    """Return whether a case is one of `@serving`, which `stress` adds to the user's cases."""
    return case_id in BUNDLED


def draw_schedule(
    cases: Sequence[Case], requests: int, concurrency: int, seed: int, chunk: int | None = None
) -> Iterator[Burst]:
    """Yield bursts of the cases' requests, with `requests` arrivals in all.

    No burst has more than `concurrency` arrivals. The same arguments give the same bursts, and a
    longer schedule begins with the shorter one. Only one round is in memory at a time. `chunk` is
    the most prompt tokens that the engine computes in one step, if that is known.
    """
    if not cases:
        return
    left = requests
    for burst in _Planner(cases, concurrency, seed, chunk).bursts():
        yield replace(burst, arrivals=burst.arrivals[:left])
        if (left := left - len(burst.arrivals)) <= 0:
            return


class _Planner:
    """Draws the episodes of one schedule."""

    def __init__(
        self, cases: Sequence[Case], concurrency: int, seed: int, chunk: int | None
    ) -> None:
        self._chunk, self._round = chunk or 0, 0
        self._random, self._concurrency = random.Random(seed), concurrency
        self._cases, self._salts = {case.id: case for case in cases}, itertools.count(1)
        everything = [Arrival(case.id, n) for case in cases for n in range(len(case.requests))]
        self._lengths = [arrival for arrival in everything if arrival.case == LENGTHS]
        others = [arrival for arrival in everything if arrival.case not in (LENGTHS, LONG)]
        self._share_of_others = max(_LEAST_SHARE, len(others) / len(everything))
        # Drawing from shuffled decks brings each request up equally often.
        self._texts = self._deck(self._lengths or everything)
        self._others = self._deck(others or everything)
        own = [arrival for arrival in everything if not is_bundled(arrival.case)]
        self._unsent = self._random.sample(own, len(own))
        self._longest = max(everything, key=self._characters)
        self._with_media = [arrival for arrival in everything if self._has_media(arrival)]
        several = [case for case in cases if len(case.requests) > 1 and case.id != LENGTHS]
        self._bundled = [case for case in several if is_bundled(case.id)]
        self._written = [case for case in several if not is_bundled(case.id)]

    def bursts(self) -> Iterator[Burst]:
        """Yield bursts without end. The first is one plain request, for a cold engine."""
        # The first answer may be slow without blame, so its request still counts as unsent. The
        # salt keeps the engine's caches from making it quick the next time.
        self._unsent = self._unsent or [replace(self._crowd(1).arrivals[0], salt=None)]
        yield Burst((self._cold(self._unsent[-1]),))
        for number in itertools.count():
            self._round = number
            # A short schedule should still reach the largest batch, so that one comes first.
            sizes = self._random.sample(range(2, self._concurrency), max(0, self._concurrency - 2))
            yield self._unsent_crowd(self._concurrency)
            room = _MOST_IN_AN_OPENING - self._concurrency
            while self._unsent and room > 0:
                yield self._unsent_crowd(size := sizes.pop() if sizes else self._concurrency)
                room -= size
            episodes = [
                *([self._crowd(size)] for size in sizes),
                *self._each_length_alone(),
                *self._late_arrivals(),
                *self._cancellations(),
                *self._cancellations_among_sharers(),
                *self._half_a_prefill(),
                *self._common_prefix(),
                *self._sequences(),
                *self._without_logprobs(),
                *self._idle_gaps(number),
            ]
            self._random.shuffle(episodes)
            yield from itertools.chain.from_iterable(episodes)

    def _each_length_alone(self) -> Iterator[Episode]:
        """Yield each prompt length by itself, salted so that no cache shortens its prefill."""
        return ([Burst((self._cold(arrival),))] for arrival in self._lengths)

    def _late_arrivals(self) -> Iterator[Episode]:
        """Yield bursts whose requests join a running batch, and take the places of finished ones.

        In every other burst, some requests are cancelled too.
        """
        for number in range(_STAGGERED):
            arrivals, step = [], 0
            for arrival in self._crowd(self._random.randint(3, _SMALL_CROWD + 4)).arrivals:
                is_cancelled = number % 2 and self._random.random() < 0.3
                cancel = self._random.choice(_CANCELLATIONS) if is_cancelled else None
                arrivals.append(replace(arrival, at=step, cancel=cancel))
                step += self._random.randint(0, 4)
            yield [Burst(tuple(arrivals))]

    def _cancellations(self) -> Iterator[Episode]:
        """Yield episodes in which a request is cancelled, and others then meet what it left.

        The follower is the same prompt, whose cache entries the cancelled request has begun, or
        another prompt, which takes over its slot. It comes alone, or joins running neighbours.
        """
        for cancel in _CANCELLATIONS:
            first = self._cold(next(self._texts))
            yield [Burst((replace(first, cancel=cancel),)), Burst((first,))]
            yield [Burst((replace(next(self._texts), cancel=cancel),)), self._crowd(1)]
            first, after = self._cold(next(self._texts)), 0 if cancel == AT_ONCE else int(cancel)
            # The cancelled request is not the last in its batch, so the rows after it must move.
            arrivals = replace(first, cancel=cancel), *self._crowd(2).arrivals
            yield [Burst((*arrivals, replace(first, at=after + 1))[: self._concurrency])]
        for cancel in (0, 2):
            first = self._cold(self._longest)
            yield [Burst((replace(first, cancel=cancel),)), Burst((first,))]
        if self._with_media:
            first = self._cold(self._random.choice(self._with_media))
            yield [Burst((replace(first, cancel=0),)), Burst((first,))]

    def _cancellations_among_sharers(self) -> Iterator[Episode]:
        """Yield bursts of two copies of a request, of which one is cancelled and the other goes on.

        The copies share their cache entries. Either the one that computes these is cancelled, in
        its prefill or later, or the one that reuses them.
        """
        media = self._random.sample(self._with_media, min(1, len(self._with_media)))
        for arrival in (self._longest, *media) if self._concurrency > 1 else ():
            for first, second, at in ((0, None, 0), (3, None, 1), (None, 2, 1)):
                copy = self._cold(arrival)
                yield [Burst((replace(copy, cancel=first), replace(copy, cancel=second, at=at)))]

    def _common_prefix(self) -> Iterator[Episode]:
        """Yield a full batch whose prompts all begin alike, as they do with one system prompt.

        Engines have kernels that attend to such a prefix once for the whole batch.
        """
        if _PREFIXES in self._cases:
            salt = next(self._salts)
            # The case's first two requests differ only at their ends.
            sharers = (Arrival(_PREFIXES, n % 2, salt=salt) for n in range(self._concurrency))
            yield [Burst(tuple(sharers))]

    def _half_a_prefill(self) -> Iterator[Episode]:
        """Yield an episode in which a prompt is cancelled between two chunks, and then sent again.

        The long prompt is far shorter than most engines' chunk. So copies of it, which share no
        cache, go in front and use up all of the first step but a part of the last copy.
        """
        length = self._cases[LONG].requests[0].length if LONG in self._cases else None
        if length and 0 < (copies := self._chunk // length.tokens) < self._concurrency:
            crowd = [replace(self._cold(Arrival(LONG)), cancel=0) for _ in range(copies + 1)]
            yield [Burst(tuple(crowd)), Burst((replace(crowd[-1], cancel=None),))]

    def _sequences(self) -> Iterator[Episode]:
        """Yield cases of several requests as they are written: one by one, or as a batch.

        The bundled cases of shared prefixes and media also come together, so that their requests
        share what is still being computed.
        """
        room = _MOST_AS_WRITTEN
        for case in self._random.sample(self._written, min(room, len(self._written))):
            if room > 0 and not self._is_spared(case.samplings):
                room -= len(case.requests)
                yield self._as_bursts(case, is_together=not case.sequential)
        for case, is_together in itertools.product(self._bundled, (False, True)):
            yield self._as_bursts(case, is_together=is_together)

    def _without_logprobs(self) -> Iterator[Episode]:
        """Yield bursts in which none, or only every other request, asks for logprobs.

        One request for logprobs can take a whole batch off an engine's fast path.
        """
        for size, stride in ((1, 1), (1, 1), (1, 1), (2, 1), (5, 1), (17, 1), (4, 2), (9, 2)):
            arrivals = enumerate(self._crowd(size).arrivals)
            yield [Burst(tuple(replace(a, logprobs=bool(n % stride)) for n, a in arrivals))]

    def _idle_gaps(self, round_number: int) -> Iterator[Episode]:
        """Yield bursts that come after a pause. Longer schedules get a few longer pauses."""
        gaps = [0.25, 1.1]
        if (round_number + 1).bit_count() == 1:
            gaps.append(2.25 * (round_number + 1).bit_length())
        return ([replace(self._crowd(2), idle=gap)] for gap in gaps)

    def _as_bursts(self, case: Case, *, is_together: bool) -> Episode:
        # A salt would replace the engine's own hash of the media, which is under test here.
        salt = None if case.assets else next(self._salts)
        arrivals = [Arrival(case.id, index, salt=salt) for index in range(len(case.requests))]
        size = self._concurrency if is_together else 1
        return [Burst(tuple(arrivals[n : n + size])) for n in range(0, len(arrivals), size)]

    def _unsent_crowd(self, size: int) -> Burst:
        """Return a burst of the user's requests that are still unsent, filled up to `size`."""
        unsent = [self._unsent.pop() for _ in range(min(size, len(self._unsent)))]
        return Burst((*unsent, *self._crowd(size - len(unsent)).arrivals))

    def _crowd(self, size: int) -> Burst:
        """Return a burst of `size` mixed requests, or of as many as the concurrency allows."""
        arrivals = []
        for _ in range(min(size, self._concurrency)):
            is_other = self._random.random() < self._share_of_others
            arrival = next(self._others if is_other else self._texts)
            if self._is_spared([self._cases[arrival.case].requests[arrival.request].sampling]):
                arrival = next(self._texts)
            is_cold = self._random.random() < _COLD_SHARE and not self._has_media(arrival)
            arrivals.append(self._cold(arrival) if is_cold else arrival)
        return Burst(tuple(arrivals))

    def _is_spared(self, samplings: Sequence[Sampling | None]) -> bool:
        """Decide whether requests with these parameters are passed over this time.

        Each random answer is new, and the reference must score it. So the second round sends such
        requests half as often as the first, the third a third as often, and so on.
        """
        is_random = any(each and each.is_random for each in samplings)
        return is_random and self._random.randint(0, self._round) > 0

    def _cold(self, arrival: Arrival) -> Arrival:
        return replace(arrival, salt=next(self._salts))

    def _deck(self, arrivals: Sequence[Arrival]) -> Iterator[Arrival]:
        while True:
            yield from self._random.sample(arrivals, len(arrivals))

    def _has_media(self, arrival: Arrival) -> bool:
        return bool(self._cases[arrival.case].requests[arrival.request].assets)

    def _characters(self, arrival: Arrival) -> int:
        messages = self._cases[arrival.case].requests[arrival.request].messages
        return sum(len(part) for each in messages for part in each.parts if isinstance(part, str))

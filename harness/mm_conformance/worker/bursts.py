"""Puts one burst of requests to the engine in a worker, and reports how each request ends."""

import contextlib
import time
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mm_conformance.protocol.commands import Serve
from mm_conformance.protocol.engine import Answer, Refusal
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.serving import (
    AT_ONCE,
    Arrival,
    BurstReport,
    Ending,
    Outcome,
    ServingEngine,
    Update,
)

# This is how most libraries reject an input.
_REJECTIONS = (Refusal, ValueError, NotImplementedError)


@dataclass
class _Flight:
    """A request that has been submitted, and has not ended yet."""

    index: int
    sent: float
    step: int
    """The burst's step at which the request was submitted."""
    first_token: float | None = None
    was_begun: bool = False

    def end(self, ending: Ending, now: float, answer: Answer | None = None) -> Outcome:
        return Outcome(self.index, ending, answer, self.sent, self.first_token, now, self.was_begun)

    def end_with(self, error: Exception, now: float) -> Outcome:
        traceback.print_exception(error)
        if isinstance(error, Refusal):
            return replace(self.end("refused", now), message=str(error))
        ending: Ending = "refused" if isinstance(error, _REJECTIONS) else "failed"
        return replace(self.end(ending, now), message=f"{type(error).__name__}: {error}")


def serve_burst(engine: Any, command: Serve) -> Generator[Outcome, None, BurstReport]:
    """Have the engine serve a burst, yield each request's outcome, and return a report."""
    queries = [
        replace(
            query,
            logprobs=arrival.logprobs,
            cache_salt=query.cache_salt
            if arrival.salt is None
            else f"{command.salt_prefix}-{arrival.salt}",
        )
        for arrival in command.arrivals
        for query in [command.queries[arrival.key]]
    ]
    is_stepped = isinstance(engine, ServingEngine)
    counted, began = counting(engine), time.perf_counter()

    def clock() -> float:
        return time.perf_counter() - began

    if is_stepped:
        yield from _step_by_step(engine, command.arrivals, queries, clock)
    else:
        yield from _as_one_wave(engine, queries, clock)
    return BurstReport(not is_stepped, counted())


def counting(engine: Any) -> Callable[[], dict[str, float]]:
    """Return a function that tells how far each of the engine's `totals()` has grown since now."""
    # On a plugin that neither takes load nor samples, `totals` may be something else.
    is_told = isinstance(engine, ServingEngine) or getattr(engine.info, "sampler", None)
    totals: Callable[[], dict[str, float]] = getattr(engine, "totals", dict) if is_told else dict
    before = totals()
    return lambda: {name: float(total - before.get(name, 0)) for name, total in totals().items()}


def _as_one_wave(
    engine: Any, queries: Sequence[Query], clock: Callable[[], float]
) -> Iterator[Outcome]:
    """Send all queries in one `generate` call. None arrives late, and none is cancelled.

    If the engine refuses the wave, each query is sent by itself, to find those that it means. If it
    then takes them all, the refusal stands for the whole wave.
    """
    flights = [_Flight(index, 0.0, 0, was_begun=True) for index in range(len(queries))]

    def send(wave: Sequence[_Flight]) -> list[Outcome]:
        try:
            answers = engine.generate([queries[flight.index] for flight in wave])
        except _REJECTIONS as error:
            return [flight.end_with(error, clock()) for flight in wave]
        if len(answers) != len(wave):
            raise RuntimeError(f"it gave {len(answers)} answers to {len(wave)} requests")
        now = clock()
        return [
            flight.end("lost" if answer is None else "answered", now, answer)
            for flight, answer in zip(wave, answers, strict=True)
        ]

    outcomes = send(flights)
    if len(flights) > 1 and outcomes[0].ending == "refused":
        singles = [each for flight in flights for each in send([flight])]
        if any(each.ending == "refused" for each in singles):
            outcomes = [
                replace(each, answer=each.answer and replace(each.answer, batched=False))
                for each in singles
            ]
    yield from outcomes


def _step_by_step(
    engine: ServingEngine,
    arrivals: Sequence[Arrival],
    queries: Sequence[Query],
    clock: Callable[[], float],
) -> Iterator[Outcome]:
    """Submit each query at its step, cancel those that ask for it, and step until all have ended.

    The burst's step is the furthest that any request has come: its own step of arrival, plus its
    tokens. If nothing is running, the next arrival does not wait for its step.
    """
    waiting = deque(sorted(range(len(arrivals)), key=lambda index: arrivals[index].at))
    flights, step = dict[str, _Flight](), 0

    def cancel(name: str) -> Outcome:
        return flights.pop(name).end("cancelled", clock(), engine.cancel(name))

    def submit(index: int) -> Iterator[Outcome]:
        name, flight = uuid.uuid4().hex, _Flight(index, clock(), step)
        try:
            engine.submit(name, queries[index])
        except _REJECTIONS as error:
            yield flight.end_with(error, clock())
            return
        flights[name] = flight
        if arrivals[index].cancel == AT_ONCE:
            yield cancel(name)

    def follow(update: Update, now: float) -> Iterator[Outcome]:
        flight = flights[update.name]
        cancel_after, flight.was_begun = arrivals[flight.index].cancel, True
        if update.tokens and flight.first_token is None:
            flight.first_token = now
        if update.error:
            yield flights.pop(update.name).end_with(update.error, now)
        elif update.answer:
            yield flights.pop(update.name).end("answered", now, update.answer)
        elif isinstance(cancel_after, int) and update.tokens >= cancel_after:
            yield cancel(update.name)

    try:
        while waiting or flights:
            while waiting and (not flights or arrivals[waiting[0]].at <= step):
                step = max(step, arrivals[waiting[0]].at)
                yield from submit(waiting.popleft())
            if not flights:
                break
            updates, now = engine.step(), clock()
            if updates is None:
                yield from (flights.pop(name).end("lost", now) for name in list(flights))
            for update in updates or ():
                if update.name in flights:  # News of a cancelled request may still be on its way.
                    step = max(step, flights[update.name].step + update.tokens)
                    yield from follow(update, now)
    finally:
        # After an error or an interruption, no request may stay in an engine that lives on.
        for name in flights:
            with contextlib.suppress(Exception):
                engine.cancel(name)

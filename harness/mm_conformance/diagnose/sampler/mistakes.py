"""The known mistakes of samplers. Each says how likely the target's tokens are if it is made."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mm_conformance.diagnose.sampler.steps import Steps
from mm_conformance.judge.sampling.candidates import Table
from mm_conformance.protocol.sampling import PENALTIES, Sampling, Stage

NO_CHANCE = 1e-4
"""The probability that a token is given if a mistake rules it out."""
_DEFAULT = Sampling()
_FACTORS = (0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.94, 1.06, 1.11, 1.18, 1.25, 1.4, 1.7, 2, 2.5)
_FORCING_BIAS = 20
_ADDED = ("presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Mistake:
    """One thing that a sampler may do wrong."""

    id: str
    """The kind of mistake. Those that differ only in a number share it."""
    sentence: str
    chances: Callable[[Steps], Table]
    """Gives the probability of each chosen token under a sampler that makes the mistake."""

    @property
    def is_of_the_temperature(self) -> bool:
        return self.id in (
            "temperature-ignored",
            "temperature-twice",
            "temperature-inverted",
            "temperature",
        )


def _changing(id_: str, sentence: str, change: Callable[[Sampling], dict[str, Any]]) -> Mistake:
    """Return the mistake of working with other parameters, which `change` gives by name."""
    return Mistake(id_, sentence, lambda s: s.chances(replace(s.sampling, **change(s.sampling))))


def _heating(id_: str, sentence: str, change: Callable[[float], float]) -> Mistake:
    return _changing(
        id_, sentence, lambda s: {} if s.is_greedy else {"temperature": change(s.temperature)}
    )


def _temperatures() -> Iterator[Mistake]:
    yield _heating("temperature-ignored", "the temperature is ignored", lambda _: 1.0)
    yield _heating("temperature-twice", "the temperature is applied twice", lambda t: t * t)
    yield _heating(
        "temperature-inverted", "the logits are multiplied by the temperature", lambda t: 1 / t
    )
    yield _heating(
        "greedy", "the choice is greedy, although a temperature was asked for", lambda _: 0.0
    )
    for factor in _FACTORS:
        sentence = f"the temperature is too {'high' if factor > 1 else 'low'}"
        yield _heating("temperature", sentence, lambda t, factor=factor: t * factor)  # type: ignore[misc]
    for heat in (0.3, 0.7, 1.0):
        yield _changing(
            "greedy-is-sampled",
            "a request with the temperature 0 is sampled",
            lambda s, heat=heat: {"temperature": heat} if s.is_greedy else {},  # type: ignore[misc]
        )
    yield Mistake("first-token-greedy", "the first token of an answer is greedy", _first_is_greedy)


def _first_is_greedy(steps: Steps) -> Table:
    greedy = steps.chances(replace(steps.sampling, temperature=0.0))
    return np.where(steps.seen.position[:, 0] == 0, greedy, steps.chances())


def _ignoring(sentence: str, *names: str) -> Mistake:
    defaults = {name: getattr(_DEFAULT, name) for name in names}
    return _changing(f"{'-'.join(names)}-ignored", sentence, lambda _: defaults)


def _reordering(first: Stage, second: Stage) -> Mistake:
    """Return the mistake of applying the stage `first` just before `second`, and not after it."""

    def chances(steps: Steps) -> Table:
        order = list(steps.sampler.order)
        if order.index(first) > order.index(second):
            order.remove(first)
            order.insert(order.index(second), first)
        return steps.chances(sampler=replace(steps.sampler, order=tuple(order)))

    names = (f"the {name}" if name == "temperature" else name for name in (first, second))
    return Mistake(f"{first}-before-{second}", "{} is applied before {}".format(*names), chances)


def _heating_late(*order: Stage) -> Mistake:
    """Return the mistake of applying both top_k and top_p before the temperature, in this order."""
    return replace(
        _reordering("top_p", "temperature"),
        chances=lambda steps: steps.chances(sampler=replace(steps.sampler, order=order)),
    )


def _hidden(name: str, value: float, tighter: Callable[[Any, Any], Any]) -> Mistake:
    """Return the mistake of applying a parameter that the request does not have."""

    def change(sampling: Sampling) -> dict[str, Any]:
        return {name: tighter(getattr(sampling, name), value) if name in sampling.asked else value}

    sentence = f"a hidden {name} of about {value:g} is applied, although it was not asked for"
    return _changing(f"hidden-{name}", sentence, change)


def _shifting(name: str, by: float) -> Mistake:
    """Return the mistake of using a value that is a little off the one that was asked for."""

    def change(sampling: Sampling) -> dict[str, Any]:
        value = getattr(sampling, name) + by
        is_valid = value > 0 or name == "min_tokens"  # A top_k of 0 would switch the cut off.
        return {name: value} if name in sampling.asked and is_valid else {}

    sentence = f"{name} acts as if it were {abs(by):g} {'higher' if by > 0 else 'lower'} than asked"
    return _changing(f"{name}-shifted", sentence, change)


def _dropping_the_last(steps: Steps) -> Table:
    if steps.sampling.top_p == 1 or not steps.sampling.is_random:
        return steps.chances()
    own = steps.distribution()
    last = np.where(own.likely > 0, own.ranks, 0).max(axis=1, keepdims=True)
    surely_last = np.where(own.low > 0, own.ranks, 0).max(axis=1, keepdims=True)
    is_gone = (own.ranks > 0) & (own.ranks >= surely_last)
    # If it is open where the cut falls, it is open which token is the last.
    share = np.where(is_gone, np.where(own.ranks == last, 0, 0.5), 1)
    return steps.reweighted(own.likely * share)


def _keeping_one_more(steps: Steps) -> Table:
    if steps.sampling.top_p == 1 or not steps.sampling.is_random:
        return steps.chances()
    own, uncut = steps.distribution(), steps.distribution(replace(steps.sampling, top_p=1.0))
    last = np.where(own.likely > 0, own.ranks, 0).max(axis=1, keepdims=True)
    return steps.reweighted(uncut.likely * (own.ranks <= last + 1))


def _absolute_min_p(steps: Steps) -> Table:
    if not steps.sampling.min_p or not steps.sampling.is_random:
        return steps.chances()
    uncut = steps.distribution(replace(steps.sampling, min_p=0.0, top_k=0, top_p=1.0))
    least = steps.sampling.min_p
    is_best = uncut.scores == uncut.scores.max(axis=1, keepdims=True)
    is_kept = (uncut.probabilities >= least) | is_best
    may_be_kept = uncut.high >= least * uncut.low.sum(axis=1, keepdims=True)
    return steps.reweighted(steps.distribution().likely * np.where(is_kept, 1, may_be_kept / 2))


def _thinning_the_tail(depth: float) -> Mistake:
    """Return the mistake of seldom drawing a token whose logit lies this far below the best."""

    def chances(steps: Steps) -> Table:
        own = steps.distribution()
        below = (own.scores.max(axis=1, keepdims=True) - own.scores) / own.temperature
        return steps.reweighted(own.likely * np.exp(-(below - depth).clip(0, 4)))

    sentence = "unlikely tokens come too seldom, as if the random numbers had too few bits"
    return Mistake("thin-tail", sentence, chances)


def _cuts() -> Iterator[Mistake]:
    for name in ("top_k", "top_p", "min_p"):
        yield _ignoring(f"{name} is ignored", name)
    yield _ignoring("top_k and top_p are ignored", "top_k", "top_p")
    for cut in ("top_p", "min_p"):
        yield from (_reordering(cut, "temperature"), _reordering("temperature", cut))
    yield from (
        _heating_late("top_k", "top_p", "temperature", "min_p"),
        _heating_late("top_k", "top_p", "min_p", "temperature"),
        _reordering("top_p", "top_k"),
        _reordering("top_p", "min_p"),
        _reordering("min_p", "top_p"),
    )
    yield Mistake("crossing-dropped", "the token that crosses top_p is dropped", _dropping_the_last)
    yield Mistake("top_p-one-more", "top_p keeps one token too many", _keeping_one_more)
    yield Mistake(
        "min_p-absolute",
        "min_p is taken as an absolute probability, and not as a share of the best token's",
        _absolute_min_p,
    )
    yield from (_shifting("top_k", by) for by in (-2, -1, 1, 2))
    yield from (_shifting("top_p", by) for by in (-0.1, -0.05, 0.05, 0.1))
    yield from (_hidden("top_k", k, min) for k in (2, 3, 5, 8, 10, 15, 20, 25, 32, 40, 50, 64))
    yield from map(_thinning_the_tail, (2, 3, 4, 5))
    yield from (_hidden("top_p", p, min) for p in (0.5, 0.7, 0.8, 0.9, 0.95, 0.98))
    yield from (_hidden("min_p", p, max) for p in (0.01, 0.02, 0.05, 0.1, 0.2))


def _scaling(name: str, factor: float) -> Mistake:
    def change(sampling: Sampling) -> dict[str, Any]:
        value = getattr(sampling, name)
        if name == "logit_bias":
            return {name: {token: bias * factor for token, bias in value.items()}}
        return {name: value**factor if name == "repetition_penalty" else value * factor}

    how = "the wrong way round" if factor < 0 else "too strongly" if factor > 1 else "too weakly"
    return _changing(f"{name}-scaled", f"{name} is applied {how}", change)


def _heat(sampling: Sampling) -> float:
    return 1 if sampling.is_greedy else sampling.temperature


def _counting(id_: str, sentence: str, counts: Callable[[Steps], dict[str, Any]]) -> Mistake:
    """Return the mistake of penalising by other counts of tokens, which `counts` gives."""

    def chances(steps: Steps) -> Table:
        if set(PENALTIES).isdisjoint(steps.sampling.asked):
            return steps.chances()
        return steps.chances(seen=replace(steps.seen, **counts(steps)))

    return Mistake(id_, sentence, chances)


def _without_the_last_token(steps: Steps) -> dict[str, Any]:
    seen = steps.seen
    is_last = (seen.ids == np.roll(seen.at_chosen(seen.ids), 1)[:, None]) & (seen.in_answer > 0)
    return {"in_answer": seen.in_answer - is_last}


def _compounding(steps: Steps) -> dict[str, Any]:
    seen = steps.seen
    further = steps.sampling.repetition_penalty ** (seen.in_answer + seen.in_prompt - 1).clip(0, 20)
    logits = seen.logprobs + seen.normaliser
    return {"logprobs": np.where(logits > 0, logits / further, logits * further) - seen.normaliser}


def _with_foreign_counts(steps: Steps) -> Table:
    """Penalise one or more of the best tokens, which any other answer is likely to have had."""
    if set(PENALTIES).isdisjoint(steps.sampling.asked):
        return steps.chances()
    ranks, seen = steps.distribution().ranks, steps.seen
    counts = (seen.in_answer + 3 * (ranks < best) for best in (1, 2, 4))
    return np.asarray(np.mean([steps.chances(seen=replace(seen, in_answer=c)) for c in counts], 0))


def _penalties() -> Iterator[Mistake]:
    yield _ignoring("min_tokens does not hold back the stop_token_ids", "stop_token_ids")
    for name in (*PENALTIES, "logit_bias", "min_tokens"):
        yield _ignoring(f"{name} is ignored", name)
    yield _ignoring("presence_penalty and frequency_penalty are ignored", *_ADDED)
    yield from (_shifting("min_tokens", by) for by in (-1, 1))
    yield _ignoring("the penalties are ignored", *PENALTIES)
    yield from (_scaling(name, by) for name in (*PENALTIES, "logit_bias") for by in (-1, 0.5, 2))
    yield _changing(
        "penalties-swapped",
        "presence_penalty and frequency_penalty are swapped",
        lambda s: {
            "presence_penalty": s.frequency_penalty,
            "frequency_penalty": s.presence_penalty,
        },
    )
    yield _changing(
        "frequency-as-presence",
        "frequency_penalty counts a token only once",
        lambda s: {
            "presence_penalty": s.presence_penalty + s.frequency_penalty,
            "frequency_penalty": 0.0,
        },
    )
    yield _changing(
        "penalties-late",
        "the penalties are applied after the temperature",
        lambda s: {name: getattr(s, name) * _heat(s) for name in _ADDED},
    )
    yield _changing(
        "logit_bias-only-up",
        "a negative logit_bias is ignored",
        lambda s: {"logit_bias": {token: bias for token, bias in s.logit_bias.items() if bias > 0}},
    )
    yield _changing(
        "logit_bias-late",
        "logit_bias is added after the temperature",
        lambda s: {"logit_bias": {token: bias * _heat(s) for token, bias in s.logit_bias.items()}},
    )
    yield Mistake(
        "prompt-penalised",
        "presence_penalty and frequency_penalty count the prompt's tokens too",
        lambda steps: steps.chances(sampler=replace(steps.sampler, penalises_prompt=True)),
    )
    yield _counting(
        "prompt-missed",
        "repetition_penalty misses the prompt's tokens",
        lambda s: {"in_prompt": 0 * s.seen.in_prompt},
    )
    yield _counting(
        "answer-missed",
        "the penalties miss the answer's own tokens",
        lambda s: {"in_answer": 0 * s.seen.in_answer},
    )
    yield _counting(
        "penalties-stale", "the penalties miss the answer's latest token", _without_the_last_token
    )
    yield _counting(
        "penalty-compounds", "repetition_penalty is applied for each occurrence", _compounding
    )
    yield Mistake(
        "foreign-counts",
        "the penalties count tokens that the answer lacks, as if they were another request's",
        _with_foreign_counts,
    )
    yield from (_hidden("repetition_penalty", value, max) for value in (1.03, 1.05, 1.1, 1.2, 1.3))
    yield from (_hidden(name, value, max) for name in _ADDED for value in (0.2, 0.5, 1.0))


def _from_any_of(steps: Steps, donors: Iterable[Sampling], names: Sequence[str]) -> Table:
    """Return the chances if each answer has the named parameters of the donor that fits it best."""
    taken = ({name: getattr(donor, name) for name in names} for donor in donors)
    options = {(each := replace(steps.sampling, **t)).distribution: each for t in taken}
    table = np.array([steps.chances(each) for each in options.values()])
    by_answer = [np.bincount(steps.answers, np.log(row + NO_CHANCE)) for row in table]
    best = np.argmax(by_answer, axis=0)[steps.answers]
    # Choosing among the donors for each answer has its price, which the first step pays.
    price = np.where(steps.seen.position[:, 0] == 0, len(table), 1)
    return np.asarray(table[best, np.arange(len(best))] / price)


def _ignoring_for_some(name: str) -> Mistake:
    """Return the mistake of losing a parameter in some requests, as on one path of the engine."""
    return Mistake(
        f"{name}-ignored-for-some",
        f"{name} is ignored for some requests",
        lambda steps: _from_any_of(steps, (steps.sampling, _DEFAULT), (name,)),
    )


def _borrowing(what: str, *names: str) -> Mistake:
    """Return the mistake of giving each request the named parameters of some request beside it."""
    return Mistake(
        f"anothers-{names[0] if len(names) < 4 else 'parameters'}",
        f"a request gets the {what} of another request in its batch",
        lambda steps: _from_any_of(steps, steps.neighbours, names),
    )


def _forced_by_a_neighbour(steps: Steps) -> Table:
    """Take for certain a token that a neighbour's `logit_bias` forces, though it has no column."""
    biases = (pair for other in steps.neighbours for pair in other.logit_bias.items())
    forced = {int(token) for token, bias in biases if bias >= _FORCING_BIAS}
    foreign = list(forced.difference(steps.sampling.boosted_ids))
    return np.where(np.isin(steps.seen.chosen_id[:, 0], foreign), 1, steps.chances())


def _favouring_repeats(factor: float) -> Mistake:
    def chances(steps: Steps) -> Table:
        tilt = np.where(steps.seen.in_answer > 0, factor, 1)
        return steps.reweighted(steps.distribution().probabilities * tilt)

    sentence = "tokens that the answer already has come too often, as if each step got the same "
    return Mistake("repeats-favoured", f"{sentence}random numbers or a negative penalty", chances)


def _favouring_drafts(factor: float | None) -> Mistake:
    """Return the mistake of accepting drafts this many times too readily, or with None always."""

    def chances(steps: Steps) -> Table:
        weights, is_draft = steps.distribution().probabilities, steps.seen.is_draft
        return steps.reweighted(
            weights * np.where(is_draft, factor, 1) if factor else weights + 1e3 * is_draft
        )

    sentence = "tokens that continue an earlier n-gram come too often, as if drafts were accepted "
    sentence += "too readily"
    return Mistake("drafts-favoured", sentence, chances)


def _blindly(steps: Steps) -> Table:
    seen = steps.seen
    far_tokens = seen.size[:, 0] - seen.ids.shape[1]
    return np.asarray(np.where(seen.at_chosen(seen.ids) < 0, far_tokens, 1) / seen.size[:, 0])


MISTAKES = (
    *_temperatures(),
    Mistake("blind", "a token is drawn from the whole vocabulary, whatever its logit", _blindly),
    *_cuts(),
    *_penalties(),
    *map(_ignoring_for_some, ("top_k", "top_p", "min_p", "logit_bias")),
    *(_borrowing(name, name) for name in ("temperature", "top_k", "top_p", "min_p", "logit_bias")),
    _borrowing("top_k and top_p", "top_p", "top_k"),
    _borrowing("penalties", *PENALTIES),
    _borrowing("sampling parameters", "temperature", "top_k", "top_p", "min_p", *PENALTIES),
    replace(_borrowing("logit_bias", "logit_bias"), chances=_forced_by_a_neighbour),
    *map(_favouring_repeats, (1.5, 3, 8)),
    *map(_favouring_drafts, (1.5, 2.5, 5, None)),
)
"""All known mistakes. If several fit equally well, the first is named."""

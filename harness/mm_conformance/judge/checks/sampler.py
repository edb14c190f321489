"""The checks of the sampler: for one answer, for all answers to a case, and for a whole run."""

from collections.abc import Iterator

from mm_conformance.judge.checks.check import Found
from mm_conformance.judge.checks.observed import ScoredAnswer, TargetRun
from mm_conformance.judge.sampling import stopping
from mm_conformance.judge.sampling.bets import best_win, visible_percent
from mm_conformance.judge.sampling.formats import after_thinking, format_flaws
from mm_conformance.judge.sampling.sample import Sample
from mm_conformance.judge.sampling.words import TROUBLE, sampler_flaw
from mm_conformance.recording.scores import END
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem, Weakness
from mm_conformance.results.sampling import independent

# An engine that hides its end token is believed unless the reference gives it less than this.
_UNLIKELY_END = -18.0
_LOST_FOR_EACH_KEPT, _FEWEST_SHARING_A_SEED = 3, 8


def choices(seen: ScoredAnswer) -> Iterator[Found]:
    answer = seen.answer
    if answer.sampling and answer.choices != answer.sampling.n:
        came = "1 answer" if answer.choices == 1 else f"{answer.choices} answers"
        yield sampler_flaw("wrong-n", f"n is {answer.sampling.n}, and {came} came")


def allowed_tokens(seen: ScoredAnswer) -> Iterator[Found]:
    return seen.sampled.flaws() if seen.sampled else iter(())


def endings(seen: ScoredAnswer) -> Iterator[Found]:
    """Check that the answer ends at its stop, and for no reason that the request lacks.

    If the engine does not show the tokens that end an answer, an ending that nothing explains is
    weak evidence.
    """
    answer, scores, sampler = seen.answer, seen.scores, seen.standard.sampler
    if not (sampling := answer.sampling) or not sampler:
        return
    yield from stopping.stop_flaws(answer, scores, sampling, sampler)
    if not seen.ends_unexplained or seen.stopped_unseen:
        return
    if sampler.shows_all_tokens:
        text = (
            f"the answer stops after {len(answer.tokens)} tokens, with no end token, no `stop` "
            "string and none of stop_token_ids"
        )
        yield sampler_flaw("stopped-early", text, len(answer.tokens))
    elif sampling.stop or sampling.stop_token_ids or scores.reference[-1, END] < _UNLIKELY_END:
        yield Weakness("hidden-stop")


def response_format(seen: ScoredAnswer) -> Iterator[Found]:
    answer, scores = seen.answer, seen.scores
    if answer.sampling and (schema := answer.sampling.json_schema) is not None:
        spelt = stopping.possible_texts(answer, scores, answer.sampling)[-1]
        text = spelt if (own := stopping.returned_text(answer)) is None else own
        prompt_end = "".join(map(scores.piece, scores.prompt_ids[-2:]))
        is_whole = stopping.is_whole(answer, scores, answer.sampling)
        if answer.final_text is None:
            text = after_thinking(text, prompt_end, is_whole=is_whole)
        yield from format_flaws(text, schema, is_whole=is_whole)


def distribution(sample: Sample) -> Iterator[Found]:
    return sample.distribution_flaws()


def independence(sample: Sample) -> Iterator[Found]:
    return sample.independence.flaws(sample.chance)


def seeds(sample: Sample) -> Iterator[Found]:
    return sample.seeds.flaws(sample.chance)


def all_draws(run: TargetRun) -> Iterator[Found]:
    """Bet against the random tokens of all passing cases together.

    They are weak evidence if they could not show even a temperature that is 50% off. So are the
    tokens of requests with a seed, if those are many and mostly have the same one.
    """
    totals = independent(draws for sums in run.sampler_sums for draws in sums.draws)
    chance, is_random = run.subject.chance_for_the_run, any(s.is_random for s in run.sampler_sums)
    if win := best_win(totals, chance):
        text = f"no case fails alone, but over all sampled answers, {win}."
        yield Problem("fail", text, run.label, summary=TROUBLE)
        return
    if _rests_on_a_shared_seed(run):
        yield Weakness("shared-seed")
    if is_random and visible_percent(totals, chance) is None:
        yield Weakness("few-draws")


def _rests_on_a_shared_seed(run: TargetRun) -> bool:
    """Return whether many requests have a seed, and so few of them count that they show nothing."""
    seeds = [seed for sums in run.sampler_sums for seed in sums.seeds]
    seeded = (d for sums in run.sampler_sums for d in sums.draws if d.seed is not None)
    is_shared = len(seeds) - len(set(seeds)) >= max(_FEWEST_SHARING_A_SEED, len(set(seeds)))
    return is_shared and not visible_percent(independent(seeded), run.subject.chance_for_the_run)


def all_seeds(run: TargetRun) -> Iterator[Found]:
    """Yield the weakness `unproven-seed` if most answers with equal seeds part early."""
    kept = sum(sums.seeds_kept for sums in run.sampler_sums)
    if sum(sums.seeds_lost for sums in run.sampler_sums) > _LOST_FOR_EACH_KEPT * kept:
        yield Weakness("unproven-seed")


def all_formats(run: TargetRun) -> Iterator[Found]:
    """Yield a weakness if no answer under a grammar is whole, or if grammars hide the model.

    They do so too if they hide it in all cases that have the LoRA adapter.
    """
    with_adapter = [case for case in run.with_adapter if case.status == "pass"]
    if any(cases and all(map(_hides_the_model, cases)) for cases in (run.passed, with_adapter)):
        yield Weakness("masked-logprobs")
    if "response_format" in untested(run):
        yield Weakness("unfinished-json")


def _hides_the_model(case: CaseResult) -> bool:
    return bool(case.sampler and "response_format" in case.sampler.asked and not case.noise)


def untested(run: TargetRun) -> list[str]:
    """Return the parameters that passing cases ask for, and that none of their answers has met."""
    met = {name for sums in run.sampler_sums for name in sums.met}
    return sorted({name for sums in run.sampler_sums for name in sums.asked} - met)

"""Combines the judgements of an attempt's requests into the result of the case."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mm_conformance.cases.model import Case, Request
from mm_conformance.judge.checks.check import Found
from mm_conformance.judge.parity import sums_of
from mm_conformance.judge.request import (
    Judgement,
    depends_on_media,
    divergence,
    figure_of,
    is_swamped,
)
from mm_conformance.judge.separate_flaws import separate_flaws
from mm_conformance.judge.subject import Standard
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem, Weakness, least_reassuring
from mm_conformance.results.measures import Noise

_SWAMPED = Problem(
    "error",
    "this model is so sensitive that another correct resampler or resizer moves its logprobs as "
    "far as the target's are off. Give it media at its own rate and size, or leave the case out.",
    summary="the twin is as far off as the target",
)
_BROKEN_REFERENCE = Problem("error", "the reference's own logprobs are not finite")


def gathered(
    result: CaseResult, case: Case, judged: Sequence[Judgement], standard: Standard
) -> tuple[CaseResult, list[Found]]:
    """Combine the judgements of a case's requests, and return two things.

    The first is the result with the requests' figures and texts filled in. The second is the list
    of flaws, problems and weaknesses that will decide its status. Of the flaws, that list has only
    the first of the first failing request, with the model's flaws before the sampler's. If all
    flaws may come from resizing or resampling the media, the list has an error in their place.
    """
    wrong = [n for n, each in enumerate(judged) if each.flaws and not is_swamped(each, standard)]
    failing = wrong or [n for n, each in enumerate(judged) if each.sampler_flaws]
    flawed = [n for n, each in enumerate(judged) if each.flaws]
    index = next(iter(failing or flawed), 0)
    dependence = {depends_on_media(judgement, standard) for judgement in judged} - {None}
    figures = filter(None, (figure_of(judgement, standard) for judgement in judged))
    result = replace(
        _with_routing(result, judged),
        checks=least_reassuring(check for judgement in judged for check in judgement.checks),
        figure=max(figures, key=lambda each: each.ratio / each.limit, default=None),
        sums=tuple(sums_of(j.answer, j.scores) for j in judged if not j.broken_reference),
        failing_requests=tuple(wrong),
        separate_flaws=tuple(
            replace(flaw, request=n)
            for n, each in enumerate(judged)
            for flaw in separate_flaws(each, standard)
        ),
        text=judged[index].scores.text,
        reference_text=judged[index].scores.reference_text,
        is_private=result.is_private or any(j.scores.exact_text for j in judged),
        depends_on_media=any(dependence) if dependence else None,
        noise=tuple(
            _noise(judgement, request, case)
            for request, judgement in zip(case.requests, judged, strict=False)
            if judgement.answer.top_k >= FEWEST_LOGPROBS
            and not judgement.is_mostly_masked
            and np.isfinite(judgement.error)
            and standard.policy.check == "noise"
        ),
        spiked_requests=sum("all-spikes" in each.weaknesses for each in judged),
    )
    found: list[Found] = [Weakness(name) for each in judged for name in each.weaknesses]
    if failing:
        result = replace(result, divergence=divergence(judged[index], index))
        flaws = judged[index].flaws if wrong else judged[index].sampler_flaws
        found.append(replace(flaws[0], request=index))
    elif flawed:
        result = replace(result, request=index, flaw=judged[index].flaws[0], figure=None)
        found.append(_SWAMPED)
    elif any(judgement.broken_reference for judgement in judged):
        found.append(_BROKEN_REFERENCE)
    return result, found + [problem for each in judged for problem in each.problems]


def _with_routing(result: CaseResult, judged: Sequence[Judgement]) -> CaseResult:
    """Fill in whether a mixture of experts was judged on the target's routing, or without it."""
    if not all(routers := [judgement.scores.routers for judgement in judged]):
        return result
    is_replayed = all(each and each.is_replayed for each in routers)
    is_told = any(judgement.answer.routing is not None for judgement in judged)
    return replace(
        result,
        routing="replayed" if is_replayed else "black-box",
        has_unfit_routing=is_told and not is_replayed,
    )


def _noise(judgement: Judgement, request: Request, case: Case) -> Noise:
    return Noise(
        judgement.error,
        judgement.floor,
        len(judgement.steps),
        _source(request),
        prompt=digest(request.messages)[:16],
        tolerance=case.tolerance or 1,
        is_resampled=judgement.scores.second_input,
    )


def _source(request: Request) -> str:
    """Return an id for the request's input, such as `image:1a2b3c4d`.

    It has the modality of the first asset and a digest of all the media, or without media `text`
    and a digest of the text. A digest gives away no private prompt.
    """
    if not request.assets:
        text = f"text:{[(message.role, message.parts) for message in request.messages]}"
        return f"text:{digest(text)[:8]}"
    media = " ".join(f"{asset.modality}:{asset.sha256[:12]}" for asset in request.assets)
    return f"{request.assets[0].modality}:{digest(f'{media} {request.resize_factor}')[:8]}"

"""Finds the stage of a fault from the wrong answer alone, with no further request."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.diagnose.causes import floor_ratio
from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.judge.noise import rms
from mm_conformance.judge.request import Judgement
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.recording.scores import BEST, BEST_COUNT, TOP
from mm_conformance.results.checks import Flaw

# Any looser comparison of the logprobs lowers the error a little. So a comparison counts only if it
# leaves at most this share of the error.
_COLLAPSE = 0.45


@dataclass(frozen=True)
class Located:
    """The stage of the engine in which a fault lies, and the evidence for that, in words."""

    stage: str
    evidence: str
    is_tentative: bool = False
    """Whether a comparison of modules may overrule this stage.

    A wrong module can cause the same symptom: a final norm with another scale looks like a
    temperature.
    """


def stage_from_answer(failing: FailingRequest) -> Located | None:
    """Return the stage that the wrong answer shows by itself, or None if probes are needed.

    A known failure of the output must not excuse a second fault in a router. So for a known
    failure, a flaw in the routing comes before the stage `output`.
    """
    place = _plainest_stage(failing)
    routing = [flaw for flaw in failing.judgement.flaws if flaw.layer is not None]
    if failing.awaited and routing and place and place.stage == "output":
        return _routing_stage(routing[0], failing.judgement)
    return place


def _plainest_stage(failing: FailingRequest) -> Located | None:
    judgement = failing.judgement
    if judgement.has("prompt"):
        return _prompt_stage(failing)
    if judgement.has("not-finite") or not judgement.flaws:
        return None
    if judgement.has("token", "top-k"):
        evidence = "the target's tokens, logprobs and ending contradict each other"
        if not failing.awaited or not judgement.has("error", "step"):
            return Located("output", evidence)
        # Wrong logprobs may be a second fault, which a known failure of the output must not excuse.
        # But if they are impossible and the tokens are right, they may be only misreported.
        if judgement.has("top-k") and not judgement.has("choice"):
            return Located("output", evidence, is_tentative=True)
    if all(flaw.kind == "spelling" for flaw in judgement.flaws):
        return Located("output", "its tokens conform, and their text does not")
    if judgement.flaws[0].layer is not None:
        return _routing_stage(judgement.flaws[0], judgement)
    ordinary = floor_ratio(len(judgement.steps))
    if judgement.answer.top_k < FEWEST_LOGPROBS:
        only_the_end = all(flaw.kind == "stop" for flaw in judgement.flaws)
        return Located("output", "only its ending is wrong") if only_the_end else None
    if not judgement.has("error", "step"):
        # What is allowed for flipped routers can make wrong numbers look ordinary.
        is_blurred = judgement.scores.routers and not judgement.scores.routers.is_replayed
        agrees = judgement.ratio <= ordinary and not is_blurred
        if agrees or all(flaw.kind == "stop" for flaw in judgement.flaws):
            return Located("output", "the model's own numbers agree with the reference's")
        return None
    for view, differences in _looser_views(judgement):
        if rms(differences) <= min(ordinary * judgement.floor, _COLLAPSE * judgement.error):
            return Located("output", f"its logprobs agree {view}", is_tentative=True)
    return None


def group_of(failing: FailingRequest) -> str:
    """Return the name of the group with which this request shares its module and setting.

    The name is the request's `group`, followed by the stage if the answer shows one by itself.
    """
    symptom = stage_from_answer(failing)
    return f"{failing.group}, {symptom.stage}" if symptom else failing.group


def _routing_stage(flaw: Flaw, judgement: Judgement) -> Located | None:
    """Return the stage `routing`, unless the logprobs are off too.

    A fault before a router changes the router's choice as well, but it also moves the logprobs.
    """
    agrees = judgement.ratio <= floor_ratio(len(judgement.steps))
    if flaw.kind == "routing" and (flaw.step is None or agrees):
        return Located("routing", f"the first layer that chooses other experts is {flaw.layer}")
    return None


def _prompt_stage(failing: FailingRequest) -> Located | None:
    if failing.judgement.answer.prompt_ids is None:  # Media could account for another length.
        return Located("prompt", "its length differs") if failing.kind == "text" else None
    scores, placeholders = failing.judgement.scores, failing.standard.facts.placeholder_ids
    ours, theirs = Counter(failing.judgement.answer.prompt_ids), Counter(scores.prompt_ids)
    counts = [sum(side[token] for token in placeholders) for side in (ours, theirs)]
    if counts[0] and counts[0] != counts[1]:
        return Located("media", f"its media takes {counts[0]} tokens instead of {counts[1]}")
    differing = [scores.pieces.get(str(token)) for token in (ours - theirs) + (theirs - ours)]
    shown = [piece.strip() for piece in differing if piece is not None]
    if failing.kind == "video" and shown and all(piece.isdigit() for piece in shown):
        return Located("media", "the numbers that describe the clip differ")
    return Located("prompt", "the prompt's tokens differ")


def _looser_views(judgement: Judgement) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield looser comparisons of the logprobs, each of which forgives one mistake in the output.

    Each pair has the words for the mistake, and the errors of the steps once it is forgiven.
    """
    answer, scores = judgement.answer, judgement.scores
    ours, table = answer.top_logprobs, scores.reference[: len(answer.tokens)]
    centred = ours - ours.mean(axis=1, keepdims=True)
    theirs = table[:, TOP] - table[:, TOP].mean(axis=1, keepdims=True)
    scale = float((centred * theirs).sum() / max((theirs * theirs).sum(), 1e-12))
    if scale > 0.1:
        residue = (centred / scale - theirs).std(axis=1)
        yield f"but for a temperature of {1 / scale:.2f}", residue

    ranked = -np.sort(-ours, axis=1)[:, :BEST_COUNT]
    best = -np.sort(-(scores.reference if scores.own is None else scores.own)[:, BEST], axis=1)
    own_step, next_step = ((ranked - best[n : n + len(ranked)]).std(axis=1) for n in (0, 1))
    # Any two steps look much alike once their ids are dropped, and a wide noise floor covers that.
    if rms(own_step) <= _COLLAPSE * rms(next_step):
        yield "by rank, but stand beside the wrong ids", own_step

    seen = set(answer.prompt_ids or ())
    unseen = []
    for step, token in enumerate(answer.tokens):
        fresh = [candidate not in seen for candidate in answer.top_ids[step].tolist()]
        if sum(fresh) >= FEWEST_LOGPROBS:
            unseen.append((ours[step] - table[step, TOP])[fresh].std())
        seen.add(token)
    if 2 * len(unseen) > len(answer.tokens):
        yield "but for tokens that came before, as under a repetition penalty", np.array(unseen)

"""Finds the stage of a fault from the outcomes of probes, which are changed requests.

`observe` gives a probe's outcome by name, or None if there is none. During a run it asks the
target, and afterwards it reads the recording. So both reach the same stage by the same steps.
"""

from collections.abc import Callable, Sequence

import numpy as np

from mm_conformance.diagnose.causes import floor_ratio, has_fallen, has_lost_its_routing
from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.diagnose.symptoms import Located
from mm_conformance.judge import noise
from mm_conformance.judge.request import Judgement

Observe = Callable[[str], Sequence[Judgement] | None]

# Not yet a stage: the fault is in preparing the media, in the encoder, or where the encoder's
# output joins the text. `fine_stage` narrows that down.
WITH_MEDIA = Located("", "a request without media conforms")
_NUMERIC = ("error", "step", "choice", "not-finite", "routing", "media-routing")
_PREFILLED_STEPS = 3


def coarse_stage(failing: FailingRequest, observe: Observe) -> Located | None:
    """Return the stage that the first probes show: language model, decode, batch or cache.

    Return `WITH_MEDIA` if a request with media fails alone and no probe shows one of those stages,
    and None if the probes show nothing. `observe` takes a probe's name, and returns the judgements
    of its answers or None.
    """
    alone = observe("alone")
    if failing.awaited and not alone:  # A probe that all requests share must excuse none of them.
        return None
    # This comes first, since a fault of caching can make the request without media fail too.
    if alone and is_relieved(failing.judgement, alone[0]):
        # The later probes send the request again too, so this must be ruled out before them.
        if fails(observe("again")):
            return Located("cache", "the request conforms once, but not when it is sent again")
        if failing.case.is_batch and fails(observe("together")):
            return Located("batch", "the request conforms alone, and fails beside the others")
        if fails(observe("after")):
            return Located("cache", "the request conforms on a fresh engine, but not after others")
        return None
    control = observe("text") if "text" in failing.standard.facts.modalities else None
    if control and fails(control):
        seen = "a request without media fails too"
        return _prefill_or_decode(failing, control[0], "text-prefill", observe, seen)
    if not alone:
        return None
    if failing.kind == "text":
        seen = "it has no media, and fails alone"
        return _prefill_or_decode(failing, alone[0], "prefill", observe, seen)
    return _decode_stage(alone[0], "prefill", observe) or WITH_MEDIA


def fine_stage(failing: FailingRequest, observe: Observe) -> Located | None:
    """Narrow down a fault that needs media to show, or return None if the probes cannot.

    This is the step after the first probes have shown no stage and no known mistake fits. `observe`
    takes a probe's name, and returns the judgements of its answers or None. The stage is `media`,
    `encoder`, `prompt` or `language-model`.

    The stages `encoder` and `language-model` are what is left once the first probes have ruled out
    others. So they are not given to a known failure if one of those probes is missing.
    """
    place = _stage_with_media(failing, observe)
    if not failing.awaited or not place or place.stage in ("media", "prompt"):
        return place
    alone = observe("alone")
    lacks_text = "text" in failing.standard.facts.modalities and not observe("text")
    return None if lacks_text or not alone or _lacks(alone[0], "prefill", observe) else place


def _stage_with_media(failing: FailingRequest, observe: Observe) -> Located | None:
    if failing.kind == "audio":
        if conforms(observe("plain-sound")):
            return Located("media", "short mono audio at the model's own rate conforms")
        # Without a text-only control, the decoder cannot be told from the encoder.
        if "text" in failing.standard.facts.modalities and fails(observe("flat")):
            return Located("encoder", "text conforms, and even silence fails")
        return None
    embedded = observe("embeddings")
    if fails(embedded):
        if len(failing.request.assets) > 1 and conforms(observe("neutral")):
            return Located("prompt", "it conforms when all its pictures are alike")
        return Located("language-model", "it fails on the reference's embeddings too")
    if failing.judgement.has("not-finite"):
        return Located("encoder", "text and embeddings give finite numbers") if embedded else None
    flat = observe("flat")
    if fails(flat):
        return Located("encoder", "text conforms, and even a flat grey picture fails")
    neutral = observe("neutral")
    if conforms(neutral) or (
        conforms(flat) and fails(neutral) and _is_much_worse_than_flat(flat, neutral)
    ):
        return Located("media", "a picture that preprocessing cannot change conforms")
    if fails(neutral):
        return Located("encoder", "a grey, symmetric picture that needs no scaling fails too")
    return None


def is_relieved(before: Judgement, after: Judgement) -> bool:
    """Return whether `after` has no flaw in its numbers, and clearly less error than `before`.

    The numbers are the logprobs, the choice of tokens and the routing. Other flaws, such as a wrong
    prompt or ending, are ignored. An answer that no longer tells its routing shows no relief.
    """
    if has_lost_its_routing(before, after):
        return False
    return not after.has(*_NUMERIC) and has_fallen(before, after)


def steps_to_prefill(judgement: Judgement) -> list[int]:
    """Return, in order, the at most three steps with the most logprob error, to repeat as prefills.

    Step 0 is left out, since a prefill has already computed it.
    """
    errors = np.nan_to_num(judgement.errors[1:], nan=np.inf)
    return sorted((np.argsort(-errors, kind="stable")[:_PREFILLED_STEPS] + 1).tolist())


def _prefill_or_decode(
    failing: FailingRequest, original: Judgement, probe: str, observe: Observe, seen: str
) -> Located | None:
    """Return the stage of a fault that needs no media, which is `decode` or `language-model`.

    `original` is the wrong answer, `probe` names the prefill of its worst steps, and `seen` is the
    evidence so far. If that probe is missing, a known failure gets no stage.
    """
    if _lacks(original, probe, observe):
        guess = Located("language-model", f"{seen}, and a fault of decoding was not ruled out")
        return None if failing.awaited else guess
    decode = _decode_stage(original, probe, observe)
    return decode or Located("language-model", f"{seen}, from its prefill on")


def _may_be_decode(original: Judgement) -> bool:
    """Return whether the answer's first step is right, and it has later steps."""
    if not steps_to_prefill(original):
        return False
    return bool(original.errors[0] <= 3 * noise.step_floors(original.steps, original.bound)[0])


def _lacks(original: Judgement, probe: str, observe: Observe) -> bool:
    """Return whether only this prefill probe could rule out `decode`, and it has no outcome."""
    return _may_be_decode(original) and not observe(probe)


def _decode_stage(original: Judgement, probe: str, observe: Observe) -> Located | None:
    if not _may_be_decode(original) or not (again := observe(probe)):
        return None
    later, floors = steps_to_prefill(original), noise.step_floors(original.steps, original.bound)
    steps = noise.Steps.joined([judgement.steps for judgement in again])
    errors = np.concatenate([judgement.errors for judgement in again])
    relieved = not noise.rms(errors) > 0.5 * noise.rms(original.errors[later])
    at_floor = noise.rms(errors) <= 2.5 * max(noise.rms(floors[later]), noise.rms(steps.floor))
    if relieved and at_floor:
        return Located("decode", "the worst steps conform when they are part of a prefill")
    return None


def fails(outcome: Sequence[Judgement] | None) -> bool:
    """Return whether the numbers of any answer of a probe are clearly off.

    They are if the logprobs, the choice of tokens or the routing have a flaw, or if the error is
    over 15% above what is usual for a healthy engine. A wrong prompt or ending does not count. A
    probe with no outcome does not fail.
    """
    return any(
        each.has(*_NUMERIC) or each.ratio > 1.15 * floor_ratio(len(each.steps))
        for each in outcome or ()
    )


def conforms(outcome: Sequence[Judgement] | None) -> bool:
    """Return whether a probe has answers, and the numbers of all of them are clearly right.

    The logprobs, the choice of tokens and the routing must have no flaw, and the error must be no
    more than is usual for a healthy engine, which is stricter than passing. The prompt and the
    ending are not looked at. False does not mean that the probe fails: it may be unclear.
    """
    return bool(outcome) and all(
        not each.has(*_NUMERIC) and each.ratio <= floor_ratio(len(each.steps))
        for each in outcome or ()
    )


def _is_much_worse_than_flat(
    flat: Sequence[Judgement] | None, neutral: Sequence[Judgement] | None
) -> bool:
    """Return whether the detailed `neutral` picture has over three times the flat picture's error.

    The arguments are the outcomes of the two probes, and errors are in noise floors. True points to
    preprocessing: a crop or a blur cannot show on a flat picture, whereas a fault in the encoder
    shows a little even there.
    """
    return bool(flat and neutral and neutral[0].ratio > 3 * flat[0].ratio)

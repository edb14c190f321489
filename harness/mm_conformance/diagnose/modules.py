"""Reads a comparison of the target's modules with the reference's, to name a stage and a module."""

from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.diagnose.symptoms import Located
from mm_conformance.protocol.modules import CONFORMS, NOT_FINITE, RAISED, WRONG, Point
from mm_conformance.recording.entries import Modules


def wrong_module(found: Modules | None) -> Point | None:
    """Return the compared tensor of the module that is blamed for the fault, or None.

    `found` is the recorded comparison of modules. The module's error must be at least four noise
    floors.
    """
    blame = found and found.blame
    return blame.point if blame and blame.kind == "module" and blame.point.ratio >= WRONG else None


def certain_stage(failing: FailingRequest, found: Modules | None) -> Located | None:
    """Return the stage that the comparison of modules, `found`, shows with no need for a probe.

    Return None if it shows no stage, or one that a probe must confirm: `decode`, or `media` in a
    request with several assets.
    """
    stage = _stage(found) if _can_tell(failing, found) else None
    # Two stages still need a probe. Pixels also differ if the pictures are only in another order,
    # and a fault at late positions also shows only in the decode steps.
    is_open = stage == "decode" or (stage == "media" and len(failing.request.assets) > 1)
    return Located(stage, describe(found)) if found and stage and not is_open else None


def stage_after_probes(
    failing: FailingRequest, found: Modules | None, probed: Located | None
) -> Located | None:
    """Combine the stage that the probes show, `probed`, with the comparison of modules, `found`.

    The probes' stage wins, and the modules decide only if there is none. But `media` becomes
    `encoder` if the pixels or features conform and the fault shows further in. Return None if
    neither shows a stage.
    """
    if not found or not _can_tell(failing, found):
        return probed
    if probed and probed.stage == "media" and _is_past_the_media(found):
        return Located("encoder", f"its pixels or features conform, and {describe(found)}")
    stage = _stage(found)
    return probed or (Located(stage, describe(found)) if stage else None)


def may_be_in_all_layers(found: Modules) -> bool:
    """Return whether the comparison `found` fits a mistake in every layer of the language model.

    It does if at least a quarter of those layers are off by over 1.4 noise floors, or none was
    compared. It also does if the first layer is off, since a norm's epsilon matters only where the
    hidden states are still small.
    """
    points = [p for p in found.points if p.kind == "output" and p.in_language_model]
    off = [point.module for point in points if point.ratio > RAISED]
    return 4 * len(off) >= len(points) or any(name.endswith(".0") for name in off)


def describe(found: Modules) -> str:
    """Say in one sentence what the comparison of the target's modules has shown."""
    if found.suspect is None:
        if not _is_whole(found):
            count = sum(point.kind == "output" for point in found.points)
            return f"{count} layers conform, and the others could not be compared"
        return "every module conforms on the target's own input, so the fault lies between them"
    suspect = found.blame.point if found.blame else found.points[found.suspect]
    figure = (
        "with numbers that are not finite" if suspect.ratio > NOT_FINITE**0.9 else _figure(suspect)
    )
    if suspect.only_decoding:
        figure += ", in decode steps only"
    if not found.blame:
        return f"{_name(suspect)} is the first that is off, {figure}"
    if found.blame.kind == "media":
        return f"the pixels or features that enter the model differ, {figure}"
    if found.blame.kind == "unmatched":
        return f"{_name(suspect)} could not be compared, since the engine holds it in another form"
    if suspect.ratio < WRONG:
        return (
            f"{_name(suspect)} is the first that is off, {figure}, which is too little to name a "
            "module"
        )
    if found.blame.kind == "side-input":
        return f"`{suspect.module}` is given another `{found.blame.argument}` than the reference's"
    has_gap = found.gap is not None and found.gap <= found.suspect
    if found.blame.kind == "between" and has_gap:
        return f"{_name(suspect)} is off, {figure}, and what comes before could not be compared"
    if found.blame.kind == "between" and suspect.kind == "answer" and found.lacks_decoding:
        return (
            f"the logprobs are off, {figure}, although every layer conforms in one pass over the "
            "prompt and the answer, so the fault lies after the last layer or in decoding"
        )
    if found.blame.kind == "between":
        before = [p.module for p in found.points[: found.suspect] if p.kind == "output"]
        after = f"after `{before[-1]}` and " if before else ""
        return f"the fault lies between modules, {after}before {_place(suspect)}, {figure}"
    off = [point.kind for point in found.points[: found.suspect] if point.ratio > CONFORMS]
    rest = "all before it conform"
    if has_gap:
        rest = "some before it could not be compared"
    elif off:
        rest = (
            "the pixels or features differ too"
            if "media" in off
            else "the differences before it do not move the answer"
        )
    return f"`{suspect.module}` is the first module that computes wrongly, {figure}; {rest}"


def _stage(found: Modules | None) -> str | None:
    if found and found.blame and found.blame.kind == "media":
        return "media"
    if not (point := wrong_module(found)):
        return None
    if not point.in_language_model:
        return "encoder"
    return "decode" if point.only_decoding else "language-model"


def _can_tell(failing: FailingRequest, found: Modules | None) -> bool:
    """Return whether the comparison of modules may be used to name this request's stage.

    If the stage would excuse a known failure, every layer must have been compared, and only one
    part of the model may be off. Otherwise a second fault could be excused with the first.
    """
    if not failing.awaited or not found:
        return True
    off = {(p.kind, p.in_language_model) for p in found.points if p.ratio > CONFORMS}
    return _is_whole(found) and len(off) == 1


def _is_whole(found: Modules) -> bool:
    return found.gap is None and bool(found.points) and found.points[-1].kind == "answer"


def _is_past_the_media(found: Modules) -> bool:
    is_inside = found.blame and found.blame.kind in ("module", "between")
    return bool(is_inside and found.points[0].kind == "media" and found.points[0].ratio <= CONFORMS)


def _figure(point: Point) -> str:
    return f"at {point.spelt} times its floor"


def _name(point: Point) -> str:
    return f"the input of {_place(point)}" if point.kind == "input" else _place(point)


def _place(point: Point) -> str:
    return {"answer": "the logprobs", "media": "the media"}.get(point.kind, f"`{point.module}`")

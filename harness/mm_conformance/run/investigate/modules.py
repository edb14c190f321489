"""Traces the target's modules on a failing request, and has the reference compare them."""

import shutil
from dataclasses import replace
from pathlib import Path

from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.diagnose.settings import why_hidden
from mm_conformance.diagnose.stages import is_relieved
from mm_conformance.diagnose.symptoms import group_of
from mm_conformance.judge.request import Judgement
from mm_conformance.protocol.engine import Switch
from mm_conformance.protocol.modules import Traced, TraceScope
from mm_conformance.recording.entries import Modules, Switched
from mm_conformance.run.investigate.investigator import Investigator
from mm_conformance.run.out_folder import TRACES, file_name
from mm_conformance.worker.client import WorkerError

_REPRODUCERS = "reproducers"
_NOT_COMPARED = "Could not compare modules"


def compare_modules(investigator: Investigator, failing: FailingRequest) -> None:
    """Find the target's module that departs from the reference on this request, and record it.

    Nothing is done if the recording already has that evidence, unless a reproducer is wanted for a
    suspect module. Nor is anything done if the target may not be asked, or an earlier comparison
    has failed. If the modules cannot be compared, the reason is added to the investigator's `gaps`.
    """
    known, group = investigator.evidence.modules(failing), group_of(failing)
    if known and (known.suspect is None or (known.blame and not investigator.writes_reproducers)):
        return
    if not investigator.has_target or not investigator.can_compare_modules:
        return
    if investigator.reference.loaded.engine != "transformers":
        _give_up(investigator, "only the transformers reference does that")
        return
    if why := why_hidden(investigator.target, investigator.pairing.target):
        _give_up(investigator, why)
        return
    scratch = (investigator.out / TRACES).absolute()
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        _compare(investigator, failing, group, scratch)
    except WorkerError as error:
        investigator.seconds_left()
        if not investigator.is_out_of_time:
            _give_up(investigator, str(error).rstrip(".")[:300])
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _give_up(investigator: Investigator, why: str) -> None:
    """Compare no more modules of this target, and note the reason for the report."""
    investigator.can_compare_modules = False
    investigator.gaps.append(f"{_NOT_COMPARED}: {why}.")


def _compare(
    investigator: Investigator, failing: FailingRequest, group: str, scratch: Path
) -> None:
    """Trace and compare all layers, and then look for the faulty module in the suspect layer.

    The traces are written under `scratch`, and the findings are appended to the recording. Engine
    features that keep modules from being traced are switched off meanwhile. If the failure is then
    gone, or the target's prompt is not the reference's, nothing is compared, and a note is added to
    the investigator's `gaps`.
    """
    label, reference = investigator.target.label, investigator.reference
    off = [switch for switch in investigator.pairing.target.switches if switch.hides_modules]
    traced, judgement = _trace(investigator, failing, off, scratch / "layers", ())
    if off:
        names, answer = tuple(switch.name for switch in off), judgement.answer
        limits = len(answer.tokens), True
        investigator.recording.append(
            Switched(label, group, failing.case.id, names, *limits, answer, judgement.scores)
        )
    is_gone = failing.judgement.flaws and is_relieved(failing.judgement, judgement)
    if is_gone or judgement.has("prompt"):
        investigator.gaps.append(
            f"{_NOT_COMPARED} for {group}: the failure is gone while they are traced."
        )
        return
    profile = reference.profile(traced, investigator.seconds_left())
    found = Modules(
        label,
        group,
        profile.points,
        profile.suspect,
        None,
        profile.gap,
        failing.case.id,
        profile.lacks_decoding,
    )
    investigator.recording.append(found)
    if profile.suspect is not None:
        if profile.inside:
            shutil.rmtree(traced.folder)
            traced, _ = _trace(investigator, failing, off, scratch / "inside", profile.inside)
        folder = (investigator.out / _REPRODUCERS / file_name(f"{label} {group}")).absolute()
        reproducer = str(folder) if investigator.writes_reproducers else None
        blame = reference.blame(traced, investigator.seconds_left(), reproducer)
        investigator.recording.append(replace(found, blame=blame))
        if reproducer and folder.exists():
            investigator.progress.say(f"The tensors of {blame.point.module} are in {folder}.")


def _trace(
    investigator: Investigator,
    failing: FailingRequest,
    off: list[Switch],
    folder: Path,
    inside: tuple[str, ...],
) -> tuple[Traced, Judgement]:
    """Have the target answer the failing request while its modules are traced to `folder`.

    `off` are the features to switch off, and `inside` names the layers whose inner modules are
    traced too. Return the trace's description for the reference, and the judgement of the traced
    answer. That answer is made as long as the failing answer, so that the engine computes no step
    beyond its last token.
    """
    length = max(len(failing.judgement.answer.tokens), 1)
    query = replace(investigator.probe_material(failing).query, max_tokens=length, ignore_eos=True)
    with investigator.asking(off, is_traced=True) as target:
        answer = target.trace([query], str(folder), TraceScope(inside), investigator.seconds_left())
    investigator.kinds_seen.add(failing.kind)
    judgement, passes = investigator.judge(failing, query, answer)
    return Traced(str(folder), answer, *passes.tightest, judgement.error), judgement

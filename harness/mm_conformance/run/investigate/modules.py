"""Traces the target's modules on a failing request, and has the reference compare them."""

import shutil
from dataclasses import replace
from pathlib import Path

from mm_conformance.diagnose.failing import Failing
from mm_conformance.diagnose.stages import is_relieved
from mm_conformance.diagnose.symptoms import group_of
from mm_conformance.judge.request import Judgement
from mm_conformance.protocol.engine import Switch
from mm_conformance.protocol.modules import Traced
from mm_conformance.recording.entries import Modules, Switched
from mm_conformance.run.investigate.bench import Bench
from mm_conformance.run.out_folder import file_name
from mm_conformance.worker.client import WorkerError

_SCRATCH, _REPRODUCERS = ".mm-conformance-traces", "reproducers"
_NOT_COMPARED = "Could not compare modules"


def compare_modules(bench: Bench, failing: Failing) -> None:
    known, group = bench.evidence.modules(failing), group_of(failing)
    if known and (known.suspect is None or (known.blame and not bench.writes_reproducers)):
        return
    if not bench.has_target or any(gap.startswith(f"{_NOT_COMPARED}:") for gap in bench.gaps):
        return
    if bench.reference.loaded.engine != "transformers":
        bench.gaps.append(f"{_NOT_COMPARED}: only the transformers reference does that.")
        return
    scratch = (bench.out / _SCRATCH).absolute()
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        _compare(bench, failing, group, scratch)
    except WorkerError as error:
        bench.seconds_left()
        if not bench.is_out_of_time:
            bench.gaps.append(f"{_NOT_COMPARED}: {str(error).rstrip('.'):.300}.")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _compare(bench: Bench, failing: Failing, group: str, scratch: Path) -> None:
    label, reference = bench.target.label, bench.reference
    off = [switch for switch in bench.pairing.target.switches if switch.hides_modules]
    traced, judgement = _trace(bench, failing, off, scratch / "layers", ())
    if off:
        names, answer = tuple(switch.name for switch in off), judgement.answer
        limits = len(answer.tokens), True
        bench.recording.append(
            Switched(label, group, failing.case.id, names, *limits, answer, judgement.scores)
        )
    is_gone = failing.judgement.flaws and is_relieved(failing.judgement, judgement)
    if is_gone or judgement.has("prompt"):
        bench.gaps.append(
            f"{_NOT_COMPARED} for {group}: the failure is gone while they are traced."
        )
        return
    profile = reference.profile(traced, bench.seconds_left())
    found = Modules(
        label, group, profile.points, profile.suspect, None, profile.gap, failing.case.id
    )
    bench.recording.append(found)
    if profile.suspect is not None:
        if profile.inside:
            shutil.rmtree(traced.folder)
            traced, _ = _trace(bench, failing, off, scratch / "inside", profile.inside)
        folder = (bench.out / _REPRODUCERS / file_name(f"{label} {group}")).absolute()
        reproducer = str(folder) if bench.writes_reproducers else None
        blame = reference.blame(traced, bench.seconds_left(), reproducer)
        bench.recording.append(replace(found, blame=blame))
        if reproducer and folder.exists():
            bench.progress.say(f"The tensors of {blame.point.module} are in {folder}.")


def _trace(
    bench: Bench, failing: Failing, off: list[Switch], folder: Path, inside: tuple[str, ...]
) -> tuple[Traced, Judgement]:
    """To a fixed length, so that the engine computes no step ahead of its last."""
    length = max(len(failing.judgement.answer.tokens), 1)
    query = replace(bench.probe_material(failing).query, max_tokens=length, ignore_eos=True)
    with bench.asking(off, is_traced=True) as target:
        answer = target.trace(query, str(folder), inside, bench.seconds_left())
    bench.kinds_seen.add(failing.kind)
    judgement, passes = bench.judge(failing, query, answer)
    own = "own" in passes.others
    job = passes.others["own"] if own else passes.reference
    twin = passes.others.get("own_twin" if own else "twin")
    return Traced(str(folder), answer, job, twin, judgement.error), judgement

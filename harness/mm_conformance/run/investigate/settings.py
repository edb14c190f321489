"""Restarts the target with features switched off, to find the setting that causes a failure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.diagnose.probes import PROBES
from mm_conformance.diagnose.settings import CONFIRMATIONS, is_cured, judged, switches_of
from mm_conformance.diagnose.symptoms import group_of
from mm_conformance.judge.request import Judgement
from mm_conformance.protocol.engine import Switch
from mm_conformance.recording.entries import Switched
from mm_conformance.run.investigate.investigator import Investigator, OutOfTime
from mm_conformance.worker.client import WorkerError


@dataclass(frozen=True)
class Repetition:
    """A failing request, and the name of the probe that makes the request fail again."""

    failing: FailingRequest
    probe: str


def find_setting(
    investigator: Investigator, first: Repetition, others: Sequence[Repetition]
) -> None:
    """Search for one engine feature whose switching off cures `first`, and record each try.

    To confirm a feature that is found, `first` is repeated with the feature on. If it still fails,
    it is repeated with the feature off, and the `others` are then asked once each. Nothing is done
    if the target has no such features or may not be asked, or if the recording already shows the
    setting.
    """
    failing, switches = first.failing, switches_of(investigator.target, investigator.pairing.target)
    earlier = {
        trial.off: judged(failing, trial)
        for trial in investigator.evidence.of_type(Switched)
        if (trial.group, trial.case) == (group_of(failing), failing.case.id)
    }

    def cures(names: tuple[str, ...]) -> bool | None:
        """Return whether switching off these features cures the failure. None if no answer came.

        Unless the recording already held that try, the target is restarted to find out.
        """
        off = [switches[name] for name in names]
        outcome = (
            earlier[names] if names in earlier else _restart_and_repeat(investigator, off, [first])
        )
        return None if outcome is None else is_cured(failing.judgement, outcome)

    if not switches or not investigator.has_target or investigator.evidence.setting(failing):
        return
    if investigator.target.is_loaded:
        names = ", ".join(switches)
        investigator.note(f"No setting was switched off, since that needs a restart ({names}).")
        return
    known = (off for off in earlier if off and {*off} <= switches.keys() and cures(off))
    # A start that takes too long ends the search, and leaves the rest of the time to other steps.
    try:
        if found := _bisect(min(known, key=len, default=tuple(switches)), cures):
            asked = [first] * CONFIRMATIONS
            again = _restart_and_repeat(investigator, [], asked)
            if again and again.flaws:
                _restart_and_repeat(investigator, [switches[found]], [*asked, *others])
    except OutOfTime:
        investigator.is_out_of_time = True


def _bisect(
    names: tuple[str, ...],
    cures: Callable[[tuple[str, ...]], bool | None],
    *,
    is_known: bool = False,
) -> str | None:
    """Bisect `names` for one feature whose switching off alone cures the failure, or return None.

    `cures` says whether switching off the given features cures the failure. It returns None if the
    target then gives no answer, and each half is then still tried. `is_known` says that switching
    off all of `names` is already known to cure.
    """
    outcome = True if is_known and len(names) > 1 else cures(names)
    if outcome is False or len(names) == 1:
        return names[0] if outcome else None
    half = len(names) // 2
    return _bisect(names[:half], cures) or _bisect(names[half:], cures, is_known=bool(outcome))


def _restart_and_repeat(
    investigator: Investigator, off: Sequence[Switch], asked: Sequence[Repetition]
) -> Judgement | None:
    """Restart the target with the features in `off` switched off, and repeat the requests.

    Return the judgement of the first request's answer, or None if there was no answer.
    """
    investigator.stop()
    outcomes = [_repeat(investigator, off, each) for each in asked]
    return outcomes[0]


def _repeat(
    investigator: Investigator, off: Sequence[Switch], repetition: Repetition
) -> Judgement | None:
    """Ask a failing request again with the features in `off` switched off, and record the outcome.

    Return the judgement of the answer, or None if there was no answer.
    """
    failing, kind, answer, scores = repetition.failing, PROBES[repetition.probe], None, None
    try:
        with investigator.asking(off):
            queries = kind.queries(investigator.probe_material(failing))
        index = failing.index if kind.is_batch else -1
        answer = investigator.ask(queries, off, is_batch=kind.is_batch)[index]
        investigator.kinds_seen.add(failing.kind)
        scores = investigator.judge(failing, queries[index], answer)[0].scores
    except WorkerError:
        if investigator.is_out_of_time:
            raise OutOfTime from None
    names, request = tuple(switch.name for switch in off), failing.request
    limits = request.max_tokens, request.ignore_eos
    trial = Switched(
        investigator.target.label,
        group_of(failing),
        failing.case.id,
        names,
        *limits,
        answer,
        scores,
    )
    investigator.recording.append(trial)
    return judged(failing, trial)

"""Reads the evidence that a recording holds on a target's failures, and draws conclusions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from mm_conformance.diagnose import modules, settings
from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.diagnose.probes import PROBES, observer
from mm_conformance.diagnose.stages import WITH_MEDIA, coarse_stage, conforms, fails, fine_stage
from mm_conformance.diagnose.symptoms import Located, group_of, stage_from_answer
from mm_conformance.judge.privacy import shown_message
from mm_conformance.judge.subject import Subject
from mm_conformance.recording.entries import Diagnosed, Modules, Probe, Switched
from mm_conformance.recording.file import Recording
from mm_conformance.results.case import GROSS, Inquiry

E = TypeVar("E", Probe, Modules, Switched, Diagnosed)
_REPETITIONS = ("alone", "together", "after", "again")


@dataclass(frozen=True)
class Conclusion:
    """What the diagnosis has shown for a group of cases that fail alike.

    It has the stage, the first wrong module, and the setting without which the failure goes away.
    Each is None if it was not shown.
    """

    place: Located | None
    module: str | None
    setting: str | None
    inquiry: Inquiry


@dataclass(frozen=True)
class Evidence:
    """The probes, module comparisons and restarts with settings off, as recorded for one target."""

    recording: Recording
    subject: Subject

    def of_type(self, kind: type[E]) -> list[E]:
        return [e for e in self.recording.of_type(kind) if e.target == self.subject.target.label]

    def modules(self, failing: FailingRequest) -> Modules | None:
        """Return the comparison of modules that was recorded for this request's group, or None.

        A group is a set of failures with the same kind of request and symptom. A comparison on
        single requests also serves for batches with the same kind of media.
        """
        # An entry with a blame wins, since a later search may have run out of time before its own.
        entries = sorted(self.of_type(Modules), key=lambda entry: entry.blame is not None)
        found = {entry.group: entry for entry in entries}
        return next((found[group] for group in _groups(failing) if group in found), None)

    def place(self, failing: FailingRequest) -> Located | None:
        """Return the stage in which the request's fault lies, or None if nothing shows a stage.

        A stage that the answer shows for certain comes first, then one that the modules show for
        certain, then one that the answer suggests, and last what the probes show.
        """
        symptom, found = stage_from_answer(failing), self.modules(failing)
        if symptom and not symptom.is_tentative:
            return symptom
        certain = modules.certain_stage(failing, found)
        return (
            certain
            or symptom
            or modules.stage_after_probes(failing, found, self._stage_from_probes(failing))
        )

    def setting(self, failing: FailingRequest) -> str | None:
        """Return the name of the setting without which the failure goes away, or None."""
        trials = self.of_type(Switched)
        found = (settings.sole_setting(failing, trials, group) for group in _groups(failing))
        return next(filter(None, found), None)

    def _in_its_recorded_group(self, failing: FailingRequest) -> FailingRequest:
        """Return the failing request as a member of the group under which the run probed it.

        A request with a known failure is a group by itself. But if the known failure was added
        after the run, the request's probes are recorded under another group's name.
        """
        alone = [p for p in self.of_type(Probe) if p.name == "alone" and p.scores]
        if not failing.awaited or any(probe.group == failing.group for probe in alone):
            return failing
        kind = failing.group.removesuffix(failing.cohort)
        for probe in alone:
            if probe.group.partition(",")[0] == kind and failing.was_asked_in(probe):
                return replace(failing, cohort=probe.group.removeprefix(kind))
        return failing

    def reproduces(self, failing: FailingRequest) -> bool:
        """Return whether a probe that repeated the request got an answer like the failing one.

        The probes are those of the request's group that sent it alone, in its batch or after
        others.
        """
        group = self._in_its_recorded_group(failing).group
        probes = (p for p in self.of_type(Probe) if p.group == group and p.name in _REPETITIONS)
        return any(failing.resembles(answer) for probe in probes for answer in probe.answers)

    def conclusion(self, failing: FailingRequest) -> Conclusion:
        failing = self._in_its_recorded_group(failing)
        found, setting = self.modules(failing), self.setting(failing)
        switch = settings.switches_of(self.subject.target, self.subject.info).get(setting or "")
        endings = {each.shard: each for each in self.of_type(Diagnosed)}.values()
        is_off = not endings and self.subject.config.diagnosis_seconds == 0
        tried = [
            *self._steps(failing, found),
            *dict.fromkeys(self._shown_gap(gap) for ending in endings for gap in ending.gaps),
        ]
        if is_off:
            tried.append("Only the answer itself was read, because --diagnosis-seconds is 0.")
        inquiry = Inquiry(
            tuple(tried),
            is_off or any(ending.is_out_of_time for ending in endings),
            modules.describe(found) if found else "",
            found.points if found else (),
            found.suspect if found else None,
            settings.describe_change(switch) if switch else "",
            found.case if found else "",
            self._is_steady(failing),
        )
        wrong = modules.wrong_module(found)
        return Conclusion(self.place(failing), wrong.module if wrong else None, setting, inquiry)

    def _is_steady(self, failing: FailingRequest) -> bool:
        """Return whether the failure came again, or is gross and was not asked for again."""
        own = (probe for probe in self.of_type(Probe) if probe.group in failing.groups)
        if again := [probe for probe in own if probe.name in _REPETITIONS]:
            return any(fails(failing.judge_probe(probe)) for probe in again)
        return failing.judgement.has("prompt") or failing.judgement.ratio > GROSS

    def _shown_gap(self, gap: str) -> str:
        """Return the sentence on why a step was not taken, in a form that is safe to show.

        The text after the colon may be an engine's own message, which a private run withholds.
        """
        what, colon, why = gap.partition(": ")
        return what + colon + shown_message(why, self.subject.config, may_quote=bool(colon))

    def _stage_from_probes(self, failing: FailingRequest) -> Located | None:
        probes = self.of_type(Probe)
        probed = [group for group in failing.groups if any(p.group == group for p in probes)]
        for group in probed or failing.groups:
            observe = observer(failing, probes, group)
            place = coarse_stage(failing, observe)
            if place := fine_stage(failing, observe) if place is WITH_MEDIA else place:
                return place
        return None

    def _steps(self, failing: FailingRequest, found: Modules | None) -> Iterator[str]:
        if symptom := stage_from_answer(failing):
            yield f"Read the answer: {symptom.evidence}."
        if found:
            how = f"on the target's own input, in {found.case}"
            yield f"Compared each layer {how}: {modules.describe(found)}."
        probes, info = [] if symptom else self.of_type(Probe), self.subject.info
        probed = self._stage_from_probes(failing)
        for name, kind in PROBES.items():
            outcomes = (observer(failing, probes, group)(name) for group in failing.groups[::-1])
            if outcome := next(filter(None, outcomes), None):
                what, clear = kind.what, f"it conforms, which rules out {kind.rules_out}"
                if name == "text" and failing.kind == "text":
                    what, clear = "another text", "it conforms, so the fault needs a certain prompt"
                if name == "alone" and not (info and info.outlives_worker):
                    what += ", on a fresh engine"
                result = "it fails" if fails(outcome) else clear if conforms(outcome) else "unclear"
                if name.endswith("prefill") and probed and probed.stage == "decode":
                    result = clear  # One step tells too little, so these are judged together.
                yield f"Tried {what}: {result}."
        trials = [settings.of_one_request(self.of_type(Switched), g) for g in _groups(failing)]
        yield from dict.fromkeys(_switching_steps(failing, next(filter(None, trials), [])))


def _groups(failing: FailingRequest) -> Sequence[str]:
    return [group_of(failing)] if stage_from_answer(failing) else failing.groups


def _switching_steps(failing: FailingRequest, trials: Sequence[Switched]) -> Iterator[str]:
    for trial in trials:
        how = f"with {', '.join(trial.off)} off" if trial.off else "as it is"
        if (outcome := settings.judged(failing, trial)) is None:
            result = "it gives no answer"
        elif outcome.flaws:
            result = "it fails, which rules that out" if trial.off else "it fails"
        else:
            result = "it conforms"
        yield f"Started the target {how}: {result}."

"""Finds what has changed between two runs: statuses, errors, speeds and settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mm_conformance.comparison.growth import grown_errors
from mm_conformance.results.case import CaseResult
from mm_conformance.results.measures import Timing
from mm_conformance.results.run import Results
from mm_conformance.results.tested import ModelIdentity

# A case is slower if its speed falls by more than this factor and it takes this much more time.
_SLOWER, _LEAST_SECONDS = 1.5, 0.25

Pair = tuple[CaseResult, CaseResult]
"""The results of one case in the old run and in the new run, in that order."""


@dataclass(frozen=True)
class Changes:
    """The differences between a new run and an old run, the baseline."""

    newly_failing: tuple[CaseResult, ...]
    """The cases that keep the new run from passing, and did not do so in the old run.

    Such a case fails, has an error, or passes although it is a known failure. It counts too if the
    old run lacks it or did not finish it.
    """
    fixed: tuple[CaseResult, ...]
    """The cases that were finished and kept the old run from passing, and pass in the new run."""
    still_failing: tuple[CaseResult, ...]
    """The cases that keep both runs from passing, unless the old run did not finish them."""
    unjudged: tuple[CaseResult, ...] = ()
    """The cases that the new run checks less strictly than the old run did.

    They are newly skipped or excused as known failures, or they pass on weaker evidence.
    """
    growth: tuple[str, ...] = ()
    """A sentence for each target, modality or case that passes with a grown logprob error."""
    slower: tuple[str, ...] = ()
    """A line for each passing case that has become much slower, with its old and new speed."""
    settings: tuple[str, ...] = ()
    """A line for each version or setting that differs between the two runs."""
    added: tuple[CaseResult, ...] = ()
    """The cases that only the new run has."""
    removed: tuple[CaseResult, ...] = ()
    """The cases that only the old run has."""
    edited: tuple[CaseResult, ...] = ()
    """The cases that both runs have under one id, but with different content."""
    alike: tuple[Pair, ...] = ()
    """The old and the new result of each case that both runs have, except those in `edited`."""
    otherwise_failing: tuple[Pair, ...] = ()
    """The old and the new result of each case that goes wrong in both runs, in different ways.

    That means another status or another kind of trouble, such as a crash in place of a wrong
    answer. Another stage or cause does not count.
    """

    @property
    def counts(self) -> tuple[int, int, int]:
        """The numbers of cases that are newly failing, fixed and still failing."""
        return len(self.newly_failing), len(self.fixed), len(self.still_failing)

    @property
    def remarks(self) -> tuple[str, ...]:
        """A line for each case that is judged less, fails differently, is gone or is slower.

        A line for each version or setting that differs comes last.
        """
        return (
            *(f"no longer judged: {case.id}" for case in self.unjudged),
            *(f"fails in another way: {case.id}" for _, case in self.otherwise_failing),
            *(f"no longer run: {case.id}" for case in self.removed),
            *(f"slower: {text}" for text in self.slower),
            *(f"differs: {text}" for text in self.settings),
        )


def compare(results: Results, baseline: Results) -> Changes:
    """Return what has changed from the old run, `baseline`, to the new run, `results`.

    Targets are paired by name. If each run has only one target, the names do not matter.
    """
    is_single = all(len({c.target for c in run.cases}) == 1 for run in (results, baseline))

    def key(case: CaseResult) -> tuple[str, str]:
        return "" if is_single else case.target, case.id

    before, now = ({key(case): case for case in run.cases} for run in (baseline, results))
    pairs = [(before[name], case) for name, case in now.items() if name in before]
    known = {key(new): new for old, new in pairs if old.is_red and not old.awaits}
    alike = [(a, b) for a, b in pairs if a.digest == b.digest or not (a.digest and b.digest)]
    passing = [(old, new) for old, new in alike if old.status == new.status == "pass"]
    return Changes(
        newly_failing=tuple(c for name, c in now.items() if c.is_red and name not in known),
        # A case that is now skipped, removed or excused has not been fixed.
        fixed=tuple(case for case in known.values() if case.status == "pass"),
        still_failing=tuple(case for case in known.values() if case.is_red),
        unjudged=tuple(new for old, new in pairs if _is_judged_less(old, new)),
        growth=tuple(grown_errors(passing)) if replaced_model(results, baseline) is None else (),
        slower=tuple(_slower(passing)),
        settings=tuple(_differences(baseline.tested.settings, results.tested.settings)),
        added=tuple(case for name, case in now.items() if name not in before),
        removed=tuple(case for name, case in before.items() if name not in now),
        edited=tuple(b for a, b in pairs if a.digest and b.digest and a.digest != b.digest),
        alike=tuple(alike),
        otherwise_failing=tuple(pair for pair in pairs if _fails_otherwise(*pair)),
    )


def replaced_model(results: Results, baseline: Results) -> str | None:
    """Return a model of the baseline in whose place the new run has another, or else None.

    Two models differ if they share neither their id nor their revision. The model is named by its
    id, or by its revision if it has no id.
    """
    for name, model in baseline.tested.models.items():
        other = results.tested.models.get(name, ModelIdentity())
        old, new = ({each.id, each.revision} - {None, ""} for each in (model, other))
        if old and new and not old & new:
            return model.id or model.revision
    return None


def _is_judged_less(old: CaseResult, new: CaseResult) -> bool:
    """Return whether a case is newly skipped or excused, or now passes on weaker evidence."""
    if old.status == new.status == "pass":
        return bool({*new.weaknesses} - {*old.weaknesses, "all-spikes"})
    return new.status != old.status and new.status in ("skip", "xfail")


def _fails_otherwise(old: CaseResult, new: CaseResult) -> bool:
    """Return whether a case goes wrong in both runs, but with another status or kind of trouble.

    A case that is excused as a known failure in both runs counts too, if its trouble differs.
    """
    if old.status != new.status:
        return old.is_red and not old.awaits and new.is_red
    return new.status != "pass" and old.all_trouble not in (None, new.all_trouble)


def _slower(pairs: Sequence[Pair]) -> Iterator[str]:
    for old, new in pairs:
        then, now = old.timing or Timing(), new.timing or Timing()
        before, after = then.tokens_per_second or 0, now.tokens_per_second or 0
        if before > _SLOWER * after > 0 and now.seconds - then.seconds > _LEAST_SECONDS:
            yield f"{new.id} on {new.target}, {before:.3g} to {after:.3g} tokens a second"


def _differences(old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    for name in dict.fromkeys([*old, *new]) if old and new else ():
        if old.get(name) != new.get(name) and " env " in name:
            yield f"{name}, whose value is not shown"  # Any variable may hold a secret.
        elif old.get(name) != new.get(name):
            yield f"{name}, {old.get(name, 'none')} to {new.get(name, 'none')}"

"""What has changed between two runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mm_conformance.comparison.growth import grown
from mm_conformance.results.case import CaseResult
from mm_conformance.results.measures import Timing
from mm_conformance.results.run import Results
from mm_conformance.results.tested import ModelIdentity

_SLOWER, _LEAST_SECONDS = 1.5, 0.25

Pair = tuple[CaseResult, CaseResult]


@dataclass(frozen=True)
class Changes:
    newly_failing: tuple[CaseResult, ...]
    fixed: tuple[CaseResult, ...]
    still_failing: tuple[CaseResult, ...]
    unjudged: tuple[CaseResult, ...] = ()
    """They are now skipped or excused, or pass on weaker evidence."""
    growth: tuple[str, ...] = ()
    slower: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    """The versions and settings that differ."""
    added: tuple[CaseResult, ...] = ()
    removed: tuple[CaseResult, ...] = ()
    edited: tuple[CaseResult, ...] = ()
    alike: tuple[Pair, ...] = ()
    """The cases that both runs have with the same content, the earlier first."""
    otherwise_failing: tuple[Pair, ...] = ()
    """They did not pass, and now go wrong in another way."""

    @property
    def counts(self) -> tuple[int, int, int]:
        return len(self.newly_failing), len(self.fixed), len(self.still_failing)

    @property
    def remarks(self) -> tuple[str, ...]:
        """Beside the cases' statuses and the growth."""
        return (
            *(f"no longer judged: {case.id}" for case in self.unjudged),
            *(f"fails in another way: {case.id}" for _, case in self.otherwise_failing),
            *(f"no longer run: {case.id}" for case in self.removed),
            *(f"slower: {text}" for text in self.slower),
            *(f"differs: {text}" for text in self.settings),
        )


def compare(results: Results, baseline: Results) -> Changes:
    """Targets are paired by name. Where each run has only one, those two are."""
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
        growth=tuple(grown(passing)) if other_model(results, baseline) is None else (),
        slower=tuple(_slower(passing)),
        settings=tuple(_differences(baseline.tested.settings, results.tested.settings)),
        added=tuple(case for name, case in now.items() if name not in before),
        removed=tuple(case for name, case in before.items() if name not in now),
        edited=tuple(b for a, b in pairs if a.digest and b.digest and a.digest != b.digest),
        alike=tuple(alike),
        otherwise_failing=tuple(pair for pair in pairs if _fails_otherwise(*pair)),
    )


def other_model(results: Results, baseline: Results) -> str | None:
    """Find a model of the baseline in whose place is one with another id and other files."""
    for name, model in baseline.tested.models.items():
        other = results.tested.models.get(name, ModelIdentity())
        old, new = ({each.id, each.revision} - {None, ""} for each in (model, other))
        if old and new and not old & new:
            return model.id or model.revision
    return None


def _is_judged_less(old: CaseResult, new: CaseResult) -> bool:
    if old.status == new.status == "pass":
        return bool({*new.weaknesses} - {*old.weaknesses, "all-spikes"})
    return new.status != old.status and new.status in ("skip", "xfail")


def _fails_otherwise(old: CaseResult, new: CaseResult) -> bool:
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

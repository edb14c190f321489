"""Lists the settings that a diagnosis may switch off, and finds the one that causes a failure."""

import itertools
import json
import re
from collections.abc import Sequence

from mm_conformance.diagnose.causes import floor_ratio, has_fallen, has_lost_its_routing
from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.judge.noise import rms
from mm_conformance.judge.request import Judgement, judge_request
from mm_conformance.protocol.engine import FEWEST_LOGPROBS, EngineInfo, Switch
from mm_conformance.recording.entries import Switched
from mm_conformance.recording.manifest import is_placing
from mm_conformance.settings.target import Target
from mm_conformance.storage.redaction import is_secret_name

# The number of times that a request is sent to a target that was started to confirm a setting. Once
# is not enough, since a flaky engine can pass by chance.
CONFIRMATIONS = 3
# Settings with such names are never switched off. Without them, an engine could take another card
# or more memory, or reach another host.
_NO_FEATURE = re.compile(
    r"(^|_)(url|uri|endpoint|address|server|proxy|offline|track|usage|telemetry|device|devices"
    r"|memory|path|pythonpath)(_|$)",
    re.IGNORECASE,
)


def switches_of(target: Target, info: EngineInfo | None) -> dict[str, Switch]:
    """Return, by name, the settings that the diagnosis may switch off on this target.

    The switches that the engine lists come first, and then the user's options and variables. The
    user's settings are left out if the engine marks them as fixed, or if they hold a secret or say
    where the engine runs, such as a device, path or address. The result is empty if the target
    never started, so that `info` is None.
    """
    if info is None:
        return {}
    users = [
        Switch(name, is_variable=settings is target.env)
        for settings in (target.options, target.env)
        for name, value in settings.items()
        if name not in info.fixed and _is_a_feature(name, value)
    ]
    own = {switch.name: switch for switch in info.switches}
    return own | {switch.name: switch for switch in users if switch.name not in own}


def describe_change(switch: Switch) -> str:
    """Say how a switch is turned off, as in "with `enforce_eager=true`"."""
    if switch.off is None:
        return f"without `{switch.name}`"
    value = switch.off if isinstance(switch.off, str) else json.dumps(switch.off)
    return f"with `{switch.name}={value}`"


def why_hidden(target: Target, info: EngineInfo) -> str:
    """Say why a loaded engine's modules cannot be traced as it runs, or return "" if they can."""
    hiding = [describe_change(switch) for switch in info.switches if switch.hides_modules]
    if not target.is_loaded or not hiding:
        return ""
    return f"that needs a restart. To have them compared, load the engine {' and '.join(hiding)}"


def judged(failing: FailingRequest, trial: Switched) -> Judgement | None:
    """Judge the answer that the target gave with some switches off.

    Return None if there is no answer, or if the answer has no scores that fit it.
    """
    if not trial.answer or not trial.scores or not trial.scores.fits(trial.answer):
        return None
    limits = trial.max_tokens, trial.ignore_eos
    return judge_request(trial.answer, [trial.scores], *limits, failing.standard)


def is_cured(before: Judgement, after: Judgement) -> bool:
    """Return whether switching a setting off has removed the failure.

    The answer `after` must have no flaw, and five logprobs a step or as many as `before` had. If
    the logprobs were wrong `before`, their error must also have fallen far, since an error that
    lies near the limit can pass by chance. If `before` told its routing, `after` must too.
    """
    if has_lost_its_routing(before, after):
        return False
    if after.flaws or after.answer.top_k < min(FEWEST_LOGPROBS, before.answer.top_k):
        return False
    return not before.has("error", "step") or has_fallen(before, after)


def sole_setting(failing: FailingRequest, trials: Sequence[Switched], group: str) -> str | None:
    """Return the first setting that removes the group's failure when it alone is off, or None.

    The group's request must fail each time that it was asked with nothing off, and be cured each
    time with only this setting off. `trials` must also hold more than `CONFIRMATIONS` entries with
    that setting off, which a search makes over two starts of the target.

    A setting may only change the rounding, so that the answer takes other words and never comes to
    the step at which it went wrong. Such a cure counts only if most other failures are cured too.
    """
    own = of_one_request(trials, group)
    as_it_is = [judged(failing, trial) for trial in own if not trial.off]
    if not as_it_is or not all(each and each.flaws for each in as_it_is):
        return None
    before = as_it_is[-1]
    for off in dict.fromkeys(trial.off for trial in own if len(trial.off) == 1):
        outcomes = [judged(failing, trial) for trial in own if trial.off == off]
        is_repeated = sum(trial.off == off for trial in trials) > CONFIRMATIONS
        cured = [each for each in outcomes if before and each and is_cured(before, each)]
        if not before or not is_repeated or len(cured) < len(outcomes):
            continue
        others = [judged(failing, t) for t in trials if t.off == off and t.case != own[0].case]
        cures_most = 2 * sum(bool(each and not each.flaws) for each in others) > len(others)
        if cures_most or any(_meets_the_fault(before, each) for each in cured):
            return off[0]
    return None


def fails_without(name: str, failing: FailingRequest, trials: Sequence[Switched]) -> bool:
    """Return whether this very case was run with only the setting `name` off, and did not pass.

    One such entry in `trials` with a flaw is enough. An entry with no scored answer counts too.
    """
    own = (t for t in trials if (t.off, t.case) == ((name,), failing.case.id))
    return any(not each or each.flaws for each in (judged(failing, trial) for trial in own))


def of_one_request(trials: Sequence[Switched], group: str) -> list[Switched]:
    """Return the group's `Switched` entries that are about the same case as the first of them.

    A merged recording can hold such entries for several cases, since each shard picks its own case.
    """
    own = [trial for trial in trials if trial.group == group]
    return [trial for trial in own if trial.case == own[0].case]


def _meets_the_fault(before: Judgement, after: Judgement) -> bool:
    """Return whether `before` is already wrong in the steps that have the same context in `after`.

    Those are the steps up to and including the first at which the two answers' tokens differ.
    """
    pairs = zip(before.answer.tokens, after.answer.tokens, strict=False)
    shared = 1 + len([*itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)])
    if any((flaw.step or 0) < shared for flaw in before.flaws):
        return True
    return rms(before.steps.error[:shared]) > floor_ratio(shared) * before.floor


def _is_a_feature(name: str, value: object) -> bool:
    is_a_place = isinstance(value, str) and (value.startswith("/") or "://" in value)
    is_kept = is_secret_name(name) or is_placing(name.upper()) or _NO_FEATURE.search(name)
    return not (is_a_place or is_kept)

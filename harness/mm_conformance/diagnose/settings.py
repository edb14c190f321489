"""The switches that a diagnosis may turn off, and the one without which a failure goes away."""

import json
import re
from collections.abc import Sequence

from mm_conformance.diagnose.causes import has_fallen
from mm_conformance.diagnose.failing import Failing
from mm_conformance.judge.request import Judgement, judge_request
from mm_conformance.protocol.engine import FEWEST_LOGPROBS, EngineInfo, Switch
from mm_conformance.recording.entries import Switched
from mm_conformance.recording.manifest import is_placing
from mm_conformance.settings.target import Target
from mm_conformance.storage.redaction import is_secret_name

# So often a request is put at each confirming start, since a flaky engine passes by chance.
CONFIRMATIONS = 3
# Without these an engine could take another card, more of one, or reach another host.
_NO_FEATURE = re.compile(
    r"(^|_)(url|uri|endpoint|address|server|proxy|offline|track|usage|telemetry|device|devices"
    r"|memory|path|pythonpath)(_|$)",
    re.IGNORECASE,
)


def switches_of(target: Target, info: EngineInfo | None) -> dict[str, Switch]:
    """The engine's own, and then the user's options and variables."""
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


def change(switch: Switch) -> str:
    if switch.off is None:
        return f"without `{switch.name}`"
    value = switch.off if isinstance(switch.off, str) else json.dumps(switch.off)
    return f"with `{switch.name}={value}`"


def judged(failing: Failing, trial: Switched) -> Judgement | None:
    if not trial.answer or not trial.scores or not trial.scores.fits(trial.answer):
        return None
    limits = trial.max_tokens, trial.ignore_eos
    return judge_request(trial.answer, [trial.scores], *limits, failing.standard)


def is_cured(before: Judgement, after: Judgement) -> bool:
    """Passing is not enough, since an error that lies near the limit can pass by chance."""
    if after.flaws or after.answer.top_k < min(FEWEST_LOGPROBS, before.answer.top_k):
        return False
    return not before.has("error", "step") or has_fallen(before, after)


def sole_setting(failing: Failing, trials: Sequence[Switched], group: str) -> str | None:
    """It must cure the group's request, at two starts of the target, and fail between them."""
    own = of_one_request(trials, group)
    as_it_is = [judged(failing, trial) for trial in own if not trial.off]
    if not as_it_is or not all(each and each.flaws for each in as_it_is):
        return None
    before = as_it_is[-1]
    for off in dict.fromkeys(trial.off for trial in own if len(trial.off) == 1):
        outcomes = [judged(failing, trial) for trial in own if trial.off == off]
        is_repeated = sum(trial.off == off for trial in trials) > CONFIRMATIONS
        if is_repeated and all(before and each and is_cured(before, each) for each in outcomes):
            return off[0]
    return None


def fails_without(name: str, failing: Failing, trials: Sequence[Switched]) -> bool:
    """Whether this very case was asked with that setting off, and still failed."""
    own = (t for t in trials if (t.off, t.case) == ((name,), failing.case.id))
    return any(not each or each.flaws for each in (judged(failing, trial) for trial in own))


def of_one_request(trials: Sequence[Switched], group: str) -> list[Switched]:
    """Shards try different ones."""
    own = [trial for trial in trials if trial.group == group]
    return [trial for trial in own if trial.case == own[0].case]


def _is_a_feature(name: str, value: object) -> bool:
    is_a_place = isinstance(value, str) and (value.startswith("/") or "://" in value)
    is_kept = is_secret_name(name) or is_placing(name.upper()) or _NO_FEATURE.search(name)
    return not (is_a_place or is_kept)

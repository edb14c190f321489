"""Works out how many seconds a diagnosis may take."""

from mm_conformance.recording.entries import TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.settings.config import Config

BASE_SECONDS = 180.0
"""The default budget, apart from the time for starting targets again."""
# Tracing vLLM and then finding one of its settings takes up to this many starts.
_USUAL_STARTS = 10
# A target that is slow to load would hold its runner for hours, so it gets only this long. It
# always gets the two starts that it takes to ask a request alone, and to trace the modules.
_MOST_SECONDS_FOR_STARTS, _FEWEST_STARTS = 1800.0, 2


def budget_seconds(config: Config, recording: Recording) -> float:
    """Return `diagnosis_seconds` if it is set, and otherwise the default for the recorded targets.

    The default is `BASE_SECONDS`, and for each target the time to start it again several times.
    """
    if config.diagnosis_seconds is not None:
        return config.diagnosis_seconds
    loads = {loaded.target: loaded.seconds for loaded in recording.of_type(TargetLoaded)}
    return BASE_SECONDS + sum(map(_for_starts, loads.values()))


def _for_starts(load: float) -> int:
    usual = min(_USUAL_STARTS * load, _MOST_SECONDS_FOR_STARTS)
    return round(max(usual, _FEWEST_STARTS * load))

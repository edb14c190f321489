"""What a calibration has found, and its verdict."""

from dataclasses import dataclass

from mm_conformance.calibrate.measures import Measures
from mm_conformance.errors import EXIT_CODES
from mm_conformance.results.run import Results
from mm_conformance.settings.target import Target


@dataclass(frozen=True)
class Sweep:
    """One fault at falling strengths, down to the first that was not caught.

    A strength of 0 is the control: a copy of the checkpoint with no fault in it.
    """

    fault: str
    runs: tuple[tuple[float, Results], ...]

    @property
    def smallest_caught(self) -> float | None:
        return min((strength for strength, run in self.runs if run.verdict == "fail"), default=None)


@dataclass(frozen=True)
class Calibration:
    """Of one target on one model."""

    target: Target
    model: str
    healthy: Results
    measures: Measures
    sweeps: tuple[Sweep, ...] = ()

    @property
    def exit_code(self) -> int:
        return self._conclusion[0]

    @property
    def conclusion(self) -> str:
        return self._conclusion[1]

    @property
    def _conclusion(self) -> tuple[int, str]:
        if self.healthy.verdict == "fail":
            return EXIT_CODES["fail"], "the healthy model fails: the engine is too noisy, or wrong"
        if self.healthy.exit_code:
            return self.healthy.exit_code, "the healthy model could not be judged"
        for sweep in self.sweeps:
            if sweep.runs[0][1].verdict == "pass":
                return EXIT_CODES["fail"], f"the strongest planted fault passes: {sweep.fault}"
        if any(sweep.smallest_caught == 0 for sweep in self.sweeps):
            return EXIT_CODES["error"], "a copy of the checkpoint fails with no fault in it"
        if any(run.verdict == "error" for sweep in self.sweeps for _, run in sweep.runs):
            return EXIT_CODES["error"], "a planted fault could not be judged"
        if not self.sweeps:
            return EXIT_CODES["error"], "no fault can be planted in it: use a model with media"
        return EXIT_CODES["pass"], "the healthy model passes, and planted faults fail"


def exit_code_of(calibrations: list[Calibration]) -> int:
    codes = {calibration.exit_code for calibration in calibrations}
    return next(code for code in (1, 2, 3, 0) if code in codes)

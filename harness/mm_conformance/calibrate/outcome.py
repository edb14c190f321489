"""Holds what a calibration has found, and derives its conclusion and its exit code."""

from dataclasses import dataclass

from mm_conformance.calibrate.measures import Measures
from mm_conformance.errors import EXIT_CODES
from mm_conformance.results.run import Results
from mm_conformance.settings.target import Target


@dataclass(frozen=True)
class Sweep:
    """The runs with one planted fault at falling strengths, up to the first run that did not fail.

    A strength of 0 is the control: a copy of the checkpoint with no fault in it.
    """

    fault: str
    runs: tuple[tuple[float, Results], ...]
    """The fault's strength and the results of each run, the strongest fault first."""

    @property
    def smallest_caught(self) -> float | None:
        """The lowest strength of the fault at which the run failed, or None if no run failed.

        It is 0 if even the control failed, although the control has no fault.
        """
        return min((strength for strength, run in self.runs if run.verdict == "fail"), default=None)


@dataclass(frozen=True)
class Calibration:
    """The outcome of running one target on one model, healthy and then with planted faults."""

    target: Target
    model: str
    healthy: Results
    """The results of the run in which no fault was planted."""
    measures: Measures
    sweeps: tuple[Sweep, ...] = ()
    """The runs with each kind of planted fault. There are none unless the healthy run passes."""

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
            return EXIT_CODES["error"], (
                "no fault can be planted in this engine for a text model, so use a model with media"
            )
        return EXIT_CODES["pass"], "the healthy model passes, and planted faults fail"


def exit_code_of(calibrations: list[Calibration]) -> int:
    """Return the exit code for all calibrations together, in which a failure outranks an error."""
    codes = {calibration.exit_code for calibration in calibrations}
    return next(code for code in (1, 2, 3, 0) if code in codes)

"""Replays small schedules on the target during a diagnosis, each on an engine in a clean state.

A restart can take minutes. So an engine that is running is used again where it can be: a new salt
keeps earlier replays out of its caches, and a control request shows that they left no damage.
"""

import secrets
import time
from dataclasses import dataclass, field, replace

from mm_conformance.judge.serving.outcomes import JudgedOutcome
from mm_conformance.protocol.serving import Arrival, Burst
from mm_conformance.reports.progress import Progress
from mm_conformance.run.investigate.investigator import OutOfTime
from mm_conformance.run.stress.rescoring import judged_afresh
from mm_conformance.run.stress.scoring import Scorer
from mm_conformance.run.stress.sender import BurstSender
from mm_conformance.run.stress.shrinking import Schedule
from mm_conformance.worker.client import WorkerError

_CONTROLS = 2


@dataclass
class Replayer:
    """Serves schedules on one target until a deadline, and says whether they fail."""

    sender: BurstSender
    scorer: Scorer
    progress: Progress
    deadline: float
    """The value of `time.monotonic` after which a replay raises `OutOfTime`."""
    patience: float
    """The seconds without the end of any request after which the target counts as hung."""
    control: Arrival | None
    """A short request that is known to conform, or None if there is none."""
    seeks_wrong_answers: bool
    """Whether the failure is a wrong answer. Otherwise it is a request that gets no answer."""
    ignored: frozenset[str] = frozenset()
    """The keys of requests whose failure does not count, since they may fail without any load."""
    replays: int = 0
    latest: list[JudgedOutcome] = field(default_factory=list)
    """The outcomes of the burst that was served last."""

    @property
    def can_restart(self) -> bool:
        """Whether starting the target again clears the engine's state."""
        return not self.scorer.pairing.target.outlives_worker

    def fails_on_a_new_engine(self, schedule: Schedule) -> bool:
        """Start the engine afresh, serve the schedule, and return whether anything went wrong."""
        if self.sender.running.has_answered:
            self.sender.running.close()
        return self.fails(schedule)

    def fails_on_a_clean_engine(self, schedule: Schedule) -> bool:
        """Serve the schedule once the engine answers the control rightly, or has been restarted."""
        running = self.sender.running
        if self.control and running.has_answered:
            control = (Burst((replace(self.control, salt=0),)),)
            if all(self._serve(control) for _ in range(_CONTROLS)):
                running.close()
        return self.fails(schedule)

    def fails(self, schedule: Schedule) -> bool:
        """Serve the schedule on the engine as it is now, and return whether anything went wrong."""
        self.replays += 1
        size = sum(len(burst.arrivals) for burst in schedule)
        self.progress.working(f"replay {self.replays}, of {size} requests")
        return self._serve(schedule)

    def _serve(self, schedule: Schedule) -> bool:
        salt_prefix = secrets.token_hex(4)
        for burst in schedule:
            self._load()
            seconds = min(self.patience, self._seconds_left())
            served = self.sender.send(burst, salt_prefix, seconds)
            if seconds < self.patience and any(o.ending == "hung" for o in served.outcomes):
                raise OutOfTime
            self.latest = judged_afresh(self.scorer, served)
            if any(map(self._counts, self.latest)):
                return True
            if not self.sender.running.is_loaded:  # It has crashed, which is not what is sought.
                break
        return False

    def _counts(self, judged: JudgedOutcome) -> bool:
        is_sought = judged.is_wrong if self.seeks_wrong_answers else judged.is_unanswered
        return is_sought and judged.arrival.key not in self.ignored

    def _load(self) -> None:
        try:
            self.sender.running.load(self._seconds_left())
        except WorkerError as error:
            raise (OutOfTime if error.kind == "timeout" else error) from None

    def _seconds_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left

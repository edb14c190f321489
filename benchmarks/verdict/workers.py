"""Keeps worker processes from run to run, since importing torch takes longer than most cases."""

from typing import Any

from mm_conformance.protocol.precision import Precision
from mm_conformance.worker.client import Launch, Worker
from mm_conformance.worker.kept import KeptWorkers


class Workers(KeptWorkers):
    loads_in_place = True

    def start(self, launch: Launch) -> Any:
        # The variables against TF32 mean nothing on a CPU.
        is_special = launch.python or launch.env.keys() - Precision().variables.keys()
        return Worker(launch) if is_special else super().start(launch)

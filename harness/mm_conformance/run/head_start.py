"""Lets the first target import its libraries while the reference imports its own.

Each import takes one core for several seconds. The target's model is not loaded before the
reference has passed its checks, so a run that the reference refuses never touches the accelerator.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from mm_conformance.errors import InputError
from mm_conformance.run.record.target import variables_of
from mm_conformance.run.session import Session
from mm_conformance.worker.client import Launch, Worker
from mm_conformance.worker.importing import IMPORTS_FIRST
from mm_conformance.worker.registry import adapter_of


@contextlib.contextmanager
def head_start(session: Session) -> Iterator[tuple[Session, Callable[[], None]]]:
    """Yield the session to go on with, and a function that starts the first target's process.

    The session hands out that process when the target is started in the same way. If the target
    never is, the process is ended with the block. Only a built-in engine on the reference's model
    starts early, since importing a plugin may do anything, and another model must first be looked
    up on the hub.
    """
    waiting: list[tuple[Launch, Worker]] = []

    def start_early(launch: Launch) -> Worker:
        env = {**launch.env, IMPORTS_FIRST: adapter_of(session.config.targets[0]).module}
        waiting.append((launch, worker := Worker(replace(launch, env=env))))
        return worker

    def begin() -> None:
        target = session.config.targets[0]
        if session.start_worker is not Worker or target.is_loaded or target.model:
            return
        with contextlib.suppress(InputError):  # The target's own start reports this.
            if adapter_of(target).is_built_in:
                workers = replace(session.workers, start_worker=start_early)
                workers.start("engine", target.label, target.python, variables_of(target))

    def start(launch: Launch) -> Worker:
        if waiting and waiting[0][0] == launch:
            return waiting.pop()[1]
        return session.start_worker(launch)

    try:
        yield replace(session, start_worker=start), begin
    finally:
        for _, worker in waiting:
            worker.kill()
            worker.close()

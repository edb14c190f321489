"""Lets the reference work in a second thread while the diagnosis waits for a target to load."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from mm_conformance.run.score.reference import CachedReference
from mm_conformance.worker.client import WorkerError

Rehearsal = Callable[[Callable[[], None]], None]
"""A function that fills the reference's cache with passes that later steps are likely to need.

It records nothing, so the evidence does not depend on how far it gets. Before each pass it calls
its argument, which raises an exception once the wait is over.
"""


class _WaitIsOver(Exception):
    """The target has loaded, or has failed to."""


@contextlib.contextmanager
def rehearsing(rehearsal: Rehearsal, reference: CachedReference) -> Iterator[None]:
    """Run `rehearsal` for as long as the `with` block lasts, and then let it finish its pass.

    The block must not use the reference. An error of the reference only ends the rehearsal, since
    the step that needs the pass will meet that error again.
    """
    is_over = threading.Event()

    def stop_if_over() -> None:
        if is_over.is_set():
            raise _WaitIsOver

    with ThreadPoolExecutor(1, f"{threading.current_thread().name}/") as pool:
        future = pool.submit(rehearsal, stop_if_over)
        try:
            yield
        except KeyboardInterrupt:
            reference.worker.cancel()
            raise
        finally:
            is_over.set()
    with contextlib.suppress(_WaitIsOver, WorkerError):
        future.result()
